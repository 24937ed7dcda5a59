"""Which engines draft by themselves, from their requests' text, and in which shapes.

vLLM is told of no speculation, so its stock steps and its KV cache stay as they are.
"""

from collections.abc import Sequence

from vllm.config import VllmConfig
from vllm.config.compilation import decode_cudagraph_capture_max_tokens
from vllm.v1.attention.backend import AttentionCGSupport

from vllm_plugin_zero.config import Switches, steps_block_host
from vllm_plugin_zero.engine.batch_sizes import batch_sizes
from vllm_plugin_zero.engine.models import (
    ATTENTION,
    Attention,
    backend_name,
    can_record,
    decoding_builder_class,
)
from vllm_plugin_zero.stages.core.attention import WIDENED
from vllm_plugin_zero.stages.core.lineage import step_class

# For each number of drafts, the sizes of a GPU's recordings in tokens. A pass of a few
# dozen tokens costs as much as one, and beyond 256 a draft costs nearly a token's time.
GPU_TOKENS = {
    7: (8, 32, 64, 128, 256),
    3: (32, 64, 96, 128, 192, 256),
    1: (32, 64, 96, 128, 192, 256),
}
_MOST_CPU_TOKENS = 64
# Bounds the buffers for a request's tokens and logprobs in a burst with drafts.
MOST_BURST_TOKENS = 128


def own_drafts_blocker(
    config: VllmConfig, attention: Sequence[Attention] = ()
) -> str | None:
    """Why an engine that bursts makes no drafts of its own."""
    model = config.model_config
    if config.speculative_config is not None:
        return "--speculative-config"
    if Switches.from_env().stock_drafts:
        return "VLLM_ZERO_STOCK_DRAFTS"
    if model.is_hybrid or model.is_attention_free:
        return "recurrent layers"  # They would need a state for each draft.
    for layers in attention:
        builder = step_class(decoding_builder_class(layers.backend)).__name__
        uniform = can_record(config, layers, AttentionCGSupport.UNIFORM_BATCH)
        if builder not in WIDENED or not uniform:
            return f"{ATTENTION} {backend_name(layers.backend)}"
    return None if _sizes(config) else "no room for drafts in a batch"


def own_draft_sizes(config: VllmConfig) -> dict[int, list[int]]:
    """As `batch_sizes`, for the rounds that verify such drafts. The most come first."""
    return {} if own_drafts_blocker(config) else _sizes(config)


def describe_own_drafts(config: VllmConfig, blocker: str | None) -> str:
    """For the start-up line and the doctor."""
    if blocker is not None:
        return f"no drafts ({blocker})"
    source = "a request's own text"
    if Switches.from_env().shared_drafts:
        source += " and other requests' answers"
    return f"up to {max(_sizes(config))} drafts from {source}"


def _sizes(config: VllmConfig) -> dict[int, list[int]]:
    plain, limits = batch_sizes(config)[0], config.scheduler_config
    most_tokens = limits.max_num_batched_tokens
    if config.model_config.use_mla:
        # These backends size their buffers for one token of each request.
        captured = decode_cudagraph_capture_max_tokens(config.compilation_config)
        most_tokens = min(limits.max_num_seqs, captured or most_tokens)
    sizes = {}
    for drafts, grid in GPU_TOKENS.items():
        width = drafts + 1
        wanted = [tokens // width for tokens in grid]
        if steps_block_host():  # Padding costs as much as a request there.
            wanted = [size for size in plain if size * width <= _MOST_CPU_TOKENS]
        if largest := min(max(plain, default=0), most_tokens // width):
            sizes[drafts] = sorted({min(size, largest) for size in wanted})
    return sizes
