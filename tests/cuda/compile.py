"""Compiles our kernels to machine code, with no GPU, and prints their resources."""

import json
import re
import subprocess
import tempfile
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from tests.cuda.arguments import KERNELS, WIDTHS, launcher


def launches(module, name, width):
    """The kernels that a launcher starts, with their arguments."""
    seen = []

    def capture(kernel, *args, grid, warmup, **kwargs):
        seen.append((kernel, args, kwargs))

    with patch.object(JITFunction, "run", capture):
        launcher("cuda", module, name, width)(*KERNELS[module, name](width))
    return seen


def resources(kernel, args, kwargs, capability):
    target = GPUTarget("cuda", capability, 32)
    backend = make_backend(target)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    options, *source = kernel._pack_args(backend, kwargs, *bind(*args, **kwargs))
    compiled = triton.compile(ASTSource(kernel, *source), target, vars(options))
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        report = subprocess.check_output(command, text=True)
    return {
        key: int(value) for key, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", report)
    }


if __name__ == "__main__":
    triton.knobs.runtime.interpret = False  # Importing vLLM has chosen our CPU platform.
    usage = {
        f"{launch[0].__name__}[{width}] sm_{sm}": resources(*launch, sm)
        for module, name in KERNELS
        for width in (WIDTHS[0], WIDTHS[-1])
        for launch in launches(module, name, width)
        for sm in (80, 90, 100)
    }
    print(json.dumps(usage))
