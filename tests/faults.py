"""Faults to plant in a round."""

from unittest.mock import patch

import torch

from vllm_plugin_zero.stages.core.adapters import Adapters
from vllm_plugin_zero.stages.core.forward import Forward
from vllm_plugin_zero.stages.core.kv_blocks import KvBlocks
from vllm_plugin_zero.stages.drafters.draft_head import DraftHead
from vllm_plugin_zero.stages.drafters.text import TextDrafts
from vllm_plugin_zero.stages.options import distribution
from vllm_plugin_zero.stages.options.logprobs import Logprobs


def _scoring(change):
    run = Forward.run

    def changed(stage, state):
        run(stage, state)
        state.raw_logits = state.logits = change(state.logits)

    return patch.object(Forward, "run", changed)


def host_read():
    return _scoring(lambda logits: logits + 0 * logits.max().item())


def wrong_logits():
    return _scoring(lambda logits: logits.roll(1, -1))


def wrong_logprobs():
    return _scoring(lambda logits: logits * 0.25)


def rounding():
    return _scoring(lambda logits: logits * 1.0001)


def rounding_in_the_tail():
    """More than a near-tie of 16 bits, but only for unlikely tokens."""
    return _scoring(
        lambda logits: logits - 0.6 * (logits < logits.amax(-1, keepdim=True) - 3)
    )


def outlier(first_token):
    """Other logits for one prompt, as when rounding picks another expert."""
    run = Forward.run

    def changed(stage, state):
        run(stage, state)
        first_tokens = stage.requests.token_ids[:, :1]
        rows = state.batch.token_rows[: len(state.logits)]
        hit = first_tokens[rows] == first_token
        state.raw_logits = state.logits = torch.where(hit, -state.logits, state.logits)

    return patch.object(Forward, "run", changed)


def _after_logprobs(change):
    run = Logprobs.run
    return patch.object(Logprobs, "run", lambda s, state: (run(s, state), change(s)))


def named_ids_ignored():
    """Only the trial with named ids has a third pair in its entries."""
    return _after_logprobs(lambda stage: stage.output[..., 6].zero_())


def nan_logprobs():
    return _after_logprobs(lambda stage: stage._buffers.floats[..., 2].fill_(torch.nan))


def top_k_ignored():
    return patch.object(
        distribution, "apply_top_k_top_p", lambda logits, k, p: logits * 0
    )


def stale_positions():
    run = Forward.run

    def at_position_0(stage, state):
        stage.workspace.inputs.positions.zero_()
        run(stage, state)

    return patch.object(Forward, "run", at_position_0)


def idle(stage):
    """The stage does nothing in a round."""
    return lambda: patch.object(stage, "run", lambda *args: None)


def one_block():
    """A round finds a request's first KV block in place of its second."""
    load = KvBlocks.load

    def first_block_again(stage, *args):
        load(stage, *args)
        for table in stage.engine.block_tables.input_block_tables:
            table[:, 1] = table[:, 0]

    return patch.object(KvBlocks, "load", first_block_again)


def adapters_ignored():
    load = Adapters.load
    return patch.object(Adapters, "load", lambda stage, _, shape: load(stage, [], shape))


def wrong_draft_head():
    apply = DraftHead._apply
    return patch.object(DraftHead, "_apply", lambda *a, **k: apply(*a, **k).roll(1, -1))


def later_drafts_skipped():
    return patch("vllm_plugin_zero.upstream.speculator.run_decode_pass", lambda *a: None)


def later_positions_wrong():
    """Only a round with drafts scores more than one position of a request."""
    run = Forward.run

    def changed(stage, state):
        run(stage, state)
        if state.shape.drafts:
            later = state.batch.token_steps[:, None] > 0
            wrong = torch.where(later, state.logits.roll(1, -1), state.logits)
            state.raw_logits = state.logits = wrong

    return patch.object(Forward, "run", changed)


def no_drafts_made():
    return patch.object(TextDrafts, "_propose")


def host_read_with_drafts():
    run = Forward.run

    def changed(stage, state):
        run(stage, state)
        if state.shape.drafts:
            state.logits.max().item()

    return patch.object(Forward, "run", changed)
