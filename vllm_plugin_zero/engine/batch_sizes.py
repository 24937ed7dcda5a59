"""The batch sizes that burst. Scheduler and workers derive them from one config."""

from vllm.config import VllmConfig
from vllm.config.compilation import (
    decode_cudagraph_capture_max_tokens,
    decode_cudagraph_capture_shapes,
)

from vllm_plugin_zero.stages.drafters.registry import registration

# A recording keeps the memory of its logits. A larger batch bursts in parts.
_MAX_TOKENS = 1024
# Where vLLM captures no graphs to follow. On a CPU, padding costs as much as a request.
_FINE_GRID = [*range(1, 16), *range(16, 64, 4), *range(64, 256 + 1, 8)]


def batch_sizes(config: VllmConfig) -> dict[int, list[int]]:
    """For each number of drafts that a round may verify, the sizes in ascending order.

    A batch is padded to the next of them, just as vLLM would pad it.
    """
    most, speculation = config.num_speculative_tokens, config.speculative_config
    if speculation and speculation.uses_dynamic_speculative_decoding():
        widths = config.get_decode_cudagraph_query_lens(most + 1)
        return {w - 1: _sizes(config, w - 1, widths[w]) for w in sorted(widths)[::-1]}
    sizes = _sizes(config, most, config.scheduler_config.max_num_seqs)
    model = config.model_config
    # vLLM's metadata for recurrent layers can be recorded only at the full length.
    if model.is_hybrid or model.is_attention_free or not registration(config).shortens:
        return {most: sizes}
    return dict.fromkeys([most, most // 2, 0], sizes)


def recorded_sizes(config: VllmConfig, on_demand: bool) -> dict[int, list[int]]:
    """Where each recording costs start-up time, shorter speculation gets fewer sizes."""
    return {
        drafts: sizes if on_demand or not place else sparse(sizes)
        for place, (drafts, sizes) in enumerate(batch_sizes(config).items())
    }


def sparse(sizes: list[int]) -> list[int]:
    """Few of the ascending `sizes`, such that padding adds at most a half."""
    kept = [sizes[-1]]
    for size in reversed(sizes):
        if kept[-1] > 1.5 * size:
            kept.append(size)
    return kept[::-1]


def _sizes(config: VllmConfig, drafts: int, requests: int) -> list[int]:
    limits, compilation = config.scheduler_config, config.compilation_config
    # A draft model's first pass takes one token more than the target's.
    widest = drafts + 2 if config.num_speculative_tokens else 1
    most = min(requests, limits.max_num_batched_tokens // widest)
    grid, tokens = _FINE_GRID, _MAX_TOKENS
    if captured := decode_cudagraph_capture_max_tokens(compilation):
        grid = compilation.decode_cudagraph_capture_request_sizes
        tokens = min(tokens, captured)
    shapes = decode_cudagraph_capture_shapes(grid, {drafts + 1: most}, tokens)
    return [size for size, _ in shapes]
