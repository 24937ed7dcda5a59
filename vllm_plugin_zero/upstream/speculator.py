"""The passes of vLLM's autoregressive speculators, outside of their own graphs."""

from typing import Any

import torch
from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.cudagraph_utils import AttentionState, BatchExecutionDescriptor
from vllm.v1.worker.gpu.input_batch import InputBatch

_EAGER = CUDAGraphMode.NONE


def load_sampling_state(
    speculator: Any, rows: torch.Tensor, temperature: torch.Tensor, seeds: torch.Tensor
) -> None:
    speculator._copy_request_inputs(len(rows), rows, temperature, seeds)


def run_first_pass(
    speculator: Any, batch_size: int, tokens: int, attention: AttentionState
) -> None:
    speculator.on_prefill_begin(batch_size)
    speculator._prefill(batch_size, tokens, *attention, None, _EAGER)
    speculator.on_prefill_end(batch_size)


def begin_decode_passes(
    speculator: Any, scored: InputBatch, num_rejected: torch.Tensor
) -> None:
    size = scored.num_reqs
    padded = BatchExecutionDescriptor(_EAGER, num_tokens=size, num_reqs=size)
    speculator._prepare_decode_inputs(scored, num_rejected, size, False, padded)
    speculator.on_multi_step_decode_begin(size)


def run_decode_pass(
    speculator: Any, batch_size: int, attention: AttentionState, drafts: int
) -> None:
    speculator._decode(batch_size, batch_size, *attention, None, _EAGER, drafts)
