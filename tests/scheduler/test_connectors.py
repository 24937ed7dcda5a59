"""Bursts beside vLLM's KV connectors."""

import os
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import pytest
from vllm import envs
from vllm.distributed.kv_transfer import ensure_kv_transfer_shutdown, kv_transfer_state
from vllm.platforms import current_platform
from vllm.utils.network_utils import get_open_port

from tests.cuda.engines import UNCOMPILED, cuda_engine
from tests.engines import BLOCK_SIZE, Engine, greedy, slow
from tests.models import random_prompts
from tests.structures import structured
from vllm_plugin_zero.cli.verdict import judge

CUDA = current_platform.is_cuda()
pytestmark = [pytest.mark.gpu] * CUDA
start = partial(cuda_engine, **UNCOMPILED) if CUDA else Engine
PROMPTS = random_prompts([40, 21])
NGRAM = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1}


@pytest.fixture(autouse=True)
def no_connector_left():
    """vLLM keeps one for the whole process."""
    yield
    ensure_kv_transfer_shutdown()


def connector(name, **extra):
    config = {"kv_connector": name, "kv_role": "kv_both"}
    return {"kv_transfer_config": config | {"kv_connector_extra_config": extra}}


def external_hits(engine):
    found = engine.scheduler.connector.update_state_after_alloc
    return patch.object(
        engine.scheduler.connector, "update_state_after_alloc", wraps=found
    )


@pytest.mark.parametrize("drafts", [None, slow(NGRAM)], ids=["plain", "ngram"])
def test_one_engine_decodes_what_another_has_prefilled(llama, tmp_path, drafts):
    options = connector("ExampleConnector", shared_storage_path=str(tmp_path))
    options |= {"enforce_eager": True} if CUDA else {}  # It rules out full graphs.
    params = [greedy(24), greedy(30, **structured("regex"))]
    with start(llama, **options) as producer, producer.stock_steps():
        expected = producer.generate(PROMPTS, params)
    ensure_kv_transfer_shutdown()
    with start(llama, speculative_config=drafts, **options) as consumer:
        with consumer.bursts_of(4), external_hits(consumer) as hits:
            assert consumer.generate(PROMPTS, params) == expected
        assert [call.args[2] for call in hits.call_args_list] == [32, 16]
        assert consumer.stats["burst_tokens"] > 30 and not consumer.stats["fallbacks"]
        consumer.assert_idle()


@contextmanager
def nixl_engine(model, extra=(), **options):
    """Each has a connector of its own, though vLLM keeps only one for the process."""
    config = connector("NixlConnector", **dict(extra))
    config["kv_transfer_config"]["kv_buffer_device"] = "cpu"
    env = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
    with (
        patch.object(envs, "VLLM_NIXL_SIDE_CHANNEL_HOST", "127.0.0.1"),
        patch.object(envs, "VLLM_NIXL_SIDE_CHANNEL_PORT", get_open_port()),
        patch.object(kv_transfer_state, "_KV_CONNECTOR_AGENT", None),
        start(model, env=env, **config | options) as engine,
    ):
        yield engine


@pytest.mark.parametrize("drafts", [None, slow(NGRAM)], ids=["plain", "ngram"])
def test_nixls_decode_side_pulls_a_prefill_while_it_bursts(llama, drafts):
    cores = os.sched_getaffinity(0)
    with (
        nixl_engine(llama, speculative_config=drafts) as producer,
        nixl_engine(llama, speculative_config=drafts) as consumer,
    ):
        assert os.sched_getaffinity(0) == cores
        params = [greedy(60), greedy(30, **structured("regex"))]
        handover = {"kv_transfer_params": {"do_remote_decode": True}}
        prefills = producer.outputs(PROMPTS, greedy(1, extra_args=handover))
        # `stock_steps` would wait for the blocks that the consumer has yet to pull.
        with patch.object(producer.scheduler.planner, "blocker", "oracle"):
            expected = producer.generate(PROMPTS, params)
        assert producer.stats["bursts"] == 0
        for own, prefill in zip(params, prefills, strict=True):
            own.extra_args = {"kv_transfer_params": prefill.kv_transfer_params}
        with consumer.bursts_of(4), external_hits(consumer) as hits:
            neighbour = random_prompts([9], seed=1)
            answers = consumer.generate(neighbour + PROMPTS, [greedy(100), *params])
        assert answers[1:] == expected
        pulled = [call.args[2] for call in hits.call_args_list if call.args[2]]
        assert pulled == [len(prompt) for prompt in PROMPTS]
        assert consumer.stats["burst_tokens"] > 140 and not consumer.stats["fallbacks"]
        consumer.assert_idle()


def test_nixl_offers_only_the_kv_that_was_written(llama):
    both_ways = {"bidirectional_kv_xfer": True, "kv_recompute_threshold": 0}
    with nixl_engine(llama, both_ways) as engine, engine.bursts_of(8):
        [whole] = engine.generate(PROMPTS[1:], greedy(12))
        assert whole.tokens[-1] not in whole.tokens[:-1]
        handover = {"kv_transfer_params": {"do_remote_decode": False}}
        params = greedy(60, stop_token_ids=whole.tokens[-1:], extra_args=handover)
        [output] = engine.outputs(PROMPTS[1:], params)
        assert engine.stats["burst_tokens"] == 11
    # No round runs on the last token.
    assert output.kv_transfer_params["remote_num_tokens"] == 21 + 12 - 1
    assert len(output.kv_transfer_params["remote_block_ids"][0]) == 32 // BLOCK_SIZE


def test_the_connector_is_told_of_the_blocks_that_a_burst_adds(llama):
    with start(llama, **connector("DecodeBenchConnector")) as engine:
        scheduler, told = engine.scheduler, []
        build = scheduler.connector.build_connector_meta

        def noting(step):
            told.extend(
                block for new in step.scheduled_new_reqs for block in new.block_ids[0]
            )
            for added in filter(None, step.scheduled_cached_reqs.new_block_ids):
                told.extend(added[0])
            return build(step)

        with (
            engine.bursts_of(16),
            patch.object(scheduler.connector, "build_connector_meta", noting),
        ):
            engine.generate(PROMPTS[:1], greedy(65))
        assert engine.stats["burst_tokens"] == 64
        assert len(set(told)) == -(-(40 + 65) // BLOCK_SIZE)


@pytest.mark.gpu
def test_offloaded_blocks_hold_what_bursts_wrote(llama):
    extra = {"cpu_bytes_to_use": 1 << 22, "offload_prompt_only": False}
    options = connector("OffloadingConnector", **extra)
    with start(llama, **options) as engine, engine.bursts_of(16):
        [first] = engine.generate(PROMPTS[1:], greedy(90))
        assert engine.stats["burst_tokens"] == 89
        engine.drain()
        assert engine.llm.reset_prefix_cache()
        with external_hits(engine) as hits:
            [again] = engine.generate([PROMPTS[1] + first.tokens[:76]], greedy(14))
        assert hits.call_args_list[0].args[2] == 96
        assert again.tokens == first.tokens[76:]


def test_any_other_connector_keeps_stock_steps(llama):
    flags = (
        "--kv-transfer-config",
        '{"kv_connector": "NixlPushConnector", "kv_role": "kv_both"}',
    )
    reason = "--kv-transfer-config.kv_connector NixlPushConnector"
    assert judge([llama, *flags])[:2] == ("stock step", reason)
