"""All that stages may touch of vLLM's model runner.

vLLM binds each of these before the rounds are recorded. Sleep, new weights and adapters
change them only in place.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:  # The scheduler imports the stages too, and needs none of these.
    from vllm.config import VllmConfig
    from vllm.lora.request import LoRARequest
    from vllm.lora.worker_manager import WorkerLoRAManager
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.worker.gpu.block_table import BlockTables
    from vllm.v1.worker.gpu.input_batch import InputBuffers
    from vllm.v1.worker.gpu.lora_utils import LoraState
    from vllm.v1.worker.gpu.model_states.interface import ModelState
    from vllm.v1.worker.gpu.sample.sampler import Sampler
    from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache
    from vllm.v1.worker.utils import AttentionGroup


@dataclass(frozen=True)
class Lora:
    state: "LoraState"
    manager: "WorkerLoRAManager"
    # Takes each token's adapter id, and the adapters that those ids name.
    activate: "Callable[[tuple[int, ...], set[LoRARequest]], None]"
    # For start-up: a context with dummy adapters, and vLLM's hook that activates them.
    dummies: Callable[[], AbstractContextManager[object]]
    activate_dummies: Callable[[int, int, int], None]


@dataclass(frozen=True)
class EngineParts:
    # Do not copy `max_model_len` from here: vLLM may lower it after the recording.
    config: "VllmConfig"
    vocab_size: int
    most_drafts: int  # That a round verifies for one request.
    # The largest batch for which rounds draft by themselves. 0 if they never do.
    largest_drafting_batch: int

    model: torch.nn.Module
    model_state: "ModelState"
    takes_embeddings: bool
    returns_aux_hidden: bool
    masked_token_ids: torch.Tensor | None
    lora: Lora | None
    # From the number of tokens in the latest forward pass to their experts.
    routed_experts: Callable[[int], torch.Tensor] | None

    input_buffers: "InputBuffers"
    block_tables: "BlockTables"
    attn_groups: "list[list[AttentionGroup]]"
    kv_cache_config: "KVCacheConfig"

    sampler: "Sampler"
    block_verification: bool
    speculator: Any  # vLLM's, or None.
    draft_logits: "DraftLogitsCache | None"  # Only if drafts are sampled.
    draft_context: Callable[[], AbstractContextManager[object]]  # For a draft's passes.
    draft_head: Any  # Our `DraftHead`, or None.
    next_prefill_tokens: torch.Tensor

    @property
    def own_drafts(self) -> bool:
        return self.largest_drafting_batch > 0
