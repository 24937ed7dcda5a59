"""A request beyond a limit is refused on arrival, and one at the limit runs."""

import asyncio
import math
from unittest.mock import patch

import numpy as np
import pytest
import torch
from vllm import AsyncEngineArgs, SamplingParams, envs
from vllm.exceptions import VLLMValidationError
from vllm.lora.request import LoRARequest
from vllm.sampling_params import RepetitionDetectionParams
from vllm.v1.engine.async_llm import AsyncLLM

from tests import models
from tests.engines import Engine, greedy

VOCAB, PROMPT = 1100, [5, 6, 7]
MOST_TOKENS = 2**31 - 1 - len(PROMPT)


def ids(count):
    return list(range(10, 10 + count))


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """A model with a second end-of-sequence id, which vLLM adds to `stop_token_ids`."""
    folder = tmp_path_factory.mktemp("limits")
    model = models.save_model(folder, "llama", vocab_size=VOCAB, eos_token_id=[2, 3])
    with Engine(model, max_logprobs=2 * VOCAB) as running:
        yield running


def request(options):
    return SamplingParams(**{"max_tokens": 6, "ignore_eos": True, "seed": 0} | options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"logit_bias": dict.fromkeys(ids(1025), 1)}, "at most 1024 entries.* 1025"),
        ({"logit_bias": {5: math.nan}}, "at most 3.4.*not nan"),
        ({"logit_bias": {5: 1e39}}, "at most 3.4"),
        ({"allowed_token_ids": ids(1025)}, "at most 1024 ids.* 1025"),
        ({"stop_token_ids": ids(127), "min_tokens": 1}, "at most 128 .*min_tokens"),
        ({"stop_token_ids": ids(128), "ignore_eos": False}, "at most 128 ids"),
        ({"max_tokens": MOST_TOKENS + 1}, f"to {MOST_TOKENS},"),
        ({"seed": 2**63}, f"to {2**63 - 1},"),
        ({"logprobs": VOCAB + 1}, f"to {VOCAB},"),
        ({"prompt_logprobs": VOCAB + 1}, f"to {VOCAB},"),
        ({"repetition_penalty": 1e39}, "to 3.4"),
        ({"repetition_penalty": 1e-50}, "from 1.17"),
        ({"top_k": 2**64}, r"2\*\*64 - 1"),
        ({"stream_interval": 2**70}, r"2\*\*64 - 1"),
        ({"repetition_detection": RepetitionDetectionParams(2**70, 1, 2)}, r"2\*\*64"),
        ({"max_tokens": 1e2}, "Expected `int | null`, got `float`"),
        ({"allowed_token_ids": [5.0]}, "Expected `int`, got `float`"),
        ({"extra_args": {1: 2}}, "Expected `str`, got `int`"),
        ({"stop": "\ud800"}, "surrogates not allowed"),
    ],
)
def test_beyond_a_limit(engine, options, message):
    field = next(iter(options))
    with pytest.raises(VLLMValidationError, match=f"^{field} .*({message})") as refusal:
        engine.generate([PROMPT, PROMPT], [greedy(4), request(options)])
    assert refusal.value.parameter == field
    assert len(engine.generate([PROMPT], greedy(4))[0].tokens) == 4
    engine.assert_idle()


@pytest.mark.parametrize(
    "options",
    [
        {"logit_bias": dict.fromkeys(ids(1023), -math.inf) | {9: 100}},
        {"allowed_token_ids": [*ids(1023), 9], "logit_bias": {9: 100}},
        {"stop_token_ids": ids(126), "min_tokens": 1, "logit_bias": {9: 100}},
        {"seed": 2**63 - 1, "top_k": 2**64 - 1, "logit_bias": {9: 100}},
        {"seed": -(2**63), "logprobs": VOCAB, "logit_bias": {9: 100}},
        {"seed": np.int64(1), "prompt_logprobs": VOCAB, "logit_bias": {9: 100}},
    ],
)
def test_at_a_limit(engine, options):
    assert engine.generate([PROMPT], request(options))[0].tokens == [9] * 6


def test_the_most_tokens_run_to_the_models_length(engine):
    [answer] = engine.generate([PROMPT], greedy(MOST_TOKENS))
    assert len(PROMPT + answer.tokens) == engine.llm.model_config.max_model_len
    assert engine.stats["bursts"] > 0


def test_what_comes_beside_the_parameters(engine):
    with pytest.raises(VLLMValidationError, match=r"^kv_transfer_params .* object"):
        engine.generate([PROMPT], greedy(2, extra_args={"kv_transfer_params": 5}))
    with pytest.raises(VLLMValidationError, match=r"^prompt_token_ids .*got `float`"):
        engine.generate([[5, 6.5]], greedy(2))
    with pytest.raises(VLLMValidationError, match=r"^priority .*2\*\*64"):
        engine.llm.generate({"prompt_token_ids": PROMPT}, greedy(2), priority=[2**64])


def test_limits_that_come_from_the_model(tmp_path):
    """This one has fewer tokens than its tokenizer."""
    model = models.save_model(tmp_path, "llama", vocab_size=50)
    with Engine(model, on=False, enable_prompt_embeds=True, enable_lora=True) as small:
        with pytest.raises(VLLMValidationError, match=r"^bad_words .* last is 49"):
            small.generate([PROMPT], greedy(3, bad_words=["z"]))
        with pytest.raises(VLLMValidationError, match=r"^prompt_embeds .* 64 columns"):
            small.llm.generate({"prompt_embeds": torch.ones(3, 8)}, greedy(3))
        adapter = LoRARequest("adapter", 2**31, str(tmp_path))
        with pytest.raises(VLLMValidationError, match=f"^lora_int_id .* {2**31 - 1},"):
            small.llm.generate({"prompt_token_ids": PROMPT}, lora_request=adapter)


@pytest.mark.slow
@patch.object(envs, "VLLM_WORKER_MULTIPROC_METHOD", "spawn")
def test_beside_a_serving_engine_with_a_smaller_vocabulary(engine, llama):
    """That engine has a process of its own, and so decodes what it is sent."""

    def stopping_at(token):
        return greedy(3, extra_args={"stop_token_sequences": [[token]]})

    async def serve():
        options = {"kv_cache_memory_bytes": 1 << 23, "gpu_memory_utilization": 0.2}
        served = AsyncLLM.from_engine_args(
            AsyncEngineArgs(llama, dtype="float32", max_num_seqs=1, **options)
        )

        async def ask(params):
            stream = served.generate({"prompt_token_ids": PROMPT}, params, "request")
            return [output async for output in stream][-1].outputs[0].token_ids

        try:
            assert len(engine.generate([PROMPT], stopping_at(VOCAB - 1))[0].tokens) == 3
            with pytest.raises(VLLMValidationError, match="token id from 0 to 255"):
                await ask(stopping_at(VOCAB - 1))
            with pytest.raises(VLLMValidationError, match=r"^max_tokens"):
                await ask(greedy(3.0))
            assert len(await ask(greedy(3, seed=2**63 - 1, top_k=2**64 - 1))) == 3
        finally:
            served.shutdown()

    asyncio.run(serve())
