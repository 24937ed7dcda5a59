"""Lets vLLM build a model for CUDA with no driver, no memory and no other ranks."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import MagicMock, patch

import torch
from torch.overrides import TorchFunctionMode

_READS = "item", "tolist", "cpu", "__float__", "__int__", "__bool__"
# They link against the driver. vLLM offers a backend only if it can import its kernels.
_LIBRARIES = (
    *("_C_stable_libtorch", "_moe_C_stable_libtorch", "_flashkda_C"),
    *("_flashmla_C", "_flashmla_extension_C"),
    *("vllm_flash_attn._vllm_fa2_C", "vllm_flash_attn._vllm_fa3_C"),
)


def do_without_driver(properties: SimpleNamespace) -> None:
    """For the rest of this process, with `properties` for the card's."""
    for name in _LIBRARIES:
        sys.modules.setdefault(f"vllm.{name}", ModuleType(name))
    # vLLM would log that this optional package fails to import.
    sys.modules["nixl_ep"] = None  # type: ignore[assignment]
    os.environ["VLLM_HAS_FLASHINFER_CUBIN"] = "1"  # Or vLLM would ask NVIDIA's server.
    answers = {
        "torch.cuda.get_device_properties": properties,
        "torch.cuda.get_device_capability": (properties.major, properties.minor),
        "torch.cuda.get_device_name": properties.name,
        "torch.cuda.current_device": "meta",
        "torch.accelerator.current_device_index": "meta",
        "torch.cuda.current_stream": MagicMock(),
    }
    for name, answer in answers.items():
        patch(name, lambda *args, answer=answer, **kwargs: answer).start()
    for name in ("torch.cuda.Stream", "torch.cuda.Event", "torch.Event"):
        patch(name, type("Idle", (), {"__init__": lambda *args, **kwargs: None})).start()
    _offer_any_kernel()


def _offer_any_kernel() -> None:
    """Layers look up their kernels as they are built, and call none."""
    patch("torch.library.register_fake", lambda *args, **kwargs: lambda f: f).start()
    look_up = type(torch.ops._C).__getattr__

    def lenient(space: Any, name: str) -> Any:
        try:
            return look_up(space, name)
        except AttributeError:
            if space.name not in ("_C", "_moe_C", "_flashkda_C") or name.startswith("__"):
                raise
            return MagicMock(name=name)

    patch.object(type(torch.ops._C), "__getattr__", lenient).start()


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
    with (
        patch.dict("vllm.model_executor.layers.rotary_embedding._ROPE_DICT", clear=True),
        patch("vllm.v1.worker.workspace._manager", MagicMock()),
        torch.device("meta"),
        _OnMeta(),
    ):
        yield


@contextmanager
def first_rank_alone(tensor_parallel_size: int) -> Iterator[None]:
    """vLLM's process groups as their first member sees them, with no connection."""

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
    groups = {name: group(size) for name, size in sizes.items()}
    with patch.multiple("vllm.distributed.parallel_state", create=True, **groups):
        yield
