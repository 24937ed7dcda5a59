"""Numba kernels for `stages/grammar/stage.py`."""

import torch

from vllm_plugin_zero.cpu.kernels.launch import kernel
from vllm_plugin_zero.cpu.kernels.pointers import Pointer, at
from vllm_plugin_zero.cpu.kernels.sampling import apply_mask
from vllm_plugin_zero.executor.buffers import Logits, RequestTensors
from vllm_plugin_zero.stages.grammar.stage import RECENT


def mask_logits(logits: Logits, mask_rows: torch.Tensor, masks: torch.Tensor) -> None:
    _mask_logits[len(logits.data)](logits, mask_rows, masks, masks.stride(0))


@kernel
def _mask_logits(
    start: int, stop: int, logits: Logits, mask_rows: Pointer, masks: Pointer, words: int
) -> None:
    for place in range(start, stop):
        if mask_rows[place] >= 0:
            scores = at(logits.data, place * logits.stride)
            apply_mask(
                scores, logits.vocab_size, at(masks, mask_rows[place] * words), words
            )


@kernel
def report_progress(
    start: int, stop: int, rows: Pointer, requests: RequestTensors, progress: Pointer
) -> None:
    drafts = requests.num_drafts
    for i in range(start, stop):
        row, report = rows[i], at(progress, i * (1 + RECENT + drafts))
        if row < 0:
            continue
        report[0] = length = requests.total_len[row]
        end = at(requests.token_ids, row * requests.max_model_len + length)
        for back in range(1, min(RECENT, length) + 1):
            report[1 + RECENT - back] = end[-back]
        for j in range(drafts):
            report[1 + RECENT + j] = requests.draft_tokens[row * drafts + j]
