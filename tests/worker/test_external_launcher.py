"""Under `external_launcher`, each rank has its own scheduler and its own request ids."""

import os
import re

import pytest
from vllm.utils.network_utils import get_open_port

from tests.engines import Engine, greedy
from tests.forks import CONTEXT
from tests.models import random_prompts

pytestmark = pytest.mark.cpu
REGEX = "[a-m]{40}"


def run_rank(model, rank, port, results):
    from vllm.sampling_params import StructuredOutputsParams

    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE="2")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    engine = Engine(
        model, tensor_parallel_size=2, distributed_executor_backend="external_launcher"
    )
    structure = StructuredOutputsParams(regex=REGEX)
    params = [greedy(60, structured_outputs=structure, ignore_eos=False), greedy(30)]
    answers = engine.generate(random_prompts([4, 9]), params)
    decode = engine.llm.get_tokenizer().decode
    results.put(([decode(answer.tokens[:-1]) for answer in answers], engine.stats))


def test_a_request_with_a_grammar_ends(llama):
    results, port = CONTEXT.Queue(), get_open_port()
    ranks = [
        CONTEXT.Process(target=run_rank, args=(llama, rank, port, results))
        for rank in range(2)
    ]
    try:
        for rank in ranks:
            rank.start()
        (texts, stats), (others, _) = (results.get(timeout=240) for _ in ranks)
    finally:
        for rank in ranks:
            rank.kill()
    assert texts == others
    assert re.fullmatch(REGEX, texts[0])
    assert stats["burst_tokens"] > 60
