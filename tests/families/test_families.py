"""The table in docs/models.md says what really happens."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from vllm.distributed import destroy_model_parallel
from vllm.platforms import current_platform

from tests import mock_gpu
from tests.cuda.engines import UNCOMPILED, assert_bursts_equal_stock_steps, cuda_engine
from tests.e2e.options import assert_same_output
from tests.engines import Engine, greedy, slow
from tests.families.newest import NEWEST
from tests.families.scenes import check_blocks_neighbours_and_prefixes, check_preemption
from tests.families.shapes import FAMILIES, HYBRIDS, IMAGES
from tests.models import random_prompts, transformers_greedy
from vllm_plugin_zero.cli.verdict import judge

CUDA = current_platform.is_cuda()
pytestmark = [pytest.mark.gpu] * CUDA
OUTCOME = "(burst|stock step|refused)"
ROWS = re.findall(
    rf"^\| ([^|]+) \|[^|]+\| {OUTCOME} \((GPU|mock|expected)\) \| {OUTCOME} \|$",
    (Path(__file__).parents[2] / "docs" / "models.md").read_text(),
    re.M,
)
VIDEOS = "Qwen3-VL", "Qwen3.5-VL", "Gemma 4"
PROMPTS = random_prompts([3, 21])
PIXELS = np.random.default_rng(0).integers(0, 256, (64, 96, 3), dtype=np.uint8)


def test_the_table_is_complete():
    assert [row[0] for row in ROWS] == [*FAMILIES, *NEWEST]


@pytest.mark.parametrize(
    ("family", "cuda", "evidence", "cpu"), ROWS, ids=[r[0] for r in ROWS]
)
def test_the_claim(tmp_path, family, cuda, evidence, cpu):
    model, claim = (FAMILIES | NEWEST)[family](tmp_path), cuda if CUDA else cpu
    found = judge([model, "--max-model-len", "128", "--dtype", "bfloat16"])
    assert (found.outcome, found.doubt) == (claim, None)
    if family in NEWEST:  # test_newest.py starts these.
        return
    if CUDA and mock_gpu.is_active() and evidence == "expected":
        pytest.skip("the table says that this has not run")
    destroy_model_parallel()  # The groups of a dense engine have none for experts.
    if claim == "refused":
        with pytest.raises(ValueError, match=r"cannot run on .* CPU platform"):
            Engine(model)
        return
    options = {"limit_mm_per_prompt": {"video": 0}} if family in VIDEOS else {}
    if "Gemma 4" in family and mock_gpu.is_active():  # It lacks FlashAttention 4.
        options["attention_backend"] = "TRITON_ATTN"
    if family in HYBRIDS:  # Prefix caching needs room for whole blocks of state.
        options |= {"max_model_len": 256, "kv_cache_memory_bytes": 1 << 25}
    if CUDA:
        options = UNCOMPILED | options | {"max_num_batched_tokens": 256}
    with (cuda_engine if CUDA else Engine)(
        model, bursts=claim == "burst", **options
    ) as zero:
        if claim == "stock step":
            zero.generate(PROMPTS, greedy(5))
            assert zero.stats["bursts"] == 0
        elif family in IMAGES:
            check_images(zero, model, IMAGES[family])
        elif CUDA:
            assert_bursts_equal_stock_steps(zero, [greedy(n) for n in (3, 8, 12)])
        else:
            answers = zero.generate(PROMPTS, greedy(50))
            assert zero.stats["burst_tokens"] >= 2 * 48
            expected = [transformers_greedy(model, prompt, 50) for prompt in PROMPTS]
            assert [answer.tokens for answer in answers] == expected
        if family in HYBRIDS:
            check_states(zero, model)
        if family in ("Gemma 3", "Gemma 4") and CUDA:
            check_blocks_neighbours_and_prefixes(zero)
            check_preemption(zero)


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [UNCOMPILED, slow({})], ids=["none", "piecewise"])
def test_drafts_where_images_rule_out_vllms_full_graphs(tmp_path, graphs):
    model = FAMILIES["Gemma 3"](tmp_path)
    drafts = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1}
    options = graphs | {"speculative_config": drafts, "max_num_batched_tokens": 256}
    with cuda_engine(model, **options) as engine, engine.bursts_of(3, 2):
        if not engine.runner.attn_groups[0][0].backend.get_name().startswith("TRITON_F"):
            pytest.skip("vLLM pairs no backends on this card")
        assert not engine.runner.compilation_config.cudagraph_mode.has_full_cudagraphs()
        prompt = {"prompt": f"see {IMAGES['Gemma 3']} here"}
        prompt["multi_modal_data"] = {"image": Image.fromarray(PIXELS)}

        def answer():
            with engine.counting():
                [output] = engine.llm.generate(
                    prompt, greedy(16, allowed_token_ids=[7, 8])
                )
            return output.outputs[0].token_ids

        with engine.stock_steps():
            expected = answer()
        assert answer() == expected
        assert engine.stats["burst_tokens"] == 15 and engine.stats["accepted"] > 0


@pytest.mark.cpu
def test_a_prefix_hit_in_bfloat16_starts_from_the_right_state(tmp_path):
    """In that dtype alone, vLLM 0.36 expects the layer to save a state in mid-prefill."""
    model = FAMILIES["Qwen3.5"](tmp_path)
    options = {
        "dtype": "bfloat16",
        "max_model_len": 1024,
        "kv_cache_memory_bytes": 1 << 25,
    }
    destroy_model_parallel()
    with Engine(model, **options) as zero:
        size = zero.runner.cache_config.mamba_block_size
        prompts, params = random_prompts([size + 2]), greedy(8, logprobs=3)
        [first], [again] = (zero.outputs(prompts, params) for _ in range(2))
        assert zero.stats["burst_tokens"] == 7
    assert (first.num_cached_tokens, again.num_cached_tokens) == (0, size)
    assert_same_output(again, first, "a prefix hit")


def check_states(zero, model):
    """Across a block's end, beside a request that stops early, and from the cache."""
    size = zero.runner.cache_config.mamba_block_size
    assert zero.runner.cache_config.enable_prefix_caching and size < 230
    prompts = random_prompts([size - 5, size + 9])
    with zero.stock_steps():
        whole, other = zero.generate(prompts, greedy(14))
    params = [greedy(14), greedy(14, stop_token_ids=other.tokens[2:3])]
    with zero.bursts_of(4):
        first, second = zero.generate(prompts, params)
    assert (first, second.tokens) == (whole, other.tokens[: len(second.tokens)])
    assert zero.stats["fallbacks"] == {}

    [again] = zero.outputs([prompts[1] + other.tokens[:4]], greedy(10))
    assert again.num_cached_tokens >= size
    assert list(again.outputs[0].token_ids) == other.tokens[4:]
    if not CUDA:
        assert whole.tokens == transformers_greedy(model, prompts[0], 14)
    zero.assert_idle()


def check_images(zero, model, placeholder):
    image, texts = Image.fromarray(PIXELS), [f"see {placeholder} here", "only text"]
    prompts = [{"prompt": texts[0], "multi_modal_data": {"image": image}}, texts[1]]
    # If an answer holds an image's placeholder, transformers embeds padding in its place.
    special = [*range(256, zero.runner.vocab_size)]
    params = greedy(16, logit_bias=dict.fromkeys(special, -100))

    def answers():
        with zero.counting():
            outputs = zero.llm.generate(prompts, params, use_tqdm=False)
        return [list(output.outputs[0].token_ids) for output in outputs]

    ours = answers()
    assert (zero.stats["burst_tokens"], zero.stats["fallbacks"]) in [
        (n, {}) for n in (29, 30)
    ]
    with zero.stock_steps():
        assert answers() == ours
    zero.assert_idle()
    cache = zero.scheduler.encoder_cache_manager
    assert cache.num_freeable_slots == cache.cache_size
    assert zero.runner.encoder_cache.encoder_outputs.keys() <= cache.cached.keys()
    if CUDA:
        return
    processor = transformers.AutoProcessor.from_pretrained(model)
    reference = transformers.AutoModelForImageTextToText.from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager"
    )
    for text, images, tokens in zip(texts, (image, None), ours, strict=True):
        inputs = processor(text=text, images=images, return_tensors="pt")
        output = reference.generate(
            **inputs, max_new_tokens=16, eos_token_id=None, suppress_tokens=special
        )
        assert output[0, -16:].tolist() == tokens
