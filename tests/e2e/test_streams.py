"""Streams and clients of a server whose characters often span several tokens."""

import asyncio
import os
import re
import signal
import time

import psutil
import pytest
from vllm import AsyncEngineArgs
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError

from benchmarks.server import FRONTENDS, run_vllm
from tests.engines import greedy
from tests.forks import serve
from tests.models import random_prompts, save_model

LONG = 8000


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    return save_model(folder, "llama", max_position_embeddings=2 * LONG)


@pytest.fixture(scope="module", params=FRONTENDS)
def server(request, model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("serve")
    with serve(
        model, folder, "--dtype", "float32", **FRONTENDS[request.param]
    ) as running:
        yield running


def complete(server, **options):
    return server.client.completions.create(
        **{"model": server.model, "prompt": [5, 6, 7], "temperature": 0} | options
    )


def endless_stream(server):
    stream = complete(
        server, max_tokens=LONG, stream=True, extra_body={"ignore_eos": True}
    )
    for _ in range(4):
        next(stream)
    return stream


def test_start_up_warns_of_nothing_that_was_not_set(server):
    # These are about the tests' mode, the machine and the model, and stock has them too.
    others = "Development endpoints|ulimit|chat template"
    warnings = re.findall(r"^.*WARNING.*$", server.log.read_text(), re.MULTILINE)
    assert [w for w in warnings if not re.search(others, w)] == []


@pytest.mark.parametrize("stop", [None, list("aeio"), list("0123")])
def test_joined_chunks_equal_the_whole_answer(server, stop):
    texts = ""
    for seed, prompt in enumerate(random_prompts([3, 8, 20, 40])):
        options = {"prompt": prompt, "max_tokens": 150, "stop": stop, "logprobs": 2}
        options |= {"temperature": 1, "seed": seed}
        whole = complete(server, **options)
        *chunks, last = complete(
            server, stream=True, stream_options={"include_usage": True}, **options
        )
        [answer], parts = whole.choices, [chunk.choices[0] for chunk in chunks]
        assert "".join(part.text for part in parts) == answer.text
        assert [p.finish_reason for p in parts if p.finish_reason] == [
            answer.finish_reason
        ]
        assert last.usage.completion_tokens == whole.usage.completion_tokens
        # The Rust frontend's last chunk has no token.
        scored = [part.logprobs for part in parts if part.logprobs]
        values = [value for logprobs in scored for value in logprobs.token_logprobs]
        assert values == pytest.approx(answer.logprobs.token_logprobs, abs=1e-4)
        assert len(values) == whole.usage.completion_tokens
        assert not set(stop or ()) & set(answer.text)
        texts += answer.text
    if stop is None:
        assert any(ord(c) > 127 and c != "\ufffd" for c in texts)


def test_a_client_that_disconnects_frees_its_blocks(server):
    before = server.metric("vllm:generation_tokens_total")
    endless_stream(server).close()
    deadline = time.monotonic() + 30
    while server.metric("vllm:kv_cache_usage_perc"):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    assert server.metric("vllm:num_requests_running") == 0
    assert server.metric("vllm:generation_tokens_total") - before < LONG


def test_shutdown_ends_open_streams(model, monkeypatch):
    async def stream_through_a_shutdown():
        arguments = AsyncEngineArgs(model, max_num_seqs=1, disable_log_stats=True)
        engine = AsyncLLM.from_engine_args(arguments)
        stream = engine.generate({"prompt_token_ids": [5, 6, 7]}, greedy(LONG), "open")
        await anext(stream)
        # On the loop's own thread, this always beats the engine's aborts to the stream.
        engine.shutdown(timeout=0)
        async with asyncio.timeout(10):
            async for _ in stream:
                pass

    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    with pytest.raises(EngineDeadError):
        asyncio.run(stream_through_a_shutdown())


def assert_nothing_survives(server, send):
    family = server.processes()
    with endless_stream(server):
        send(server.pid)
        _, alive = psutil.wait_procs(family, timeout=60)
    assert [p for p in alive if p.status() != psutil.STATUS_ZOMBIE] == []


@pytest.mark.slow
def test_ctrl_c_leaves_no_process(model, tmp_path):
    with serve(model, tmp_path, launch=run_vllm) as server:
        assert_nothing_survives(server, lambda pid: os.killpg(pid, signal.SIGINT))


# Last, since it ends the shared server.
def test_sigterm_leaves_no_process(server):
    assert_nothing_survives(server, lambda pid: os.kill(pid, signal.SIGTERM))
