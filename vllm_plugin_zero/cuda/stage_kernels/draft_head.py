"""vLLM's Marlin product and a Triton kernel, for `stages/drafters/draft_head.py`."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from vllm.model_executor.layers.quantization.utils import marlin_utils as marlin
from vllm.scalar_type import scalar_types
from vllm.utils.math_utils import round_up

# At twice as many, Marlin's arithmetic and the rescoring cost what fewer bits save.
MOST_ROWS = 32
_CODE, _GROUP = scalar_types.uint4b8, 64
_TILE_TOKENS, _TILE_INPUTS = 64, 16
# The head is packed in this many pieces, so that the scratch is a 16th of the codes.
_PIECES = 128
# A program shortlists this many tokens from one such part of the vocabulary.
_SHORTLIST, _PARTS = 8, 8


class Packed(NamedTuple):
    codes: torch.Tensor
    scales: torch.Tensor
    no_zeros: torch.Tensor
    locks: torch.Tensor
    # The scratch for packing.
    piece: torch.Tensor
    piece_scales: torch.Tensor


def can_pack(weight: torch.Tensor) -> bool:
    return (
        weight.element_size() == 2
        and weight.shape[1] % _GROUP == 0
        and marlin.check_marlin_supported(_CODE, _GROUP)
    )


def pack_head(weight: torch.Tensor) -> Packed:
    vocab, depth = weight.shape
    # Marlin lays out the scales of a single group differently, so there are at least two.
    n, k = marlin.marlin_padded_nk(vocab, max(depth, 2 * _GROUP), _GROUP)
    rows = round_up(triton.cdiv(n, _PIECES), _TILE_TOKENS)
    packed = Packed(
        codes=weight.new_empty(k // _TILE_INPUTS, 2 * n, dtype=torch.int32),
        scales=weight.new_empty(k // _GROUP, n),
        no_zeros=weight.new_empty(0, dtype=torch.int32),
        locks=marlin.marlin_make_workspace_new(weight.device),
        piece=weight.new_empty(rows, k, dtype=torch.float32),
        piece_scales=weight.new_empty(rows, k // _GROUP, 1, dtype=torch.float32),
    )
    repack_head(packed, weight)
    return packed


def repack_head(packed: Packed, weight: torch.Tensor) -> None:
    """Allocates nothing, since the KV cache may have taken all that was free.

    Marlin's own repack needs a second copy, and on Hopper a driver for CUDA 13.2.
    """
    (rows, k), n = packed.piece.shape, packed.scales.shape[1]
    for start in range(0, n, rows):
        source, count = weight[start : start + rows], min(rows, n - start)
        values, scales = packed.piece[:count].zero_(), packed.piece_scales[:count]
        values[: len(source), : source.shape[1]] = source
        groups = values.view(count, -1, _GROUP)
        torch.linalg.vector_norm(groups, torch.inf, -1, keepdim=True, out=scales)
        # Marlin transposes the 8 x 8 scales of a tile's tokens.
        stored = packed.scales[:, start : start + count].unflatten(1, (-1, 8, 8))
        transposed = scales.div_(7.5).view(-1, 8, 8, k // _GROUP).permute(3, 0, 2, 1)
        transposed.copy_(stored.copy_(transposed))  # Divide by the rounded scales.
        groups.div_(scales).nan_to_num_().round_().clamp_(-8, 7).add_(8)
        # In a tile, token 16a + 8b + c and input 8h + 2d + e are at byte [c, d, a, e, b],
        # in its high half if h is 1.
        low, high = values.view(-1, 4, 2, 8, k // _TILE_INPUTS, 2, 4, 2).unbind(5)
        tiles = low.add_(high, alpha=16).permute(4, 0, 3, 5, 1, 6, 2)
        words = packed.codes[:, 2 * start : 2 * (start + count)]
        words.view(torch.uint8).view(tiles.shape).copy_(tiles)


def head_logits(x: torch.Tensor, packed: Packed, weight: torch.Tensor) -> torch.Tensor:
    vocab, depth = weight.shape
    operands = packed.codes, packed.scales, packed.no_zeros, packed.locks
    logits = marlin.apply_gptq_marlin_linear(x, *operands, _CODE, vocab, depth)
    logits = logits.contiguous()
    block = min(triton.next_power_of_2(triton.cdiv(vocab, _PARTS)), 2048)
    sizes = vocab, depth, _SHORTLIST, block, triton.next_power_of_2(depth)
    _rescore[len(x), _PARTS](logits, x, weight, *sizes, num_warps=8)
    return logits


@triton.jit
def _rescore(
    logits: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    vocab: tl.constexpr,
    depth: tl.constexpr,
    SHORTLIST: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH_BLOCK: tl.constexpr,
) -> None:
    row, lane, i = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, DEPTH_BLOCK)
    span = tl.cdiv(vocab, tl.num_programs(1))
    first = tl.program_id(1) * span
    end = tl.minimum(first + span, vocab)
    logits += row * vocab
    # Each lane keeps the best of the tokens that it reads.
    best = tl.full([BLOCK], float("-inf"), tl.float32)
    tokens = tl.full([BLOCK], end - 1, tl.int32)
    for start in range(first, end, BLOCK):
        ids = start + lane
        values = tl.load(logits + ids, mask=ids < end, other=float("-inf")).to(tl.float32)
        tokens = tl.where(values > best, ids, tokens)
        best = tl.where(values > best, values, best)
    inputs = tl.load(x + row * depth + i, mask=i < depth, other=0).to(tl.float32)
    for _ in range(SHORTLIST):
        chosen = lane == tl.argmax(best, 0)
        token = tl.max(tl.where(chosen, tokens, 0)).to(tl.int64)
        best = tl.where(chosen, float("-inf"), best)
        weights = tl.load(weight + token * depth + i, mask=i < depth, other=0)
        tl.store(logits + token, tl.sum(inputs * weights.to(tl.float32)))
