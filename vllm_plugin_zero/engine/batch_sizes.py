"""The batch sizes that burst. Scheduler and workers derive them from one config."""

from vllm.config import VllmConfig
from vllm.config.compilation import (
    decode_cudagraph_capture_max_tokens,
    decode_cudagraph_capture_shapes,
)

# Beyond these the device is the bottleneck, and a recording only costs memory.
_MAX_REQUESTS, _MAX_TOKENS = 256, 1024
# Where vLLM captures no graphs to follow. On a CPU, padding costs as much as a request.
_FINE_GRID = [*range(1, 16), *range(16, 64, 4), *range(64, _MAX_REQUESTS + 1, 8)]


def batch_sizes(config: VllmConfig) -> list[int]:
    """Ascending. A batch is padded to the next of them, just as vLLM would pad it."""
    limits, compilation = config.scheduler_config, config.compilation_config
    drafts = config.num_speculative_tokens
    # A draft model's first pass takes one token more than the target's.
    widest = drafts + 2 if drafts else 1
    most = min(
        limits.max_num_seqs, limits.max_num_batched_tokens // widest, _MAX_REQUESTS
    )
    grid, tokens = _FINE_GRID, _MAX_TOKENS
    if captured := decode_cudagraph_capture_max_tokens(compilation):
        grid = compilation.decode_cudagraph_capture_request_sizes
        tokens = min(tokens, captured)
    shapes = decode_cudagraph_capture_shapes(grid, {drafts + 1: most}, tokens)
    return [size for size, _ in shapes]
