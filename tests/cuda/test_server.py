"""`vllm serve` on a GPU: vLLM's own platform with the switch off, and ours with it on."""

import json
from contextlib import contextmanager

import openai
import pytest

from benchmarks.server import FRONTENDS, serve
from tests import models
from tests.cuda.engines import DEFAULTS, PROMPTS, UNCOMPILED, small_share
from tests.engines import MAX_MODEL_LEN

pytestmark = pytest.mark.gpu
LENGTH = 20


@contextmanager
def started(model, folder, frontend, switch):
    """In a new process, since the switch chooses the platform as vLLM is imported."""
    options = DEFAULTS | UNCOMPILED | {"max_model_len": MAX_MODEL_LEN}
    options["gpu_memory_utilization"] = small_share()
    flags = []
    for name, value in options.items():
        text = value if isinstance(value, str) else json.dumps(value)
        flags += "--" + name.replace("_", "-"), text
    env = FRONTENDS[frontend] | {"VLLM_ZERO_OVERHEAD": switch}
    with serve(model, folder, *flags, **env) as server:
        yield server
    assert "[mock GPU]" not in server.log.read_text()


def answers(server):
    """One at a time, so that both servers run kernels of the same shapes."""
    return [server.greedy([prompt], LENGTH)[0] for prompt in PROMPTS]


@pytest.fixture(scope="module")
def stock_server(llama, tmp_path_factory):
    """Behind the Rust frontend, so that only the engine can refuse a request."""
    with started(llama, tmp_path_factory.mktemp("stock"), "rust", "0") as server:
        yield server


def test_a_malformed_stop_sequence_does_not_end_a_stock_server(stock_server):
    def complete(sequences):
        return stock_server.client.completions.create(
            model=stock_server.model,
            prompt=PROMPTS[0],
            logit_bias={9: 100},
            extra_body={"vllm_xargs": {"stop_token_sequences": sequences}},
        )

    for value in "[[oops", "[[]]", 7:
        with pytest.raises(openai.BadRequestError, match="stop_token_sequences"):
            complete(value)
    reply = complete("[[9, 9, 9]]")
    assert reply.usage.completion_tokens == 3
    assert json.loads(reply.choices[0].stop_reason) == [9, 9, 9]
    with pytest.raises(OSError, match="500"):  # Only our workers have counters.
        stock_server.stats()


def test_vllm_serve_bursts_with_stocks_tokens(stock_server, llama, tmp_path):
    with started(llama, tmp_path, "python", "1") as server:
        alone, together = answers(server), server.greedy(PROMPTS, LENGTH)
        assert len(server.processes()) > 1
        assert server.metric("vllm:zero_bursts_total") > 0
        stats = server.stats()
    assert alone == answers(stock_server)
    assert stats["burst_tokens"] > len(PROMPTS) * (LENGTH - 1) + 40
    assert stats["fallbacks"] == {}
    for prompt, tokens in zip(PROMPTS, together, strict=True):
        assert max(models.transformers_gaps(llama, prompt, tokens)) < 0.3
