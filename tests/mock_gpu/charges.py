"""Charges a timed device for each pass of the target and of its drafter."""

from functools import partialmethod

import numpy as np
import torch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from benchmarks.costs import H100, Costs, Load
from tests.mock_gpu.native import library, state
from vllm_plugin_zero.executor import ZeroOverheadExecutor
from vllm_plugin_zero.stages.drafters.draft_head import MOST_ROWS


class Meter:
    """Inactive until it is started, so that start-up takes no time on the device."""

    target = drafter = None
    slowdown = 1.0
    copy_share = 1.0  # The bytes of the drafter's 4-bit head, against the real one's.
    # By the row of each request: the tokens in its KV cache.
    lengths = np.zeros(4096, int)
    rounds = ()  # For the burst that is being launched: the seconds of each half.

    @classmethod
    def start(cls, runner, slowdown):
        """A device this many times slower stands for a host as many times faster."""
        config = runner.vllm_config
        cls.target = Costs.of(config.model_config.hf_text_config)
        if speculation := config.speculative_config:
            cls.drafter = Costs.of_drafter(speculation.draft_model_config.hf_text_config)
        if head := getattr(runner, "draft_head", None):
            cls.copy_share = head.nbytes / (2 * cls.drafter.head_weights)
        cls.slowdown, state.launch_seconds = slowdown, slowdown * H100.launch_seconds


def spend(seconds):
    library.mock_spend(torch._C._cuda_getCurrentRawStream(0), Meter.slowdown * seconds)


def drafting_seconds(load, rows, drafts, head_share=1):
    """The first pass takes all the target's tokens, and each later one a token a row."""
    if Meter.drafter is None:
        return 0.0
    first = Meter.drafter.forward_seconds(load, H100)
    later = Meter.drafter.forward_seconds(Load(rows, load.context, load.context), H100)
    head = Meter.drafter.head_seconds(rows, H100, head_share)
    return first + head + max(drafts - 1, 0) * (later + head)


def stock_load(batch):
    widths = batch.num_scheduled_tokens
    ends = Meter.lengths[batch.idx_mapping_np] + widths
    # A request reads its state, and writes it once, and once more for each draft.
    states = 2 * batch.num_reqs + batch.num_draft_tokens
    return Load(
        batch.num_tokens_after_padding, ends.sum(), widths @ (ends - widths / 2), states
    )


def prepare_attn(runner, original, batch):
    """Ahead of the launches, since the device works while the host makes them."""
    if Meter.target:
        spend(Meter.target.forward_seconds(stock_load(batch), H100))
    return original(runner, batch)


def sample(runner, original, hidden, batch, grammar):
    if Meter.target:
        spend(Meter.target.head_seconds(len(batch.logits_indices), H100))
    return original(runner, hidden, batch, grammar)


def charge_drafter(batch, drafts):
    if Meter.drafter:
        spend(drafting_seconds(stock_load(batch), batch.num_reqs, drafts))


def price_burst(context, live, rounds, shape):
    """`context` and `live` are sums over the requests and the rounds that they are in."""
    context, live = context / rounds, live / rounds
    load = Load(shape.tokens, context, context * shape.width, live * (1 + shape.width))
    scoring = Meter.target.forward_seconds(load, H100)
    scoring += Meter.target.head_seconds(shape.tokens, H100)
    share = Meter.copy_share if shape.batch_size <= MOST_ROWS else 1
    return scoring, drafting_seconds(load, shape.batch_size, shape.drafts, share)


def replay(executor, original, run, *args):
    if not Meter.rounds:
        return original(executor, run, *args)
    (scoring, drafting), [recording] = Meter.rounds, run.recordings

    def charged(work, seconds):
        return lambda *count: (spend(seconds * sum(count or [1])), work(*count))[1]

    priced = recording._replace(
        score=charged(recording.score, scoring),
        finish=charged(recording.finish, drafting),
        replay=charged(recording.replay, scoring + drafting),
    )
    run.recordings = [priced]
    return original(executor, run, *args)


def install():
    for owner, name, wrapper in (
        (GPUModelRunner, "prepare_attn", prepare_attn),
        (GPUModelRunner, "sample", sample),
        (ZeroOverheadExecutor, "_replay", replay),
    ):
        setattr(owner, name, partialmethod(wrapper, getattr(owner, name)))
