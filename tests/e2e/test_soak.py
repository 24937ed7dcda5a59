"""A short spell of benchmarks/soak, with the default pacing of each device."""

import asyncio

import pytest

from benchmarks.soak.oracle import Question, is_right
from benchmarks.soak.traffic import NGRAM, Soak
from tests.e2e import gpu_pacing
from tests.engines import slow
from tests.forks import serve
from tests.models import transformers_greedy

pytestmark = pytest.mark.cpu


@pytest.mark.parametrize(
    ("flags", "env"),
    [
        ((*NGRAM, "--scheduler-cls", gpu_pacing.SCHEDULER), gpu_pacing.ENV),
        slow((), {}),
    ],
    ids=["ngram with a GPU's pacing", "default drafts with the CPU's"],
)
def test_no_answer_is_wrong(tmp_path, flags, env):
    soak = Soak(tmp_path)
    with soak.serving(serve, *flags, **env) as server:
        for clients in (2, 100):
            asyncio.run(soak.spell(server, clients, seconds=3))
        asyncio.run(soak.crowd(server))
        stats = server.stats()
        assert server.metric("vllm:num_preemptions_total") > 0
    assert soak.outcomes["wrong"] == 0
    assert soak.outcomes["right"] > 280
    assert soak.outcomes["no adapter"] > 0
    assert stats["rounds"] > stats["bursts"] > 0
    assert stats["proposed"] > stats["accepted"] > 0


def test_the_oracle_notices_one_wrong_token(tmp_path):
    soak = Soak(tmp_path)
    model, question = soak._models[soak.base], Question({"prompt": [5], "max_tokens": 6})
    tokens = transformers_greedy(soak.base, [5], 6)
    assert is_right(model, question, {"token_ids": tokens})
    assert not is_right(model, question, {"token_ids": [*tokens[:5], tokens[5] ^ 1]})
    assert not is_right(model, question, {"token_ids": tokens[:5]})
