"""A worker's device: its name, its memory, and the peaks that efficiency is against."""

import json
import platform
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import cpuinfo
import psutil
import torch
from vllm import envs
from vllm.platforms import current_platform

from vllm_plugin_zero.metrics.analytic import count_weights
from vllm_plugin_zero.metrics.cards import CARDS

_STREAMED_BYTES = 1 << 29  # Well beyond any last-level cache that a core can use.


def describe(worker: Any) -> dict[str, Any]:
    """The device's name, the bytes that the engine holds on it, and its weights."""
    device, config = worker.device, getattr(worker.model_runner, "kv_cache_config", None)
    blocks = worker.cache_config.num_gpu_blocks
    kv = held = None
    if blocks and config is not None and config.kv_cache_tensors:
        # The tensors overlay one allocation, which an extensible cache fills in part.
        kv = config.kv_cache_tensors[0].size * blocks // config.num_blocks
    if device.type == "cpu":
        held = psutil.Process().memory_info().rss - (kv or 0)
    elif hasattr(worker, "peak_activation_memory"):
        held = worker.total_consumed + worker.peak_activation_memory
    memory = {"kv_blocks": kv and blocks, "cache_bytes": kv, "profile_bytes": held}
    weights = count_weights(worker.get_model())
    return {"device": device_name(device), "memory": memory, "weights": weights}


@cache
def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return device.type
    return cpuinfo.get_cpu_info().get("brand_raw") or platform.machine()


@cache
def peaks(device: torch.device, dtype: torch.dtype) -> dict[str, Any] | None:
    """Peak FLOP/s and bytes/s, and where the figures come from.

    Other load only ever slows a measurement, so a file keeps the best of all runs.
    """
    name = device_name(device)
    card = next((card for card in CARDS.values() if card.name == name), None)
    if card is not None and dtype.itemsize == 2:
        return {
            "flops": card.teraflops * 1e12,
            "bytes": card.gigabytes_per_second * 1e9,
            "source": f"NVIDIA's specification of the {name.removeprefix('NVIDIA ')}",
        }
    product: Callable[..., torch.Tensor]
    if own := getattr(type(current_platform), "linear_kernel", None):
        (product, threads), rows = own(), 128
        name = f"{name}, {threads} threads"
    elif device.type in ("cuda", "cpu"):
        product, rows = torch.nn.functional.linear, 128 if device.type == "cpu" else 4096
    else:
        return None

    key, path = f"{name}, {dtype}", Path(envs.VLLM_CACHE_ROOT, "zero", "peaks.json")
    known: dict[str, Any] = {}
    with suppress(OSError, ValueError, TypeError):
        known = dict(json.loads(path.read_text()))
    best = _measure(product, rows, device, dtype)
    with suppress(LookupError, ValueError, TypeError):
        best = max(best[0], known[key][0]), max(best[1], known[key][1])
    with suppress(OSError):  # The figures hold without the file.
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(known | {key: best}))
    return {"flops": best[0], "bytes": best[1], "source": f"measured on {key}"}


def _measure(
    product: Callable[..., torch.Tensor],
    rows: int,
    device: torch.device,
    dtype: torch.dtype,
) -> tuple[float, float]:
    """Many rows through a small matrix, and one row through a large one."""
    ones, depth = partial(torch.ones, device=device, dtype=dtype), 2048
    weights = ones(_STREAMED_BYTES // dtype.itemsize // depth, depth)

    def best_seconds(x: torch.Tensor, matrix: torch.Tensor) -> float:
        times = []
        for _ in range(8):
            start = time.perf_counter()
            product(x, matrix)[0, 0].item()
            times.append(time.perf_counter() - start)
        return min(times)

    small = weights[: 4 * depth]
    flops = 2 * rows * small.numel() / best_seconds(ones(rows, depth), small)
    return flops, weights.nbytes / best_seconds(ones(1, depth), weights)
