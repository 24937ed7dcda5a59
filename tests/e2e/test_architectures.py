import pytest
import torch
import transformers

from tests.engines import Engine, greedy
from tests.models import random_prompts, save_model, transformers_greedy
from tests.scheduler.test_connectors import connector

PROMPTS = random_prompts([3, 21])
MIXED_WINDOWS = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
OFFLOADS = {"connectors": [{"kv_connector": "OffloadingConnector", "kv_role": "kv_both"}]}
ARCHITECTURES = {
    "llama": ("llama", {}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "gpt2": ("gpt2", {}),
}


@pytest.mark.parametrize(
    ("model_type", "overrides", "options"),
    [
        ("llama", {"tie_word_embeddings": True, "head_dim": 20, "vocab_size": 259}, {}),
        ("qwen3", MIXED_WINDOWS, {"model_impl": "transformers"}),
    ],
    ids=["tied-odd-sizes", "mixed-windows"],
)
def test_float32_equals_transformers(tmp_path, model_type, overrides, options):
    model = save_model(tmp_path, model_type, **overrides)
    with Engine(model, **options) as zero:
        answers = zero.generate(PROMPTS, greedy(70))
    expected = [transformers_greedy(model, prompt, 70) for prompt in PROMPTS]
    assert [answer.tokens for answer in answers] == expected
    assert zero.stats["burst_tokens"] == 2 * 69


def test_llama_through_the_transformers_backend(llama, stock):
    with Engine(llama, model_impl="transformers") as zero:
        assert zero.generate(PROMPTS, greedy(40)) == stock.generate(PROMPTS, greedy(40))
    assert zero.stats["burst_tokens"] == 2 * 39


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_16_bit_differs_from_transformers_only_at_near_ties(tmp_path, name, dtype):
    model = save_model(tmp_path, name)
    with Engine(model, dtype=dtype) as zero:
        [answer] = zero.generate(PROMPTS[1:], greedy(40))
    assert zero.stats["burst_tokens"] == 39

    def logits(precision):
        reference = transformers.AutoModelForCausalLM.from_pretrained(
            model, dtype=precision
        )
        with torch.no_grad():
            scores = reference(torch.tensor([PROMPTS[1] + answer.tokens])).logits
        return scores[0, len(PROMPTS[1]) - 1 : -1].float()

    exact = logits(torch.float32)
    # A tie is near if transformers' own rounding could swap it.
    rounding = (logits(getattr(torch, dtype)) - exact).abs().max()
    chosen = exact[range(40), answer.tokens]
    assert (exact.amax(-1) - chosen).max() <= 2 * rounding


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("model_type", "overrides", "options", "named"),
    [
        ("qwen3", MIXED_WINDOWS, {}, "a sliding window in only some layers"),
        ("gpt2", {"activation_function": "gelu_fast"}, {}, "GPT2LMHeadModel"),
        ("llama", {}, {"quantization": "fp8", "dtype": "bfloat16"}, "fp8.* quantization"),
        ("llama", {}, {"kv_cache_dtype": "fp8"}, "KV cache dtype fp8"),
        ("llama", {}, {"attention_backend": "FLASH_ATTN"}, "backend FLASH_ATTN"),
        ("llama", {}, {"compilation_config": {"mode": 3}}, "torch.compile"),
        ("llama", {}, {"kv_offloading_size": 0.01}, "--kv-offloading-size"),
        ("llama", {}, connector("OffloadingConnector"), "OffloadingConnector"),
        ("llama", {}, connector("SimpleCPUOffloadConnector"), "SimpleCPUOffload"),
        ("llama", {}, connector("MultiConnector", **OFFLOADS), "OffloadingConnector"),
    ],
)
def test_what_cannot_run_is_refused_by_name(
    tmp_path, model_type, overrides, options, named
):
    model = save_model(tmp_path, model_type, **overrides)
    with pytest.raises(ValueError, match=f"{named}.* cannot run on .* CPU platform"):
        Engine(model, **options)
