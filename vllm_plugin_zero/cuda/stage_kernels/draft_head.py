"""vLLM's Marlin product and a Triton kernel, for `stages/drafters/draft_head.py`."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from vllm.model_executor.layers.quantization.utils import marlin_utils as marlin
from vllm.scalar_type import scalar_types

from vllm_plugin_zero.upstream.marlin import gptq_marlin_repack

_CODE, _GROUP = scalar_types.uint4b8, 64
_ROWS_AT_ONCE = 8192  # Bounds the memory that packing takes.
# A program shortlists this many tokens from one such part of the vocabulary.
_SHORTLIST, _PARTS = 8, 8


class Packed(NamedTuple):
    codes: torch.Tensor
    scales: torch.Tensor
    no_zeros: torch.Tensor
    locks: torch.Tensor


def can_pack(weight: torch.Tensor) -> bool:
    return (
        weight.element_size() == 2
        and weight.shape[1] % _GROUP == 0
        and marlin.check_marlin_supported(_CODE, _GROUP)
    )


def pack_head(weight: torch.Tensor) -> Packed:
    (vocab, depth), device = weight.shape, weight.device
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=device)
    # As in a GPTQ checkpoint: a word holds eight consecutive inputs of one token.
    words = torch.empty(depth // 8, vocab, dtype=torch.int32, device=device)
    scales = weight.new_empty(depth // _GROUP, vocab)
    for start in range(0, vocab, _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        groups = weight[rows].unflatten(1, (-1, _GROUP)).float()
        scale = (groups.abs().amax(-1, keepdim=True) / 7.5).to(weight.dtype)
        codes = (groups / scale).nan_to_num().round().clamp(-8, 7).int() + 8
        codes = codes.view(len(codes), -1, 8) << shifts
        words[:, rows] = codes.sum(-1, dtype=torch.int32).T
        scales[:, rows] = scale[..., 0].T
    n, k = marlin.marlin_padded_nk(vocab, depth, _GROUP)
    words = marlin.marlin_pad_qweight(words, vocab, depth, n, k)
    scales = marlin.marlin_pad_scales(scales, vocab, depth, n, k, _GROUP)
    return Packed(
        gptq_marlin_repack(words, k, n, _CODE.size_bits),
        marlin.marlin_permute_scales(scales, k, n, _GROUP),
        words.new_empty(0),
        marlin.marlin_make_workspace_new(device),
    )


def head_logits(x: torch.Tensor, packed: Packed, weight: torch.Tensor) -> torch.Tensor:
    vocab, depth = weight.shape
    logits = marlin.apply_gptq_marlin_linear(x, *packed, _CODE, vocab, depth).contiguous()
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
