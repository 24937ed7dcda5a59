"""Runs a short prefill that interrupts bursts as one graph, with attention inside.

vLLM's piecewise graphs leave each layer's attention to Python, which is most of the
host's time for such a step. Its `cudagraph_mode=FULL` avoids that, but for every step,
and may round differently. So each piecewise graph gets a whole twin, for the steps whose
batch depends on timing anyway.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from vllm.config import CUDAGraphMode
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.worker.gpu.attn_utils import get_attn_cg_support
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor, CudaGraphManager
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_plugin_zero.hijack import apply_hijack
from vllm_plugin_zero.stages.attention import each_group
from vllm_plugin_zero.upstream.runner import graphs_to_capture

# By exact name: a model with images may wrap these, and plan its masks on the host.
_BUILDERS = {"FlashAttentionMetadataBuilder", "TritonAttentionMetadataBuilder"}
_wanted = ContextVar("whole_graph_wanted", default=False)


def request_capture(runner: GPUModelRunner) -> None:
    """vLLM then captures the twins with its own graphs, and counts their memory."""
    if not _suits(runner):
        return
    reason = "replay a prefill between bursts as one graph"
    apply_hijack(CudaGraphManager, "dispatch", _dispatch, mode="wrap", reason=reason)
    manager = runner.cudagraph_manager
    planned = graphs_to_capture(manager)
    twins = [_twin(manager, shape) for shape in planned.get(CUDAGraphMode.PIECEWISE, ())]
    shapes = dict.fromkeys([*planned[CUDAGraphMode.FULL], *twins])
    # The largest first, so that the others fit into its memory.
    planned[CUDAGraphMode.FULL] = sorted(shapes, key=lambda shape: -shape.num_tokens)


@contextmanager
def preferred(wanted: bool) -> Iterator[None]:
    token = _wanted.set(wanted)
    try:
        yield
    finally:
        _wanted.reset(token)


def _suits(runner: GPUModelRunner) -> bool:
    config, groups = runner.vllm_config, runner.attn_groups
    builders = {type(g.get_metadata_builder()).__name__ for g in each_group(groups)}
    return (
        runner.cudagraph_manager.cudagraph_mode == CUDAGraphMode.FULL_AND_PIECEWISE
        and builders <= _BUILDERS
        and get_attn_cg_support(groups, config).min_cg_support
        == AttentionCGSupport.ALWAYS
        and not config.model_config.is_mm_prefix_lm
        # These run Python between the pieces of a prefill.
        and config.kv_transfer_config is None
        and not config.cache_config.kv_sharing_fast_prefill
    )


def _twin(
    manager: CudaGraphManager, shape: BatchExecutionDescriptor
) -> BatchExecutionDescriptor:
    requests = min(shape.num_tokens, manager.max_num_reqs)
    return replace(shape, cg_mode=CUDAGraphMode.FULL, num_reqs=requests)


def _dispatch(
    original: Callable[..., Any], self: CudaGraphManager, *args: Any, **kwargs: Any
) -> BatchExecutionDescriptor:
    shape = original(self, *args, **kwargs)
    piecewise = shape.cg_mode == CUDAGraphMode.PIECEWISE
    if piecewise and _wanted.get() and (twin := _twin(self, shape)) in self.graphs:
        return twin
    return shape
