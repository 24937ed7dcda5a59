"""Lets vLLM build a model for CUDA with no driver, no memory and no other ranks."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import MagicMock  # noqa: TID251 (an inert object, not a patch)

import torch
from torch.overrides import TorchFunctionMode

from vllm_plugin_zero.hijack import MODULES, apply_hijack, hijacked

_READS = "item", "tolist", "cpu", "__float__", "__int__", "__bool__"
# They link against the driver. vLLM offers a backend only if it can import its kernels.
_LIBRARIES = (
    *("_C_stable_libtorch", "_moe_C_stable_libtorch", "_flashkda_C"),
    *("_flashmla_C", "_flashmla_extension_C"),
    *("vllm_flash_attn._vllm_fa2_C", "vllm_flash_attn._vllm_fa3_C"),
)


def do_without_driver(properties: SimpleNamespace) -> None:
    """For the rest of this process, with `properties` for the card's."""
    reason = "it needs a driver"
    stubs = {f"vllm.{name}": ModuleType(name) for name in _LIBRARIES}
    # With None, vLLM takes that optional package as absent, and logs no failed import.
    for name, stub in (stubs | {"nixl_ep": None}).items():
        if name not in sys.modules:
            apply_hijack(MODULES, name, stub, mode="add", reason=reason)
    os.environ["VLLM_HAS_FLASHINFER_CUBIN"] = "1"  # Or vLLM would ask NVIDIA's server.
    capability = properties.major, properties.minor
    for module, name, patch in (
        (torch.cuda, "get_device_properties", _returning(properties)),
        (torch.cuda, "get_device_capability", _returning(capability)),
        (torch.cuda, "get_device_name", _returning(properties.name)),
        (torch.cuda, "current_device", _returning("meta")),
        (torch.accelerator, "current_device_index", _returning("meta")),
        (torch.cuda, "current_stream", _returning(MagicMock())),
        (torch.cuda, "Stream", _Idle),
        (torch.cuda, "Event", _Idle),
        (torch, "Event", _Idle),
        (torch.library, "register_fake", _returning(lambda function: function)),
    ):
        apply_hijack(module, name, patch, reason=reason)
    reason = "layers look up their kernels as they are built, and call none"
    apply_hijack(type(torch.ops._C), "__getattr__", _kernel, mode="wrap", reason=reason)


def _returning(answer: object) -> Callable[..., object]:
    return lambda *args, **kwargs: answer


class _Idle:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass


def _kernel(original: Callable[..., Any], self: Any, op_name: str) -> Any:
    try:
        return original(self, op_name)
    except AttributeError:
        if self.name not in ("_C", "_moe_C", "_flashkda_C") or op_name.startswith("__"):
            raise
        return MagicMock(name=op_name)


class _OnMeta(TorchFunctionMode):
    """Some layers name a device, or read a value from one of their tensors."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if (
            kwargs.get("device") is not None
            and torch.device(kwargs["device"]).type != "cpu"
        ):
            kwargs["device"] = "meta"
        # Tables on the host can be as large as the model.
        if kwargs.pop("pin_memory", False) or function is torch.empty:
            kwargs["device"] = "meta"
        if getattr(function, "__name__", "") in _READS and args[0].is_meta:
            args = torch.ones_like(args[0], device="cpu"), *args[1:]
        return function(*args, **kwargs)


@contextmanager
def without_memory() -> Iterator[None]:
    """Build on the meta device, and leave none of its tensors in vLLM's caches."""
    # Imported late, because `do_without_driver` must come first.
    from vllm.model_executor.layers import rotary_embedding
    from vllm.v1.worker import workspace

    reason = "a model on the meta device has no memory to share"
    with (
        hijacked(rotary_embedding, "_ROPE_DICT", {}, reason=reason),
        hijacked(workspace, "_manager", MagicMock(), reason=reason),
        torch.device("meta"),
        _OnMeta(),
    ):
        yield


@contextmanager
def first_rank_alone(tensor_parallel_size: int) -> Iterator[None]:
    """vLLM's process groups as their first member sees them, with no connection."""
    from vllm.distributed import parallel_state

    def group(size: int) -> Any:
        members = MagicMock(**{"size.return_value": size, "rank.return_value": 0})
        return MagicMock(
            world_size=size,
            ranks=[*range(size)],
            **dict.fromkeys(["rank", "local_rank", "rank_in_group"], 0),
            **dict.fromkeys(["is_first_rank", "is_last_rank"], True),
            **dict.fromkeys(["device_group", "cpu_group"], members),
            device_communicator=None,
        )

    sizes = dict.fromkeys(["_WORLD", "_TP", "_ETP", "_EP"], tensor_parallel_size)
    sizes |= dict.fromkeys(["_PP", "_DP", "_DCP", "_PCP", "_ENGRAM_DP"], 1)
    with ExitStack() as stack:
        for name, size in sizes.items():
            reason = "the other ranks do not exist"
            stack.enter_context(
                hijacked(parallel_state, name, group(size), reason=reason)
            )
        yield
