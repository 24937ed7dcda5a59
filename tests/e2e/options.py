"""Random mixes of request options, and the comparison of what two engines answer."""

import numpy as np
from vllm import SamplingParams

from tests.engines import Answer
from tests.models import VOCAB, random_prompts
from tests.structures import structured

_TEXTS = random_prompts([100] * 3, seed=11)
_LETTERS = "abcdefghijklmnopqrstuvwxyz"


def _ids(rng, most):
    return rng.sample(range(3, VOCAB), rng.randint(1, most))


# Each draws the arguments for one option.
OPTIONS = {
    "logprobs": lambda rng: {"logprobs": rng.choice([0, 1, 5, 20])},
    "logprob_token_ids": lambda rng: {"logprob_token_ids": _ids(rng, 40)},
    "prompt_logprobs": lambda rng: {"prompt_logprobs": rng.randint(0, 2)},
    "repetition_penalty": lambda rng: {"repetition_penalty": rng.uniform(1.2, 2)},
    "frequency_penalty": lambda rng: {"frequency_penalty": rng.uniform(-2, -0.5)},
    "presence_penalty": lambda rng: {"presence_penalty": rng.uniform(1, 2)},
    "min_p": lambda rng: {"min_p": rng.uniform(0.1, 0.6), "temperature": 1.0},
    "min_tokens": lambda rng: {
        "min_tokens": rng.randint(4, 12),
        "stop_token_ids": rng.sample(range(3, VOCAB), 30),
    },
    "logit_bias": lambda rng: {
        "logit_bias": {token: rng.uniform(-5, 5) for token in _ids(rng, 30)}
    },
    "allowed_token_ids": lambda rng: {"allowed_token_ids": [0, *_ids(rng, 40)]},
    "bad_words": lambda rng: {"bad_words": [*rng.sample(_LETTERS, 20), "AB", "123"]},
    "structured_outputs": lambda rng: structured(rng.choice(["json", "regex", "choice"])),
    "n": lambda rng: {"n": rng.randint(2, 3), "temperature": 0.9},
    "stop": lambda rng: {"stop": rng.sample(_LETTERS, 4)},
    "stop_token_ids": lambda rng: {"stop_token_ids": _ids(rng, 12)},
    "top_k": lambda rng: {"top_k": rng.randint(2, 30), "temperature": 1.3},
    "top_p": lambda rng: {"top_p": rng.uniform(0.3, 0.95), "temperature": 0.7},
}
SAMPLED = ("min_p", "n", "top_k", "top_p")


def random_request(rng, names):
    options = {"temperature": 0, "seed": rng.randrange(1 << 30)}
    for name in names:
        options |= OPTIONS[name](rng)
    if "logprob_token_ids" in options:
        options["logprobs"] = None
    prompt = rng.choice(_TEXTS)[: rng.randint(1, 100)]
    return prompt, SamplingParams(max_tokens=rng.randint(12, 40), **options)


def assert_same_output(ours, theirs, context):
    _assert_same_logprobs(ours.prompt_logprobs, theirs.prompt_logprobs, context)
    for a, b in zip(ours.outputs, theirs.outputs, strict=True):
        assert (Answer.of(a), a.text) == (Answer.of(b), b.text), context
        _assert_same_logprobs(a.logprobs, b.logprobs, context)


def _assert_same_logprobs(ours, theirs, context):
    assert (ours is None) == (theirs is None), context
    for a, b in zip(ours or (), theirs or (), strict=True):
        # A prompt's first token has none, and impossible tokens come in any order.
        a, b = (
            {t: v for t, v in (x or {}).items() if v.logprob > -np.inf} for x in (a, b)
        )
        assert {t: v.rank for t, v in a.items()} == {t: v.rank for t, v in b.items()}, (
            context
        )
        values = [[entry[token].logprob for token in a] for entry in (a, b)]
        np.testing.assert_allclose(*values, atol=1e-4, err_msg=str(context))
