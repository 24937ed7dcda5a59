"""The served model's inputs, and its forward pass."""

from copy import copy
from functools import partial

import torch
from vllm.forward_context import set_forward_context
from vllm.model_executor.models.interfaces import requires_raw_input_tokens

from vllm_plugin_zero.executor.stage import RoundState
from vllm_plugin_zero.stages.core.base import VllmStage
from vllm_plugin_zero.stages.core.parts import EngineParts


class Prepare(VllmStage):
    """Fills the model's inputs from each request's last token and its drafts.

    A finished or padding request gets the inputs of vLLM's dummy requests: token 0 at the
    first positions.
    """

    name = "prepare"

    def run(self, state: RoundState) -> None:
        shape, done = state.shape, self.queries.limits.done
        self.kernels(self.name).prepare[(shape.batch_size,)](
            state.batch, self.requests, done, state.inputs, shape.width
        )
        state.model_inputs = {
            "input_ids": state.inputs.input_ids,
            "positions": state.inputs.positions,
            "inputs_embeds": None,
            "intermediate_tensors": None,
        }


class MRope(VllmStage):
    """After the prompt, each axis is the position plus a request's fixed offset."""

    name = "M-RoPE"

    @classmethod
    def applies(cls, engine: EngineParts) -> bool:
        return engine.model_state.rope_state is not None

    def set_up(self) -> None:
        self._rope = rope = copy(self.engine.model_state.rope_state)
        offsets = rope.prefill_delta
        rope.prefill_delta = copy(offsets)
        # An image makes the offset negative, and a finished or padding request is at
        # position 0. To keep the sum valid, such a request reads 0 from row -1.
        table = partial(self.queries.add_table, offsets.dtype, dead_row=True)
        rope.prefill_delta.gpu = table(lambda query: offsets.np[query.row])
        self._no_prefill = table(lambda query: 0)

    def run(self, state: RoundState) -> None:
        inputs, rows = state.inputs, state.batch.live_rows
        self._rope.prepare_positions(
            rows, inputs.query_start_loc, self._no_prefill, inputs.positions
        )
        state.model_inputs["positions"] = self._rope.get_positions(state.shape.tokens)


class Forward(VllmStage):
    """Runs the model, and computes its logits."""

    name = "forward"
    serves = ("DefaultModelState",)

    def run(self, state: RoundState) -> None:
        engine, inputs = self.engine, state.model_inputs
        if engine.takes_embeddings:  # As multimodal models do, also for their own text.
            embed = engine.model_state.dummy_inputs_embeds
            inputs["inputs_embeds"] = embed(state.shape.tokens, inputs["input_ids"])
            if not requires_raw_input_tokens(engine.model):
                inputs["input_ids"] = None
        with set_forward_context(
            state.attention.attn_metadata,
            engine.config,
            num_tokens=state.shape.tokens,
            slot_mapping=state.attention.slot_mappings,
            is_padding=state.inputs.is_padding,
        ):
            output = engine.model(**inputs)
        state.hidden, state.aux_hidden = (
            output if engine.returns_aux_hidden else (output, None)
        )
        logits = engine.model_state.compute_sample_logits(state.hidden)
        if engine.masked_token_ids is not None:
            logits.index_fill_(-1, engine.masked_token_ids, -torch.inf)
        state.raw_logits = state.logits = logits
