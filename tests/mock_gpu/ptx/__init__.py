"""Runs Triton's real output: its PTX is translated to C, which library/ptx.h supports.

Unlike Triton's interpreter, this works inside graphs and for inductor's kernels.
"""

import hashlib
import os
import subprocess
from pathlib import Path

from tests.mock_gpu import HOME
from tests.mock_gpu.build import SOURCES
from tests.mock_gpu.ptx.translate import translate


def compile_ptx(ptx):
    """Returns the path of a shared library, which is cached."""
    source = (SOURCES / "ptx.h").read_text().replace("#pragma once", "") + translate(ptx)
    name = hashlib.sha256(source.encode()).hexdigest()[:24]
    path = Path(os.environ[HOME], "ptx", f"{name}.so")
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")
        # Most kernels run too briefly to repay an optimiser's time.
        flags = "-O0", "-w", "-fwrapv", "-fPIC", "-shared", "-pipe"
        command = "gcc", *flags, "-x", "c", "-", "-lm", "-o", draft
        subprocess.run(command, input=source, text=True, check=True)
        draft.replace(path)
    return path
