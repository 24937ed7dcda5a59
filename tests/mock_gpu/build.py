"""Compiles the one library that stands for cudart, the driver, cuBLAS and NVML.

torch and vLLM link these dynamically, so the preloaded library's symbols win.
"""

import hashlib
import re
import subprocess
from importlib.util import find_spec
from pathlib import Path

SOURCES = Path(__file__).with_name("library")
NVML_NOT_SUPPORTED = 3
# Triton hands the driver whatever ptxas wrote, so this one passes the PTX on.
PTXAS = """#!/bin/sh
[ "$1" = --version ] && exec "{real}" --version
for word; do
  case $word in *.ptx) source=$word ;; esac
done
exec cp "$source" "$word"
"""
# Found through PYTHONPATH, so that vLLM installs the mock in each of its processes.
PLUGIN = {
    "METADATA": "Name: mock-gpu\nVersion: 0\n",
    "entry_points.txt": "[vllm.general_plugins]\nmock_gpu = tests.mock_gpu:install\n",
}


def folder_of(package):
    return Path(find_spec(package).submodule_search_locations[0])


def run(*command, **options):
    return subprocess.check_output(command, text=True, **options)


def symbols(flag, *files):
    return set(re.findall(r" [TU] (\w+)", run("nm", *flag.split(), *files)))


def wanted_symbols(cuda):
    torch, vllm = folder_of("torch"), folder_of("vllm")
    imported = symbols("-D -u", *torch.glob("lib/*.so"), *vllm.rglob("*.so"))
    driver = run("gcc", "-E", f"-I{cuda}/include", cuda / "include" / "cuda.h")
    nvml = (vllm / "third_party" / "pynvml.py").read_text()
    return {
        *symbols("-D --defined-only", *cuda.glob("lib/libcudart.so.*")),
        *(name for name in imported if re.match(r"cublas|cu(?!File)[A-Z]", name)),
        *re.findall(r"CUresult\s+(cu\w+)", driver),
        *re.findall(r'_nvmlGetFunctionPointer\("(\w+)', nvml),
    }


def stubs(names):
    """A call that reached NVIDIA's own library would fail in some obscure way."""
    yield "int mock_unimplemented(const char *);"
    for name in sorted(names):
        optional = name.startswith("nvml")
        result = NVML_NOT_SUPPORTED if optional else f'mock_unimplemented("{name}")'
        yield f"int {name}(void) {{ return {result}; }}"


def build(home):
    """Returns the library's path. Checkouts with other sources can share a `home`."""
    inputs = [*sorted(SOURCES.iterdir()), Path(__file__)]
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, inputs))).hexdigest()
    folder = home / f"lib-{digest[:12]}"
    if (library := folder / "libcuda.so.1").exists():
        return library

    (plugin := folder / "mock_gpu-0.dist-info").mkdir(parents=True, exist_ok=True)
    for name, text in PLUGIN.items():
        (plugin / name).write_text(text)
    real = folder_of("triton") / "backends" / "nvidia" / "bin" / "ptxas"
    (folder / "ptxas").write_text(PTXAS.format(real=real))
    (folder / "ptxas").chmod(0o755)

    cuda, sources = folder_of("nvidia.cu13"), sorted(SOURCES.glob("*.c*"))
    # A fortified longjmp refuses to leave a coroutine's stack.
    flags = "-c", "-O2", "-fPIC", "-U_FORTIFY_SOURCE", f"-I{cuda}/include"
    run("gcc", *flags, *sources, cwd=folder)
    objects = [folder / f"{source.stem}.o" for source in sources]
    missing = wanted_symbols(cuda) - symbols("--defined-only", *objects)
    (folder / "stubs.c").write_text("\n".join(stubs(missing)))
    run("gcc", "-c", "-fPIC", "stubs.c", cwd=folder)
    flags = "-shared", "-Wl,-Bsymbolic", f"-Wl,-soname,{library.name}"
    run("g++", *flags, *objects, "stubs.o", "-o", "new.so", cwd=folder)
    for alias in ("libcuda.so", "libnvidia-ml.so.1"):
        (folder / alias).unlink(missing_ok=True)
        (folder / alias).symlink_to(library.name)
    return (folder / "new.so").replace(library)
