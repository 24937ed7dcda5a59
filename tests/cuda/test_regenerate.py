"""A client's "regenerate" button, with the pacing that users get."""

import pytest

from tests.cuda.engines import PROMPTS, UNCOMPILED, cuda_engine
from tests.e2e.test_speculation import speculation
from tests.engines import greedy

pytestmark = pytest.mark.gpu


def test_with_drafts_by_batch_size(tmp_path):
    target, config = speculation("eagle", tmp_path)
    config["num_speculative_tokens"] = 3
    config["num_speculative_tokens_per_batch_size"] = [(1, 2, 3), (3, 4, 1)]
    options = UNCOMPILED | {"env": {"VLLM_ZERO_BURST_MS": ""}}
    with cuda_engine(target, speculative_config=config, **options) as engine:
        front = engine.llm.llm_engine
        with engine.counting():
            for turn in range(3):
                prompt = {"prompt_token_ids": PROMPTS[0]}
                front.add_request(str(turn), prompt, greedy(100))
                front.abort_request([str(turn - 1)])
                for _ in range(14):
                    front.step()
            front.abort_request([str(turn)])
        assert engine.stats["burst_tokens"] > 0
        engine.assert_idle()
