"""A model is admitted by what its classes do in a step, not by their names."""

from unittest.mock import patch

import pytest
from vllm.platforms import current_platform

from tests.cuda.engines import UNCOMPILED, cuda_engine
from tests.engines import Engine, greedy
from tests.families.newest import NEWEST
from tests.families.shapes import FAMILIES
from vllm_plugin_zero.cli.verdict import judge

CUDA = current_platform.is_cuda()
pytestmark = [pytest.mark.gpu] * CUDA
NGRAM = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}


def outcome(model, **options):
    """The engine's reason for stock steps, or else the tokens from its bursts."""
    start, options = (cuda_engine, UNCOMPILED | options) if CUDA else (Engine, options)
    with start(model, bursts=False, **options) as engine:
        engine.generate([[5, 6]], greedy(6))
        assert (engine.stats["bursts"] == 0) == bool(engine.runner.blocker)
        return engine.runner.blocker or engine.stats["burst_tokens"]


def subclass(base, *methods):
    """It overrides the methods with ones that do the same."""

    def passing_on(name):
        return lambda *args, **kwargs: getattr(base, name)(*args, **kwargs)

    return type("Custom", (base,), {name: passing_on(name) for name in methods})


@pytest.mark.parametrize(
    ("methods", "expected"),
    [
        (["__init__", "initialize_kv_cache"], 5),
        (["prepare_inputs"], "model with its own step logic (Custom)"),
    ],
)
def test_a_model_state(llama, methods, expected):
    from vllm.v1.worker.gpu import model_states
    from vllm.v1.worker.gpu.model_states.default import DefaultModelState

    state = subclass(DefaultModelState, *methods)
    with patch.object(model_states, "resolve_model_state_cls", return_value=state):
        assert outcome(llama) == expected


@pytest.mark.parametrize(
    ("methods", "options", "bursts"),
    [
        (["build"], {}, False),
        (["build", "update_draft_decode_metadata"], {}, True),
        # vLLM's flag promises nothing for rows of several tokens.
        (["build", "update_draft_decode_metadata"], NGRAM, False),
    ],
)
def test_a_metadata_builder(llama, methods, options, bursts):
    if CUDA:
        from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend as kind

        options = options | {"attention_backend": "TRITON_ATTN"}
    else:
        from vllm_plugin_zero.cpu.attention import CpuAttentionBackend as kind

    builder = subclass(kind.get_builder_cls(), *methods)
    with patch.object(kind, "get_builder_cls", return_value=builder):
        found = outcome(llama, **options)
    assert found == (5 if bursts else f"attention backend {kind.get_name()}")


@pytest.mark.gpu
def test_the_log_and_the_doctor_name_a_flag_that_works(tmp_path, zero_log):
    """A subclass stands for a first choice that cannot burst. FlashAttention alone would
    be refused for Gemma 3's images."""
    from vllm.v1.attention.backends.flash_attn import FlashAttentionBackend as kind

    if not current_platform.is_device_capability_family(90):
        pytest.skip("vLLM pairs Triton with FlashAttention on Hopper")
    model, advice = FAMILIES["Gemma 3"](tmp_path), "With --attention-backend TRITON_ATTN "
    options, flags = {"max_num_batched_tokens": 256}, ["--dtype", "bfloat16"]
    builder = subclass(kind.get_builder_cls(), "build")
    with patch.object(kind, "get_builder_cls", return_value=builder):
        assert advice in judge([model, *flags]).reason
        assert outcome(model, **options).startswith("attention backend TRITON_FLASH")
        assert advice in zero_log.text
        assert outcome(model, attention_backend="TRITON_ATTN", **options) == 5


@pytest.mark.gpu
def test_a_fused_decode_takes_stock_steps(tmp_path):
    from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState

    from vllm_plugin_zero.engine.models import model_blocker

    found = judge([NEWEST["Kimi Linear"](tmp_path)])
    found.config.additional_config["decode_backend"] = "latency_specialized"
    state = subclass(MambaHybridModelState, "__init__")
    reason = model_blocker(found.config, found.skeleton.model, state, [])
    assert reason == "decode_backend latency_specialized"


@pytest.mark.gpu
def test_an_eager_hybrid_is_named_by_the_doctor_and_the_engine(tmp_path):
    model, reason = FAMILIES["LFM2"](tmp_path), "--enforce-eager with recurrent layers"
    assert judge([model, "--enforce-eager"]).reason == reason
    assert outcome(model, enforce_eager=True) == reason


@pytest.mark.cpu
def test_the_cpu_refuses_batch_invariance(llama, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    found = judge([llama])
    assert found.outcome == "refused" and "VLLM_BATCH_INVARIANT" in found.reason
