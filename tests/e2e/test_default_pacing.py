"""Random traffic through an engine process with a GPU's default pacing."""

import os
import random
from concurrent.futures import ProcessPoolExecutor
from copy import deepcopy
from functools import partial

import pytest
from PIL import Image
from vllm.distributed import destroy_model_parallel
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind

from benchmarks.soak.oracle import TARGETS, save_adapter
from tests import models
from tests.cuda.engines import UNCOMPILED, cuda_engine
from tests.e2e import gpu_pacing
from tests.e2e.options import OPTIONS, SAMPLED, assert_same_output, random_request
from tests.engines import Engine
from tests.families.shapes import IMAGES
from tests.families.test_families import PIXELS
from tests.forks import CONTEXT
from tests.heads import SET_UPS

CUDA = current_platform.is_cuda()
pytestmark = [pytest.mark.gpu] * CUDA
start = partial(cuda_engine, drafts=True, **UNCOMPILED) if CUDA else Engine
REQUESTS = 10 if CUDA else int(os.environ.get("DIFFERENTIAL_REQUESTS", 240)) // 4
# A seed's tokens depend on the drafts, and an adapted head refuses prompt logprobs.
NAMES = [name for name in OPTIONS if name not in (*SAMPLED, "prompt_logprobs")]
if CUDA:  # In 16 bits, an answer's logprobs must be able to show a near-tie.
    NAMES = ["structured_outputs"]
OWN_PROCESS = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "1",
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",
}


def with_adapters(folder, llama):
    save_adapter(folder, llama, seed=1)
    options = {
        "enable_lora": True,
        "lora_target_modules": [*TARGETS, "k_proj", "gate_proj"],
        "num_gpu_blocks_override": 16,
    }
    drafter = {"method": "eagle", "model": models.save_eagle(folder / "eagle", llama)}
    return llama, options, drafter, {"lora_request": LoRARequest("one", 1, str(folder))}


def with_own_drafts(folder, llama):
    model, options, _, special = with_adapters(folder, llama)
    return model, options, None, special


def hybrid_with_images(folder, llama):
    target, drafter = SET_UPS["Qwen3.5-VL+mtp"](folder)
    options = {"max_model_len": 512, "kv_cache_memory_bytes": 1 << 26}
    options |= {"max_num_batched_tokens": 512, "limit_mm_per_prompt": {"video": 0}}
    picture = {"image": Image.fromarray(PIXELS)}
    prompt = {"prompt": f"see {IMAGES['Qwen3.5-VL']} here", "multi_modal_data": picture}
    return target, options, drafter, {"prompt": prompt}


def draw(rng, special):
    """A third of the requests are `special`, and some need stock steps."""
    tokens, params = random_request(
        rng, rng.sample(NAMES, rng.randint(0, 1 + (not CUDA)))
    )
    params.output_kind = RequestOutputKind.CUMULATIVE
    if params.logprob_token_ids is None and (CUDA or rng.random() < 0.1):
        params.logprobs = 21 if rng.random() < (0.15 if CUDA else 1) else 5
    request = {"prompt": {"prompt_token_ids": tokens}, "params": params}
    return request | special if rng.random() < 0.33 else request


def play(model, options, requests):
    """The engine runs in a process of its own."""
    with start(
        model, env=gpu_pacing.ENV | OWN_PROCESS, bursts=False, **options
    ) as engine:
        rng, front, outputs = random.Random(0), engine.llm.llm_engine, {}
        engine.llm.collective_rpc("watch_lengths")
        waiting, steps = [*enumerate(requests)], 0
        while waiting or front.has_unfinished_requests():
            while waiting and (not front.has_unfinished_requests() or rng.random() < 0.5):
                index, request = waiting.pop()
                front.add_request(str(index), **request)
                if index % 7 == 1:
                    front.abort_request([str(index + 1)])
            if (steps := steps + 1) % 12 == 5:
                engine.llm.reset_prefix_cache(reset_running_requests=True)
            for output in front.step() if front.has_unfinished_requests() else ():
                outputs[int(output.request_id)] = deepcopy(output)
        engine.llm.collective_rpc("check_lengths")
        counters = {m.name: getattr(m, "value", 0) for m in engine.llm.get_metrics()}
        return outputs, counters, engine.llm.collective_rpc("zero_stats")[0]


def assert_same_up_to_a_near_tie(ours, theirs):
    [a], [b] = ours.outputs, theirs.outputs
    for token, expected, scores in zip(a.token_ids, b.token_ids, b.logprobs, strict=True):
        if token != expected:
            assert scores[expected].logprob - scores[token].logprob < 0.3
            return


@pytest.mark.parametrize(
    "set_up", [with_adapters, with_own_drafts] + [hybrid_with_images] * (not CUDA)
)
def test_answers_are_stock_vllms(llama, tmp_path, set_up):
    model, options, drafter, special = set_up(tmp_path, llama)
    rng = random.Random(set_up.__name__)
    requests = [draw(rng, special) for _ in range(REQUESTS)]
    ours = options | gpu_pacing.OPTIONS | {"disable_log_stats": False}
    ours["speculative_config"] = drafter and drafter | {"num_speculative_tokens": 2}
    ours["worker_extension_cls"] = "tests.lengths.WatchingWorker"
    destroy_model_parallel()
    if CUDA:  # vLLM spawns the engine's process, since CUDA does not survive a fork.
        outputs, counters, stats = play(model, ours, requests)
    else:
        with ProcessPoolExecutor(1, CONTEXT) as pool:
            outputs, counters, stats = pool.submit(play, model, ours, requests).result()
    with start(model, on=False, **options) as stock:
        expected = stock.llm.generate(
            [request["prompt"] for request in requests],
            [request["params"] for request in requests],
            lora_request=[request.get("lora_request") for request in requests],
            use_tqdm=False,
        )

    for index, theirs in enumerate(expected):
        if index % 7 == 2 and not (index in outputs and outputs[index].finished):
            continue  # Aborted.
        if CUDA:
            assert_same_up_to_a_near_tie(outputs[index], theirs)
        else:
            assert_same_output(outputs[index], theirs, requests[index])
    assert stats["rounds"] > stats["bursts"] > 0
    assert stats["burst_tokens"] > 3 * REQUESTS
    assert stats["accepted"] > 0
    assert counters["vllm:num_preemptions"] > 0
    assert counters["vllm:prefix_cache_hits"] > 0 or set_up is hybrid_with_images
