"""Compiles our kernels to machine code, with no GPU, and prints their resources."""

import json
import re
import subprocess
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from tests.cuda.arguments import BATCH, KERNELS, WIDTHS
from vllm_plugin_zero.cuda import kernels


def launch_arguments(name, width):
    """The kernel, and what its launcher passes to it."""
    attribute, seen = f"_{name}_kernel", {}
    kernel = getattr(kernels, attribute)

    def capture(*args, **kwargs):
        seen.update(zip(kernel.arg_names, args, strict=False), **kwargs)

    setattr(kernels, attribute, {(BATCH,): capture})
    getattr(kernels, name)(BATCH, KERNELS[name](width))
    setattr(kernels, attribute, kernel)
    return kernel, seen


def resources(kernel, arguments, capability):
    constants = {
        p.name: arguments[p.name]
        for p in kernel.params
        if p.is_constexpr or arguments[p.name] is None
    }
    signature = {
        name: "constexpr" if name in constants else mangle_type(arguments[name])
        for name in kernel.arg_names
    }
    aligned = {
        (index,): [["tt.divisibility", 16]]
        for index, name in enumerate(kernel.arg_names)
        if torch.is_tensor(arguments[name])
    }
    compiled = triton.compile(
        ASTSource(kernel, signature, constants, aligned),
        target=GPUTarget("cuda", capability, 32),
        options={"num_warps": arguments["num_warps"]},
    )
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        report = subprocess.check_output(command, text=True)
    return {
        key: int(value) for key, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", report)
    }


if __name__ == "__main__":
    usage = {
        f"{name}[{width}] sm_{sm}": resources(*launch_arguments(name, width), sm)
        for name in KERNELS
        for width in WIDTHS
        for sm in (80, 90, 100)
    }
    print(json.dumps(usage))
