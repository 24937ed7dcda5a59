"""A reasoning section ends at its budget, in bursts as in stock steps."""

import pytest
from vllm.platforms import current_platform

from benchmarks.common import byte_tokenizer
from tests.cuda.engines import UNCOMPILED, cuda_engine
from tests.engines import Engine, greedy

CUDA = current_platform.is_cuda()
pytestmark = [pytest.mark.gpu] * CUDA
MARKERS = {"reasoning_start_str": "<(", "reasoning_end_str": ")>."}
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
encode = byte_tokenizer().encode


@pytest.mark.parametrize("speculation", [None, NGRAM], ids=["plain", "ngram"])
def test_the_end_marker_is_forced_at_the_budget(llama, speculation):
    options = {"reasoning_config": dict(MARKERS), "max_num_seqs": 4}
    if speculation:
        options["speculative_config"] = speculation | {"prompt_lookup_max": 2}
    start = (lambda *a, **k: cuda_engine(*a, **UNCOMPILED, **k)) if CUDA else Engine
    prompts = [encode(text) for text in ("a)>. b<(", "b<(cd", "a<(b)>.", "a<(")]
    params = [greedy(20, thinking_token_budget=n) for n in (3, 9, 2, None)]
    with start(llama, **options) as engine:
        with engine.stock_steps():
            expected = engine.generate(prompts, params)
        with engine.bursts_of(4, 3 if speculation else None):
            assert engine.generate(prompts, params) == expected
    assert engine.stats["fallbacks"] == {}
    assert engine.stats["burst_tokens"] > 60
    end = encode(MARKERS["reasoning_end_str"])
    assert expected[0].tokens[3:6] == expected[1].tokens[7:10] == end
    assert end[1] not in expected[2].tokens[:5] + expected[3].tokens[:5]
