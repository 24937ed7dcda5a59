"""Triton kernels for `stages/grammar/stage.py`."""

import torch
import triton
import triton.language as tl

from vllm_plugin_zero.cuda.stage_kernels import one_warp
from vllm_plugin_zero.executor.buffers import Logits, RequestTensors
from vllm_plugin_zero.stages.grammar.stage import RECENT

_RECENT = tl.constexpr(RECENT)
_BLOCK = 4096


def mask_logits(logits: Logits, mask_rows: torch.Tensor, masks: torch.Tensor) -> None:
    block = min(_BLOCK, triton.next_power_of_2(logits.vocab_size))
    grid = len(logits.data), triton.cdiv(logits.vocab_size, block)
    _mask_logits[grid](logits, mask_rows, masks, masks.stride(0), block)


@triton.jit
def _mask_logits(
    logits: Logits,
    mask_rows: tl.tensor,
    masks: tl.tensor,
    words: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    place = tl.program_id(0).to(tl.int64)
    mask_row = tl.load(mask_rows + place)
    if mask_row < 0:
        return
    ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    bits = tl.load(masks + mask_row * words + ids // 32, mask=ids // 32 < words, other=0)
    forbidden = ((bits >> (ids % 32)) & 1 == 0) & (ids < logits.vocab_size)
    tl.store(logits.data + place * logits.stride + ids, float("-inf"), mask=forbidden)


@one_warp(lanes="requests.num_drafts")
@triton.jit
def report_progress(
    rows: tl.tensor, requests: RequestTensors, progress: tl.tensor, BLOCK: tl.constexpr
) -> None:
    i, drafts = tl.program_id(0), requests.num_drafts
    row, report = tl.load(rows + i), progress + i * (1 + _RECENT + drafts)
    if row < 0:
        return
    length = tl.load(requests.total_len + row)
    tl.store(report, length)
    positions = length - _RECENT + tl.arange(0, _RECENT)
    history = requests.token_ids + row * requests.max_model_len
    tokens = tl.load(history + positions, mask=positions >= 0)
    tl.store(report + 1 + tl.arange(0, _RECENT), tokens, mask=positions >= 0)
    if BLOCK > 0:
        j = tl.arange(0, BLOCK)
        proposed = tl.load(requests.draft_tokens + row * drafts + j, mask=j < drafts)
        tl.store(report + 1 + _RECENT + j, proposed, mask=j < drafts)
