"""A real vLLM engine in the test's process, with its parts within reach."""

import json
import os
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from copy import deepcopy
from dataclasses import replace
from typing import NamedTuple
from unittest.mock import patch

import pytest
from vllm import LLM, SamplingParams
from vllm.config import SpeculativeConfig

from tests.lengths import LengthWatch

MAX_MODEL_LEN = 128
BLOCK_SIZE = 16
needs_draft_temperature = pytest.mark.skipif(
    "draft_temperature_scale" not in SpeculativeConfig.__dataclass_fields__,
    reason="this vLLM has no such option",
)


def slow(*values):
    """A test's parameters that the quick tier leaves out."""
    return pytest.param(*values, marks=pytest.mark.slow)


def as_flags(options):
    """`LLM`'s arguments as those of `vllm serve`."""
    flags = []
    for name, value in options.items():
        flags.append(f"--{name.replace('_', '-')}")
        if value is not True:
            flags.append(json.dumps(value) if isinstance(value, dict) else str(value))
    return flags


class Answer(NamedTuple):
    tokens: list
    finish_reason: str
    stop_reason: object

    @classmethod
    def of(cls, completion):
        tokens = list(completion.token_ids)
        return cls(tokens, completion.finish_reason, completion.stop_reason)


def greedy(max_tokens, **options):
    return SamplingParams(
        **{"temperature": 0, "ignore_eos": True, "max_tokens": max_tokens} | options
    )


class Engine:
    def __init__(self, model, on=True, env=(), bursts=True, **options):
        """`bursts=False` is for an engine that need not burst although it is `on`."""
        switches = {"VLLM_ZERO_OVERHEAD": str(int(on)), "VLLM_ZERO_BURST_MS": "0"}
        defaults = {
            "dtype": "float32",
            "max_model_len": MAX_MODEL_LEN,
            "max_num_seqs": 16,
            "max_logprobs": 32,
            "block_size": BLOCK_SIZE,
            "kv_cache_memory_bytes": 1 << 23,
            "gpu_memory_utilization": 0.2,
        }
        with patch.dict(os.environ, switches | dict(env)):
            # vLLM writes into the dictionaries that it is given.
            self.llm = LLM(model, **defaults | deepcopy(options))
        self.lengths = None
        if on and bursts:
            assert self.runner.executor is not None, self.runner.blocker
            self.lengths = LengthWatch(self.runner)
        self.stats = None  # What the last `generate` added to the counters.

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.llm.llm_engine.engine_core.shutdown()

    @property
    def core(self):
        return self.llm.llm_engine.engine_core.engine_core

    @property
    def scheduler(self):
        return self.core.scheduler

    @property
    def runner(self):
        return self.core.model_executor.driver_worker.worker.model_runner

    @contextmanager
    def counting(self):
        before = self.llm.collective_rpc("zero_stats")[0]
        yield
        if self.lengths is not None:
            self.lengths.check()
        self.stats = {
            name: dict(Counter(value) - Counter(before[name]))
            if isinstance(value, dict)
            else value - before[name]
            for name, value in self.llm.collective_rpc("zero_stats")[0].items()
        }

    def outputs(self, prompts, params):
        prompts = [p if isinstance(p, dict) else {"prompt_token_ids": p} for p in prompts]
        with self.counting():
            return self.llm.generate(prompts, params, use_tqdm=False)

    def generate(self, prompts, params):
        outputs = self.outputs(prompts, params)
        return [Answer.of(choice) for output in outputs for choice in output.outputs]

    @contextmanager
    def bursts_of(self, rounds, drafts=None):
        """Shorten bursts, and fix their drafts, without starting another engine.

        By default the engine chooses among a speculative config's drafts, and makes none
        of its own. `drafts` may also be a function of nothing, or "chosen".
        """
        # Sampling masks need a temperature and top-k.
        masks = self.runner.model_config.return_sampling_mask
        self.generate([[5, 6]], greedy(12, temperature=float(masks), top_k=int(masks)))
        planner = self.scheduler.planner
        costs = self.drafts_costing(1 / 20) if drafts == "chosen" else nullcontext()
        if drafts is None:
            drafts = "chosen" if self.scheduler.num_spec_tokens else 0

        def choose(batch_size, most, guided):
            return min(drafts() if callable(drafts) else drafts, most)

        switches = replace(planner.pacer.switches, max_rounds=rounds)
        with costs, ExitStack() as stack:
            stack.enter_context(patch.object(planner.pacer, "switches", switches))
            if drafts != "chosen":
                limits = replace(planner.limits, always_widest=0, round_by_round=0)
                stack.enter_context(patch.object(planner, "limits", limits))
                stack.enter_context(patch.object(planner.tuner, "choose", choose))
            yield

    def drafts_costing(self, share):
        """Keeps the clock out of the choice: a draft costs `share` of a plain round."""
        times = self.scheduler.pacer.round_times
        return patch.object(times, "measured", lambda size, drafts: 1 + drafts * share)

    @contextmanager
    def stock_steps(self):
        """Makes the engine its own oracle, where a second is slow to start."""
        with patch.object(self.scheduler.planner, "blocker", "oracle"):
            yield
            self.drain()
        assert self.stats["bursts"] == 0
        self.llm.reset_prefix_cache()

    def drain(self):
        """Run the steps that are still queued after the last answer."""
        while self.scheduler.has_requests() or self.core.batch_queue:
            self.llm.llm_engine.step()

    def assert_idle(self):
        """No request, block or row is left behind."""
        self.drain()
        pool = self.scheduler.kv_cache_manager.block_pool
        assert not self.scheduler.requests
        assert pool.get_num_free_blocks() == pool.num_gpu_blocks - 1  # The null block.
        assert len(self.runner.executor.queries) == 0
        assert not self.scheduler.leaked
        self.lengths.check()
