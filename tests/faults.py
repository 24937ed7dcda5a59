"""Faults to plant in a round."""

from unittest.mock import patch

from vllm_plugin_zero.stages import truncation
from vllm_plugin_zero.stages.adapters import Adapters
from vllm_plugin_zero.stages.forward import Forward
from vllm_plugin_zero.stages.kv_blocks import KvBlocks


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


def top_k_ignored():
    return patch.object(truncation, "apply_top_k_top_p", lambda logits, k, p: logits * 0)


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
        for table in stage.runner.block_tables.input_block_tables:
            table[:, 1] = table[:, 0]

    return patch.object(KvBlocks, "load", first_block_again)


def adapters_ignored():
    load = Adapters.load
    return patch.object(Adapters, "load", lambda stage, _, shape: load(stage, [], shape))
