"""An image's placeholder may lie outside the text vocabulary, and must not be drafted."""

from unittest.mock import patch

import pytest
import transformers
from vllm.platforms import current_platform

from tests import models
from tests.cuda.engines import UNCOMPILED, cuda_engine
from tests.engines import Engine, greedy
from tests.heads import SET_UPS

CUDA = current_platform.is_cuda()
pytestmark = [pytest.mark.gpu] * CUDA
K, IMAGE = 3, models.VOCAB
[A] = models.byte_tokenizer().encode("a", add_special_tokens=False)
# The answer repeats the text that stood before the image.
PROMPT = models.image_prompt() | {"prompt": "x" + "a" * 12 + "<image>:"}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("llava"), models.byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    assert tokenizer.convert_tokens_to_ids("<image>") == IMAGE
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(
            **sizes, num_hidden_layers=2, image_size=16, patch_size=8
        ),
        text_config=transformers.LlamaConfig(**models.SHAPE | {"num_hidden_layers": 3}),
        image_token_index=IMAGE,
    )
    models.save_randomised(folder, transformers.LlavaForConditionalGeneration, config)
    transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16),
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
    ).save_pretrained(folder)
    models.with_published_names(folder)
    return str(folder)


@pytest.fixture(scope="module", params=["ngram", "suffix", "dflash"])
def engine(request, target, tmp_path_factory):
    config = {"method": request.param}
    if request.param == "ngram":
        config |= {"prompt_lookup_min": 1, "prompt_lookup_max": 12}
    elif request.param == "suffix":  # Earlier answers would match better than the prompt.
        config["suffix_decoding_max_cached_requests"] = 0
    else:  # A model that never embeds the prompt.
        config = SET_UPS["dflash"](tmp_path_factory.mktemp("dflash"))[1]
    start, options = (cuda_engine, UNCOMPILED) if CUDA else (Engine, {})
    config["num_speculative_tokens"] = K
    with start(target, speculative_config=config, max_num_seqs=1, **options) as engine:
        yield engine


def drafts_of_an_answer(engine, count):
    """After each step. On the CPU, embedding a placeholder would raise no error."""
    front, drafts, outputs = engine.llm.llm_engine, set(), []
    with engine.counting():
        front.add_request("image", PROMPT, greedy(count, logit_bias={A: 100}))
        while front.has_unfinished_requests():
            outputs += front.step()
            engine.runner.finish_bursts()
            drafts.update(engine.runner.req_states.draft_tokens.flatten().tolist())
    assert outputs[-1].outputs[0].token_ids == [A] * count
    return drafts


def test_rounds_draft_no_placeholder(engine):
    with engine.bursts_of(1, K):
        assert IMAGE not in drafts_of_an_answer(engine, 16)
    assert engine.stats["burst_tokens"] == 15 and engine.stats["proposed"] > 0


def test_stock_steps_draft_no_placeholder(engine):
    with engine.stock_steps():
        assert IMAGE not in drafts_of_an_answer(engine, 4)


@pytest.mark.parametrize("engine", ["ngram", "suffix"], indirect=True)
def test_vllm_still_drafts_a_placeholder(engine):
    """An answer of one token leaves its drafts unverified."""
    kind = type(engine.runner.speculator)
    with patch.object(kind, "propose", kind.propose.__wrapped__):
        assert IMAGE in drafts_of_an_answer(engine, 1)
