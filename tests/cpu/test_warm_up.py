"""Start-up reaches every version of a kernel that requests go on to need."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from vllm.sampling_params import StructuredOutputsParams

from tests import models
from tests.e2e.test_speculation import speculation
from tests.engines import Engine, greedy
from vllm_plugin_zero.cpu.kernels.launch import Kernel

pytestmark = pytest.mark.cpu
REQUESTS = [
    {},
    {"temperature": 1},
    {"temperature": 1, "top_k": 5},
    {"temperature": 1, "top_p": 0.5, "n": 6},
    {"temperature": 1, "min_p": 0.1, "logprobs": 2, "n": 3},
    {"repetition_penalty": 1.2, "prompt_logprobs": 0},
    {"logprobs": 0, "prompt_logprobs": 2},
    {"logit_bias": {7: 3.0}, "min_tokens": 2, "bad_words": ["ab"]},
    {"allowed_token_ids": [64, 65]},
    {"structured_outputs": StructuredOutputsParams(regex="[a-c]{20}")},
]


@contextmanager
def versions_launched():
    """Launches, not compiles: an earlier test may have compiled anything."""
    versions, launch = set(), Kernel._launch

    def spy(kernel, items, tasks, tapered, *arguments):
        kinds = (a.dtype if isinstance(a, torch.Tensor) else a is None for a in arguments)
        versions.add((kernel.function.__name__, *kinds))
        launch(kernel, items, tasks, tapered, *arguments)

    with patch.object(Kernel, "_launch", spy):
        yield versions


@pytest.mark.parametrize(
    ("name", "on", "dtype"),
    [
        ("llama", True, "bfloat16"),
        ("gpt2", False, "bfloat16"),
        ("ngram", True, "bfloat16"),
        ("near-copy", False, "float32"),
    ],
)
def test_no_request_needs_a_new_kernel(tmp_path, name, on, dtype):
    if name in ("llama", "gpt2"):
        model, config = models.save_model(tmp_path, name), None
    else:
        model, config = speculation(name, tmp_path)
        config["num_speculative_tokens"] = 3
    with versions_launched() as at_start_up:
        engine = Engine(model, on, dtype=dtype, speculative_config=config, max_num_seqs=8)
    params = [greedy(6, **options) for options in REQUESTS]
    with engine, versions_launched() as later:
        for i, alone in enumerate(params):
            engine.generate([[7] * (1, 3, 9)[i % 3]], alone)
        engine.generate(models.random_prompts([4] * len(params)), params)
    assert (engine.stats["bursts"] > 0) == on
    assert {"grammar", "next_prompt_tokens", "_panels"} <= {name for name, *_ in later}
    assert later - at_start_up == set()


def test_nor_does_an_embedding(llama):
    with versions_launched() as at_start_up:
        engine = Engine(llama, bursts=False, runner="pooling")
    with engine, versions_launched() as later:
        for prompt in ("a", "abc", "a longer text"):
            engine.llm.embed(prompt, use_tqdm=False)
    assert later
    assert later - at_start_up == set()
