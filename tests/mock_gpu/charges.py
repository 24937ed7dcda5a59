"""Charges a timed device for each pass of the target and of its drafter."""

from functools import partialmethod

import numpy as np
import torch
from vllm.v1.worker.gpu.async_utils import StepTimingCollector
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from benchmarks.costs import H100, HOST_BYTE_SECONDS, PROGRAM_SECONDS, Costs, Load
from tests.mock_gpu.native import library, state
from vllm_plugin_zero.cuda.stage_kernels.draft_head import MOST_ROWS
from vllm_plugin_zero.executor.executor import ZeroOverheadExecutor


class Meter:
    """Inactive until it is started, so that start-up takes no time on the device."""

    target = drafter = None
    slowdown = 1.0
    prefills_synchronise = False  # As Gemma 4's with an image do, and FlashInfer's.
    # The bytes of the drafter's head against the real one's: in our rounds, and always.
    copy_share = head_share = 1.0
    # By the row of each request: the tokens in its KV cache, and whether it has a top-p.
    lengths, truncates = np.zeros(4096, int), np.zeros(4096, bool)
    rounds = ()  # For the burst that is being launched: the seconds of each half.

    @classmethod
    def start(cls, runner, slowdown, prefills_synchronise=False, head_share=1.0):
        """A device this many times slower stands for a host as many times faster."""
        config = runner.vllm_config
        cls.target = Costs.of(config.model_config.hf_text_config)
        if speculation := config.speculative_config:
            cls.drafter = Costs.of_drafter(speculation.draft_model_config.hf_text_config)
        if head := getattr(runner, "draft_head", None):
            cls.copy_share = head.nbytes / (2 * cls.drafter.head_weights)
        cls.slowdown, cls.prefills_synchronise = slowdown, prefills_synchronise
        cls.head_share = head_share
        state.launch_seconds = slowdown * H100.launch_seconds
        state.program_seconds = slowdown * PROGRAM_SECONDS
        state.host_byte_seconds = slowdown * HOST_BYTE_SECONDS


def spend(seconds):
    library.mock_spend(torch._C._cuda_getCurrentRawStream(0), Meter.slowdown * seconds)


def drafting_seconds(load, rows, drafts, head_share):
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


def record_batch(collector, original, batch, *args):
    """vLLM calls this just before the forward pass. The charge comes ahead of the
    launches, since the device works while the host makes them."""
    if Meter.prefills_synchronise and batch.has_prefill:
        torch.cuda.current_stream().synchronize()
    if Meter.target:
        spend(Meter.target.forward_seconds(stock_load(batch), H100))
    return original(collector, batch, *args)


def sample(runner, original, hidden, batch, grammar):
    if costs := Meter.target:
        rows = len(batch.logits_indices)
        truncates = Meter.truncates[batch.idx_mapping_np].any()
        spend(costs.head_seconds(rows, H100))
        spend(costs.sampling_seconds(rows, copies=truncates, truncates=truncates))
    return original(runner, hidden, batch, grammar)


def charge_drafter(batch, drafts):
    if Meter.drafter:
        load = stock_load(batch)
        spend(drafting_seconds(load, batch.num_reqs, drafts, Meter.head_share))


def price_burst(context, live, rounds, shape, truncates):
    """`context` and `live` are sums over the requests and the rounds that they are in."""
    context, live, costs = context / rounds, live / rounds, Meter.target
    load = Load(shape.tokens, context, context * shape.width, live * (1 + shape.width))
    scoring = costs.forward_seconds(load, H100) + costs.head_seconds(shape.tokens, H100)
    copies = bool(shape.options - {"adapters"})
    finishing = costs.sampling_seconds(shape.tokens, copies, truncates)
    share = Meter.copy_share if shape.batch_size <= MOST_ROWS else 1
    finishing += drafting_seconds(load, shape.batch_size, shape.drafts, share)
    return scoring, finishing


def replay(executor, original, run, *args):
    if not Meter.rounds:
        return original(executor, run, *args)
    (scoring, finishing), [recording] = Meter.rounds, run.recordings

    def charged(work, seconds):
        return lambda *count: (spend(seconds * sum(count or [1])), work(*count))[1]

    priced = recording._replace(
        score=charged(recording.score, scoring),
        finish=charged(recording.finish, finishing),
        replay=charged(recording.replay, scoring + finishing),
    )
    run.recordings = [priced]
    return original(executor, run, *args)


def install():
    for owner, name, wrapper in (
        (StepTimingCollector, "record_batch", record_batch),
        (GPUModelRunner, "sample", sample),
        (ZeroOverheadExecutor, "_replay", replay),
    ):
        setattr(owner, name, partialmethod(wrapper, getattr(owner, name)))
