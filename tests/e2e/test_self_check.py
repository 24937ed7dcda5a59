"""At start-up a wrong round is caught, and a right one leaves no trace."""

import os
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
from vllm import LLM
from vllm.distributed import get_tensor_model_parallel_rank

from tests import faults
from tests.e2e.test_fallbacks import PROMPTS, assert_runs_stock_steps
from tests.engines import Engine, greedy
from tests.forks import CONTEXT
from vllm_plugin_zero.stages.pipeline import FINISHING
from vllm_plugin_zero.worker import runner, start_up
from vllm_plugin_zero.worker.self_check import check as self_check


@pytest.mark.parametrize(
    ("fault", "reason", "cause"),
    [
        (faults.host_read, "recording failed", ""),
        (faults.wrong_logits, "self-check failed", "where a stock step chose"),
        (faults.stale_positions, "self-check failed", "where a stock step chose"),
        (faults.top_k_ignored, "self-check failed", "where a stock step chose"),
        (faults.wrong_logprobs, "self-check failed", "a logprob of"),
    ],
)
def test_a_wrong_round_means_stock_steps(llama, stock, zero_log, fault, reason, cause):
    with fault(), Engine(llama, bursts=False, max_num_seqs=3) as engine:
        assert_runs_stock_steps(zero_log, stock, engine, reason)
    assert cause in zero_log.text


THINKING = {"reasoning_config": {"reasoning_start_str": "a", "reasoning_end_str": "b"}}
STAGE_FAULTS = [
    *(
        (stage.name, faults.idle(stage), THINKING)
        for stage in FINISHING
        if stage.optional and stage.name not in ("temperature", "logprobs")
    ),
    ("logprob_token_ids", faults.named_ids_ignored, {}),
    ("KV blocks", faults.one_block, {}),
    ("adapters", faults.adapters_ignored, {"enable_lora": True}),
]


@pytest.mark.parametrize(
    ("name", "fault", "options"), STAGE_FAULTS, ids=[name for name, *_ in STAGE_FAULTS]
)
def test_each_stage_brings_a_request(llama, zero_log, name, fault, options):
    with fault(), Engine(llama, bursts=False, **options) as engine:
        assert engine.runner.blocker == "self-check failed"
    assert f"with the {name} stage, a round" in zero_log.text


def test_rounding_is_no_fault(llama):
    with faults.rounding(), Engine(llama, max_num_seqs=3) as engine:
        engine.generate(PROMPTS, greedy(20))
    assert engine.stats["burst_tokens"] == 38


@pytest.fixture(scope="module")
def check_again(llama):
    """Unrecorded rounds take a fault at any time, so one engine serves for all."""
    with Engine(llama, dtype="bfloat16", enforce_eager=True, **THINKING) as engine:

        @torch.inference_mode()
        def check():
            pipeline = engine.runner.pipeline
            with pipeline.start_up():
                start_up.self_check(engine.runner, pipeline.trials())

        yield check


@pytest.mark.cpu
def test_low_precision_excuses_what_rounding_does(check_again):
    spy = patch.object(self_check, "_decode_both", wraps=self_check._decode_both)
    with faults.rounding_in_the_tail(), spy as decodes:
        check_again()
    assert decodes.call_count == 2  # Each batch once.
    with faults.outlier(first_token=162), spy as decodes:
        check_again()
    assert decodes.call_count == 2 + 3  # Until three of five prompts cannot disagree.


# In a tiny model, one misplaced key moves the logits by less than a near-tie of 16 bits.
RECURRING = {
    **{
        name: fault
        for name, fault, _ in STAGE_FAULTS
        if name not in ("KV blocks", "adapters")
    },
    "wrong logits": faults.wrong_logits,
    "wrong logprobs": faults.wrong_logprobs,
    "NaN logprobs": faults.nan_logprobs,
    "stale positions": faults.stale_positions,
    "top-k ignored": faults.top_k_ignored,
}


@pytest.mark.cpu
@pytest.mark.parametrize("name", RECURRING)
def test_low_precision_excuses_no_fault(check_again, name):
    with RECURRING[name](), pytest.raises(self_check.SelfCheckError):
        check_again()


def test_it_leaves_no_trace(llama):
    def state_and_answers():
        suffix = {"method": "suffix", "num_speculative_tokens": 2}
        with Engine(llama, speculative_config=suffix, max_num_seqs=3) as engine:
            state = [cache[1:].clone() for cache in engine.runner.kv_caches]
            state.append(engine.runner.speculator.corpus.clone())
            stats = engine.llm.collective_rpc("zero_stats")[0]
            assert not any(stats.values())
            with engine.bursts_of(4, drafts=2):
                return state, engine.generate(PROMPTS, greedy(20, temperature=1.0))

    with patch.object(start_up, "self_check", wraps=start_up.self_check) as spy:
        state, unseeded = state_and_answers()
    spy.assert_called_once()
    with patch.object(start_up, "self_check"):
        untouched, expected = state_and_answers()
    assert all(map(torch.equal, state, untouched))
    assert unseeded == expected


def test_an_engine_with_no_room_for_it_says_so(llama, zero_log):
    with Engine(llama, max_model_len=8, max_num_seqs=1) as engine:
        engine.generate([[5]], greedy(5))
    assert engine.stats["burst_tokens"] == 4
    assert "no room for the start-up self-check" in zero_log.text


def serve_with_a_fault_on_rank_1(model, fault, results):
    """In a process of its own, from which vLLM forks the workers."""
    start = runner.ZeroModelRunner.start_executor

    def start_with_fault(self):
        with fault() if get_tensor_model_parallel_rank() == 1 else nullcontext():
            start(self)

    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
    with patch.object(runner.ZeroModelRunner, "start_executor", start_with_fault):
        llm = LLM(model, dtype="float32", tensor_parallel_size=2, max_num_seqs=3)
    [output] = llm.generate({"prompt_token_ids": PROMPTS[0]}, greedy(10))
    results.put((list(output.outputs[0].token_ids), llm.collective_rpc("zero_stats")))
    llm.llm_engine.engine_core.shutdown()


@pytest.mark.cpu
def test_ranks_agree_on_a_failure(llama, stock):
    results = CONTEXT.Queue()
    arguments = llama, faults.host_read, results
    process = CONTEXT.Process(target=serve_with_a_fault_on_rank_1, args=arguments)
    process.start()
    try:
        tokens, stats = results.get(timeout=300)
    finally:
        process.join(30)
        process.kill()
    assert tokens == stock.generate(PROMPTS[:1], greedy(10))[0].tokens
    assert [rank["fallbacks"] for rank in stats] == [{"recording failed": 9}] * 2
