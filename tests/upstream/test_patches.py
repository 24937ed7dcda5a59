"""Faults of vLLM that we mend. A test named `still_...` expires its patch."""

import inspect
import json
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
import transformers
from vllm import SamplingParams
from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.rotary_embedding import get_rope
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins
from vllm.v1.engine.core_client import InprocClient
from vllm.v1.worker.worker_base import WorkerWrapperBase

from tests.cuda.engines import UNCOMPILED, cuda_engine
from tests.engines import Engine, greedy
from tests.models import EOS, random_prompts, save_model, transformers_greedy
from vllm_plugin_zero.upstream.patches import positions

CUDA = current_platform.is_cuda()
pytestmark = [pytest.mark.gpu] * CUDA
start = partial(cuda_engine, dtype="float32", **UNCOMPILED) if CUDA else Engine
[PROMPT] = random_prompts([12])
# As published, but for the lengths.
MINISTRAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}
NTK_ROPE = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}


@pytest.fixture(scope="module", autouse=True)
def patches_applied():
    """Otherwise only the first engine would apply them."""
    load_general_plugins()


@contextmanager
def unpatched(target, name):
    with patch.object(target, name, inspect.unwrap(getattr(target, name))):
        yield


def assert_logprobs_like_transformers(engine, model, prompt, count):
    [output] = engine.outputs([prompt], greedy(100, logprobs=0))
    [answer] = output.outputs
    tokens = list(answer.token_ids)
    assert len(tokens) == count and engine.stats["burst_tokens"] == count - 1
    reference = transformers.AutoModelForCausalLM.from_pretrained(model)
    with torch.no_grad():
        logits = reference(torch.tensor([prompt + tokens[:-1]])).logits[0, -count:]
    assert tokens == logits.argmax(-1).tolist()
    ours = [row[t].logprob for row, t in zip(answer.logprobs, tokens, strict=True)]
    # On CUDA, Triton's attention multiplies float32 values in fewer bits.
    rounding = 0.02 if CUDA else 1e-3
    np.testing.assert_allclose(ours, logits.log_softmax(-1).amax(-1), atol=rounding)


@pytest.fixture(scope="module")
def ministral(tmp_path_factory):
    """The last of its three end-of-sequence ids ends its answer to `PROMPT`."""
    folder = tmp_path_factory.mktemp("ministral")
    model = save_model(folder, "ministral3", rope_parameters=dict(MINISTRAL_ROPE))
    ids = [71, EOS, transformers_greedy(model, PROMPT, 6)[-1]]
    Path(model, "generation_config.json").write_text(json.dumps({"eos_token_id": ids}))
    return model


@pytest.fixture(scope="module")
def engine(ministral):
    with start(ministral, max_model_len=52) as engine:
        yield engine


def until_eos(**options):
    return SamplingParams(temperature=0, max_tokens=20, **options)


def test_every_eos_id_ends_an_answer(engine, ministral):
    reference = transformers.AutoModelForCausalLM.from_pretrained(ministral)
    whole = reference.generate(torch.tensor([PROMPT]), max_new_tokens=20)
    expected = whole[0, len(PROMPT) :].tolist()
    with engine.stock_steps():
        [stock] = engine.generate([PROMPT], until_eos())
    [answer] = engine.generate([PROMPT], until_eos())
    assert answer == stock == (expected, "stop", expected[-1])
    assert engine.stats["burst_tokens"] == len(expected) - 1 > 0


def test_stop_ids_set_after_construction_count_too(engine):
    [whole] = engine.generate([PROMPT], params := greedy(20))
    params.stop_token_ids = [whole.tokens[2]]
    assert engine.generate([PROMPT], params)[0].tokens == whole.tokens[:3]
    params.min_tokens = 5
    assert whole.tokens[2] not in engine.generate([PROMPT], params)[0].tokens[:5]


def test_still_needs_the_stop_ids(engine):
    [stopped] = engine.generate([PROMPT], until_eos())
    with unpatched(InprocClient, "add_request"):
        [answer] = engine.generate([PROMPT], until_eos())
    assert len(answer.tokens) > len(stopped.tokens)


def test_ministral_scales_its_late_queries(engine, ministral):
    assert_logprobs_like_transformers(engine, ministral, PROMPT, 40)


def test_so_does_the_text_model_of_a_vision_checkpoint(ministral, tmp_path):
    text = transformers.AutoConfig.from_pretrained(ministral)
    names = ["Mistral3ForConditionalGeneration"]
    transformers.Mistral3Config(text_config=text, architectures=names).save_pretrained(
        tmp_path
    )
    config = ModelConfig(str(tmp_path), skip_tokenizer_init=True).hf_config.text_config
    assert config.llama_4_scaling == {"beta": 0.1, "original_max_position_embeddings": 16}


def test_still_needs_the_query_scaling(ministral):
    from vllm.model_executor.models import mistral

    with unpatched(ModelConfig, positions.HOOK):
        assert not hasattr(ModelConfig(ministral).hf_text_config, "llama_4_scaling")
    assert 'llama_4_scaling_beta"' not in inspect.getsource(mistral)


@pytest.fixture(scope="module")
def ntk(tmp_path_factory):
    shape = {"max_position_embeddings": 64, "rope_parameters": dict(NTK_ROPE)}
    return save_model(tmp_path_factory.mktemp("ntk"), "llama", **shape)


@pytest.mark.cpu
def test_dynamic_ntk_ends_at_its_last_position(ntk):
    with start(ntk, max_model_len=None) as engine:
        assert_logprobs_like_transformers(engine, ntk, random_prompts([60])[0], 4)


def test_dynamic_ntk_refuses_more_positions(ntk, zero_log):
    assert ModelConfig(ntk, max_model_len=-1).max_model_len == 64
    assert "max_model_len is 64 instead of 256" in zero_log.text
    assert ModelConfig(ntk, max_model_len=64).max_model_len == 64
    with pytest.raises(ValueError, match=r"NTK.* --max-model-len 64 or less, not 65"):
        ModelConfig(ntk, max_model_len=65)


def test_still_needs_the_ntk_length(ntk):
    with unpatched(ModelConfig, "get_and_verify_max_len"):
        admitted = ModelConfig(ntk).max_model_len
    with set_current_vllm_config(VllmConfig()):
        built = len(get_rope(16, 64, rope_parameters=NTK_ROPE).cos_sin_cache)
    assert built < admitted


SHORT_YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 32}


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("model_type", "shape", "table"),
    [
        ("llama", {"rope_parameters": SHORT_YARN}, "rotary_emb"),
        ("gpt2", {"n_positions": 64}, "wpe"),
    ],
)
def test_a_length_beyond_a_table_is_refused(tmp_path, model_type, shape, table):
    model = save_model(tmp_path, model_type, **shape)
    with pytest.raises(ValueError, match=rf"64 positions in \S*{table}\. .* not 128"):
        start(model, env={"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"})


@pytest.mark.cpu
def test_still_needs_the_table_check(tmp_path):
    model = save_model(tmp_path, "llama", rope_parameters=dict(SHORT_YARN))
    with (
        unpatched(WorkerWrapperBase, "initialize_from_config"),
        start(model, on=False) as engine,
    ):
        layer = engine.runner.model.model.layers[0].self_attn
        assert len(layer.rotary_emb.cos_sin_cache) < engine.runner.max_model_len
