"""Faults to plant in a round."""

from unittest.mock import patch

from vllm_plugin_zero.engine import sampling
from vllm_plugin_zero.engine.target import VllmTarget


def _scoring(change):
    score = VllmTarget.score
    return patch.object(VllmTarget, "score", lambda *args: change(score(*args)))


def host_read():
    return _scoring(lambda logits: logits + 0 * logits.max().item())


def wrong_logits():
    return _scoring(lambda logits: logits.roll(1, -1))


def wrong_logprobs():
    return _scoring(lambda logits: logits * 0.25)


def rounding():
    return _scoring(lambda logits: logits * 1.0001)


def top_k_ignored():
    return patch.object(sampling, "apply_top_k_top_p", lambda logits, k, p: logits * 0)


def stale_positions():
    score = VllmTarget.score

    def at_position_0(target, *args):
        target.inputs.positions.zero_()
        return score(target, *args)

    return patch.object(VllmTarget, "score", at_position_0)
