"""A prefill that interrupts bursts is one graph, and gives the right tokens."""

import os
import re
from unittest.mock import patch

import pytest
from vllm.lora.request import LoRARequest

from benchmarks.soak.oracle import TARGETS, save_adapter
from tests import models
from tests.cuda.engines import UNCOMPILED, cuda_engine, whole_prefills
from tests.e2e import traffic
from tests.engines import greedy
from tests.structures import REGEX, structured
from vllm_plugin_zero.engine.ranks import TensorParallelRanks
from vllm_plugin_zero.engine.self_check import SelfCheckError, self_check

pytestmark = pytest.mark.gpu
PROMPTS = models.random_prompts([9, 20, 5, 13])
PIECEWISE = UNCOMPILED | {
    "compilation_config": {
        "mode": 0,
        "cudagraph_mode": "FULL_AND_PIECEWISE",
        "prefill_cudagraph_capture_token_sizes": [32, 64],
        "decode_cudagraph_capture_request_sizes": [4],
    }
}


@pytest.fixture(scope="module")
def engine(llama, tmp_path_factory):
    head = models.save_eagle(tmp_path_factory.mktemp("eagle"), llama)
    drafter = {"method": "eagle", "model": head, "num_speculative_tokens": 1}
    targets = [*TARGETS, "k_proj", "gate_proj"]
    adapters = {"enable_lora": True, "lora_target_modules": targets}
    with (
        # This gives piecewise graphs without torch.compile.
        patch.dict(os.environ, VLLM_USE_BREAKABLE_CUDAGRAPH="1"),
        cuda_engine(llama, speculative_config=drafter, **PIECEWISE, **adapters) as engine,
    ):
        yield engine


def test_with_drafts_an_adapter_a_grammar_and_preemption(engine, llama, tmp_path):
    merged = save_adapter(tmp_path, llama, seed=1)
    requests = traffic.staggered(PROMPTS, 24, gap=3)
    requests[2]["adapter"] = LoRARequest("one", 1, str(tmp_path))
    requests[3]["params"] = greedy(24, **structured("regex"))
    with engine.bursts_of(2), engine.counting(), whole_prefills(engine) as shapes:
        answers = traffic.play(engine, requests, preempt_all_at={14})
    assert {bool(shape.num_active_loras) for shape in shapes} == {False, True}
    assert engine.stats["fallbacks"] == {}
    for index, model in enumerate([llama, llama, merged]):
        gaps = models.transformers_gaps(model, PROMPTS[index], answers[index].tokens)
        assert len(gaps) == 24
        assert max(gaps) < 0.3
    text = engine.llm.get_tokenizer().decode(answers[3].tokens[:-1])
    assert re.fullmatch(REGEX, text)
    engine.assert_idle()


def test_requests_that_start_together_prefill_as_in_stock_vllm(engine):
    with whole_prefills(engine) as shapes:
        engine.generate(models.random_prompts([50, 40, 30], seed=1), greedy(4))
    assert engine.stats["burst_tokens"] > 0
    assert shapes == []


def test_the_self_check_notices_a_wrong_one(engine):
    engine.drain()
    runner = engine.runner
    with (
        whole_prefills(engine, spoil=True),
        runner.pipeline.start_up(),
        pytest.raises(SelfCheckError, match="where a stock step"),
    ):
        self_check(runner, runner.pipeline.trials(), TensorParallelRanks())
