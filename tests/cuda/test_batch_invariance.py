"""With VLLM_BATCH_INVARIANT, bursts give stock vLLM's logprobs to the bit."""

import os
import subprocess
import sys

import pytest

from tests import mock_gpu, models
from tests.cuda.engines import UNCOMPILED, cuda_engine
from tests.engines import greedy, slow

pytestmark = pytest.mark.gpu
# Several of both kernels' blocks, so that their orders of summing differ.
VOCAB = 5000
PARAMS = [
    greedy(8, logprobs=0),
    greedy(8, logprobs=2, temperature=0.8, top_p=0.9, seed=3),
    greedy(8, logprob_token_ids=[5, 4999], repetition_penalty=1.2),
]


def logprobs(outputs):
    """Which of several equal logits is listed as an alternative is open."""
    return [
        (token, entry[token].logprob, sorted({each.logprob for each in entry.values()}))
        for [answer] in (output.outputs for output in outputs)
        for token, entry in zip(answer.token_ids, answer.logprobs, strict=True)
    ]


def check(folder, mode):
    model = models.save_model(folder, "qwen3", vocab_size=VOCAB, head_dim=128)
    prompts, options = models.random_prompts([3, 15, 6]), {"logprobs_mode": mode}
    if mode == "processed_logprobs":
        options["speculative_config"] = {"method": "ngram", "num_speculative_tokens": 2}
    with cuda_engine(model, drafts=True, **UNCOMPILED | options) as engine:
        with engine.stock_steps():
            expected = logprobs(engine.outputs(prompts, PARAMS))
        assert logprobs(engine.outputs(prompts, PARAMS)) == expected
        assert engine.stats["burst_tokens"] == 3 * 7
        engine.llm.reset_prefix_cache()
        assert logprobs(engine.outputs(prompts[1:2], PARAMS[1])) == expected[8:16]
        repeating = greedy(12, logprobs=1, allowed_token_ids=[7, 8])
        with engine.stock_steps():
            expected = logprobs(engine.outputs(prompts[:1], repeating))
        assert logprobs(engine.outputs(prompts[:1], repeating)) == expected
        assert engine.stats["accepted"] > 0


@pytest.mark.parametrize("mode", ["raw_logprobs", slow("processed_logprobs")])
def test_logprobs_to_the_bit(tmp_path, mode):
    """In a process of its own: vLLM replaces torch's kernels for good."""
    env = os.environ | {"VLLM_BATCH_INVARIANT": "1"}
    command = sys.executable, "-m", __name__, tmp_path, mode
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-6000:]


if __name__ == "__main__":
    if mock_gpu.is_active():
        mock_gpu.install()
    check(*sys.argv[1:])
