"""The tables in docs/features.md say what really happens."""

import random
import re
from functools import partial
from pathlib import Path

import pytest
import torch
from vllm import EngineArgs
from vllm.distributed.kv_transfer import ensure_kv_transfer_shutdown
from vllm.platforms import current_platform
from vllm.ray.ray_env import get_env_vars_to_copy

from tests import mock_gpu, models
from tests.cuda.engines import UNCOMPILED, cuda_engine
from tests.e2e.options import OPTIONS, assert_same_output, random_request
from tests.engines import Engine, greedy, slow
from tests.families.shapes import FAMILIES
from tests.forks import serve
from tests.structures import REGEX, structured
from vllm_plugin_zero.config import SWITCH_VARIABLES

PAGE = Path(__file__).parents[2] / "docs" / "features.md"
OUTCOME = "(burst|stock step|refused)"
CUDA = current_platform.is_cuda()
ROWS = re.findall(
    rf"^\| (.+) \| {OUTCOME} \((GPU|mock|expected)\) \| {OUTCOME} \|$",
    PAGE.read_text(),
    re.M,
)
CLAIMS = {feature: cuda if CUDA else cpu for feature, cuda, _, cpu in ROWS}
ONLY_EXPECTED = {feature for feature, _, evidence, _ in ROWS if evidence == "expected"}
pytestmark = [pytest.mark.gpu] * CUDA
start = partial(cuda_engine, **UNCOMPILED) if CUDA else Engine
PROMPTS = models.random_prompts([4, 9])
# No telemetry, which is also what probes for a cloud, and no address but 127.0.0.1.
RAY_ON_LOOPBACK = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
REQUESTS = {
    "`logprobs` above 20": {"logprobs": 21},
}


def outcome(stats):
    return "burst" if stats["burst_tokens"] else "stock step"


@pytest.fixture(scope="module")
def pair(llama):
    options = {"max_logprobs": 21, "dtype": "float32"}  # In 16 bits, logprobs often tie.
    with start(llama, **options) as zero, start(llama, on=False, **options) as stock:
        yield zero, stock


def request_outcome(feature, pair):
    if feature in REQUESTS:
        prompt, params = PROMPTS[0], greedy(12, **REQUESTS[feature])
    else:
        # Every drawn request has a seed, and top-k comes with a temperature.
        names = set(re.findall(r"`(\w+)`", feature)) - {"temperature", "seed"}
        prompt, params = random_request(random.Random(3), sorted(names))
    assert_same_output(*(e.outputs([prompt], params)[0] for e in pair), feature)
    stats = pair[0].stats
    assert bool(stats["fallbacks"]) != bool(stats["burst_tokens"])
    return outcome(stats)


def decode(engine):
    return engine.generate(PROMPTS, greedy(20))


def off_and_on(model, run=decode, **options):
    answers = []
    for on in (False, True):
        with start(model, on=on, bursts=False, **options) as engine, engine.counting():
            answers.append(run(engine))
    assert answers[0] == answers[1]
    return outcome(engine.stats)


def served(*arguments, **env):
    """Several workers need processes of their own, so they get a server."""

    def probe(llama, folder):
        if CUDA and torch.cuda.device_count() < 2:
            pytest.skip("needs two GPUs")
        with Engine(llama, on=False) as engine:
            expected = [answer.tokens for answer in decode(engine)]
            [guided] = engine.generate(PROMPTS[:1], greedy(40, **structured("regex")))
        common = "--dtype", "float32", "--gpu-memory-utilization", "0.2"
        with serve(llama, folder, *common, *arguments, **env) as s:
            assert s.greedy(PROMPTS, 20) == expected
            bursts = s.metric("vllm:zero_bursts_total")
            reply = s.client.completions.create(
                model=llama,
                prompt=PROMPTS[0],
                temperature=0,
                max_tokens=40,
                extra_body={
                    "structured_outputs": {"regex": REGEX},
                    "return_token_ids": True,
                },
            )
            assert reply.choices[0].token_ids == guided.tokens
            assert not (bursts and s.metric("vllm:zero_fallbacks_total"))
        return "burst" if bursts else "stock step"

    return probe


def ray(llama, folder):
    if CUDA:
        return served("--distributed-executor-backend", "ray", **RAY_ON_LOOPBACK)(
            llama, folder
        )
    return off_and_on(llama, distributed_executor_backend="ray")


def sleep(llama, folder):
    def run(engine):
        before = decode(engine)
        engine.llm.sleep()
        engine.llm.wake_up()
        assert decode(engine) == before
        return before

    return off_and_on(llama, run, enable_sleep_mode=True)


def pooling(llama, folder):
    return off_and_on(
        llama, lambda e: e.llm.embed("hello")[0].outputs.embedding, runner="pooling"
    )


def kv_connector(llama, folder):
    config = {
        "kv_connector": "ExampleConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"shared_storage_path": str(folder)},
    }
    # On a GPU, this connector rules out full graphs.
    return off_and_on(llama, kv_transfer_config=config, enforce_eager=CUDA)


def kv_offloading(llama, folder):
    ensure_kv_transfer_shutdown()  # vLLM keeps one connector for the whole process.
    with start(llama, kv_offloading_size=2**-8) as engine:
        with engine.stock_steps():
            expected = decode(engine)
        assert decode(engine) == expected
        assert type(engine.scheduler.connector).__name__ == "OffloadingConnector"
    return outcome(engine.stats)


def quantisation(llama, folder):
    scheme = "fp8_per_tensor" if CUDA else "zero_int8"
    return off_and_on(llama, quantization=scheme, dtype="bfloat16")


data_parallel = served("--data-parallel-size", "2", "--api-server-count", "1")


def data_parallel_experts(llama, folder):
    model = FAMILIES["Qwen3-MoE"](folder / "experts")
    EngineArgs(model, data_parallel_size=2).create_engine_config()  # Raises a refusal.
    return data_parallel(model, folder)


ENGINES = {
    "Tensor parallelism": served("--tensor-parallel-size", "2"),
    "Data parallelism, dense models": data_parallel,
    "Data parallelism, experts": data_parallel_experts,
    "Pipeline parallelism": served("--pipeline-parallel-size", "2"),
    "Ray executor": ray,
    "Sleep mode": sleep,
    "Quantisation, on the CPU in [its formats](cpu.md#quantisation)": quantisation,
    "Pooling": pooling,
    "[KV connectors](#kv-connectors) that hand over a prefill": kv_connector,
    "`--kv-offloading-size` with vLLM's default backend": kv_offloading,
}


def test_ray_copies_the_switches_to_its_workers(pair):
    assert get_env_vars_to_copy() >= SWITCH_VARIABLES.keys()


def test_the_tables_are_complete():
    assert len(ROWS) == len(re.findall(rf"^\|.* {OUTCOME} \|$", PAGE.read_text(), re.M))
    assert CLAIMS.keys() >= ENGINES.keys() | REQUESTS.keys()
    assert all(f"`{name}`" in "".join(CLAIMS) for name in OPTIONS)


@pytest.mark.parametrize(
    "feature", [slow(name) if "parallelism" in name else name for name in CLAIMS]
)
def test_the_claim(feature, pair, llama, tmp_path):
    if mock_gpu.is_active() and feature in ONLY_EXPECTED:
        pytest.skip("the table says that this has not run")
    if feature not in ENGINES:
        assert request_outcome(feature, pair) == CLAIMS[feature]
    elif CLAIMS[feature] == "refused":
        with pytest.raises(ValueError, match=r"cannot run on .* CPU"):
            ENGINES[feature](llama, tmp_path)
    else:
        assert ENGINES[feature](llama, tmp_path) == CLAIMS[feature]
