"""Builds the mock GPU if need be, and runs a command on it."""

import argparse
import os
from importlib.metadata import version
from pathlib import Path

from tests.mock_gpu import HOME, TIMED
from tests.mock_gpu.build import build

ROOT = Path(__file__).parents[2]


def environment(home, timed):
    """Compile caches are kept apart, since they hold PTX in place of machine code."""
    library = build(home)

    def prepend(name, *paths):
        return os.pathsep.join(filter(None, [*map(str, paths), os.environ.get(name)]))

    caches = home / version("vllm") / ("timed" if timed else "computing")
    env = os.environ | {
        HOME: str(home),
        "LD_PRELOAD": prepend("LD_PRELOAD", library),
        "LD_LIBRARY_PATH": prepend("LD_LIBRARY_PATH", library.parent),
        "PYTHONPATH": prepend("PYTHONPATH", ROOT, library.parent),
        "TRITON_LIBCUDA_PATH": str(library.parent),
        "TRITON_PTXAS_PATH": str(library.with_name("ptxas")),
        "TRITON_CACHE_DIR": str(home / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(caches / "inductor"),
        "VLLM_CACHE_ROOT": str(caches / "vllm"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "DISABLE_MMA_V3": "1",  # Triton then emits mma.sync, which we translate.
        "OMP_NUM_THREADS": "1",
        "VLLM_USE_FLASHINFER_SAMPLER": "0",  # Its kernels have no twins.
        "FLASHINFER_NO_DOWNLOAD": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    for name in ("CUDA_VISIBLE_DEVICES", "TRITON_INTERPRET", TIMED):
        env.pop(name, None)
    return env | ({TIMED: "1"} if timed else {})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--timed", action="store_true", help="kernels take time, and compute nothing"
    )
    parser.add_argument("--home", type=Path, default=ROOT / "build" / "mock-gpu")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    if not args.command:
        parser.error("a command is required")
    os.execvpe(
        args.command[0], args.command, environment(args.home.resolve(), args.timed)
    )
