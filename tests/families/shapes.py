"""A tiny random model of each family in docs/models.md that transformers can run.

Each keeps a published checkpoint's head sizes and ratio, by which vLLM picks kernels.
"""

from functools import partial

import torch
import transformers

from benchmarks.common import byte_tokenizer
from tests.models import (
    HIDDEN,
    SHAPE,
    save_model,
    save_randomised,
    save_vision_model,
    with_published_names,
)

_WINDOWS = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts_per_tok": 2, "intermediate_size": 128}
DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
_VISION = {"hidden_size": 64, "intermediate_size": 64}
_PUBLISHED_DELTA = DELTA | {
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "max_position_embeddings": 1024,
}


def _heads(size, ratio):
    return {"head_dim": size, "num_attention_heads": ratio, "num_key_value_heads": 1}


def _text(model_type, **overrides):
    return partial(save_model, model_type=model_type, **overrides)


def _tokenizer(**named):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": list(named.values())})
    for name, token in named.items():
        setattr(tokenizer, name, token)
    return tokenizer, {n: tokenizer.convert_tokens_to_ids(t) for n, t in named.items()}


def _save_qwen_vl(folder, model_class, text, vision, sections):
    tokenizer, ids = _tokenizer(
        image_token="<|image_pad|>",
        video_token="<|video_pad|>",
        vision_start_token="<|vision_start|>",
        vision_end_token="<|vision_end|>",
    )
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections}
    config = model_class.config_class(
        text_config=SHAPE
        | text
        | {"vocab_size": 260, "rope_parameters": rope | {"mrope_interleaved": True}},
        vision_config=_VISION
        | vision
        | {
            "depth": 2,
            "num_heads": 2,
            "out_hidden_size": HIDDEN,
            "num_position_embeddings": 16,
            "initializer_range": 0.1,
        },
        tie_word_embeddings=False,
        **{f"{name}_id": value for name, value in ids.items()},
    )
    size = {"size": {"shortest_edge": 32**2, "longest_edge": 96**2}, "patch_size": 16}
    transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(**size),
        tokenizer,
        transformers.Qwen3VLVideoProcessor(**size),
    ).save_pretrained(folder)
    return save_randomised(folder, model_class, config)


def save_qwen3_vl(folder):
    model_class = transformers.Qwen3VLForConditionalGeneration
    vision = {"deepstack_visual_indexes": [0]}
    return _save_qwen_vl(folder, model_class, _heads(128, 2), vision, [24, 20, 20])


def save_qwen3_5_vl(folder):
    model_class = transformers.Qwen3_5ForConditionalGeneration
    text = _PUBLISHED_DELTA | _heads(256, 4)  # A quarter of each head is rotated.
    return _save_qwen_vl(folder, model_class, text, {}, [11, 11, 10])


def save_gemma4(folder):
    named = {
        f"{name}_token": f"<{name}>"
        for name in ("boi", "eoi", "image", "boa", "eoa", "audio")
    }
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer().backend_tokenizer,
        eos_token="#",
        pad_token="!",
        extra_special_tokens=named,
    )
    processor = transformers.Gemma4Processor(
        transformers.Gemma4AudioFeatureExtractor(),
        transformers.Gemma4ImageProcessor(patch_size=2, max_soft_tokens=70),
        tokenizer,
        transformers.Gemma4VideoProcessor(patch_size=2),
        image_seq_length=70,
    )
    processor.save_pretrained(folder)
    ids = {f"{n}_id": tokenizer.convert_tokens_to_ids(t) for n, t in named.items()}
    config = transformers.Gemma4Config(
        text_config=SHAPE
        | _heads(256, 2)
        | {
            "vocab_size": 264,
            "sliding_window": 20,
            # The last layer's view of an image could change no later token.
            "num_hidden_layers": 4,
            "layer_types": _WINDOWS["layer_types"] * 2,
            "global_head_dim": 512,
            "hidden_size_per_layer_input": 0,
            "use_bidirectional_attention": "vision",
            "tie_word_embeddings": False,
        },
        vision_config=_VISION
        | {
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "head_dim": 32,
            "patch_size": 2,
            "position_embedding_size": 128,
            "default_output_length": 70,
            "initializer_range": 0.2,
        },
        video_token_id=processor.video_token_id,
        eoa_token_index=ids.pop("eoa_token_id"),
        tie_word_embeddings=False,
        **ids,
    )
    return save_randomised(folder, transformers.Gemma4ForConditionalGeneration, config)


def save_gemma3(folder):
    named = {
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
        "image_token": "<image_soft_token>",
    }
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer().backend_tokenizer,
        eos_token="#",
        extra_special_tokens=named,
    )
    tokenizer.add_tokens(["\n" * count for count in range(1, 5)])
    config = transformers.Gemma3Config(
        text_config=SHAPE
        | _WINDOWS
        | _heads(256, 2)
        | {"vocab_size": 264, "sliding_window": 8},
        vision_config=_VISION
        | {
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "image_size": 32,
            "patch_size": 8,
        },
        mm_tokens_per_image=16,
        **{f"{n}_index": tokenizer.convert_tokens_to_ids(t) for n, t in named.items()},
    )
    images = transformers.Gemma3ImageProcessor(size={"height": 32, "width": 32})
    transformers.Gemma3Processor(images, tokenizer, image_seq_length=16).save_pretrained(
        folder
    )

    def build(config):
        model = transformers.Gemma3ForConditionalGeneration(config)
        torch.nn.init.normal_(
            model.model.multi_modal_projector.mm_input_projection_weight
        )
        return model

    save_randomised(folder, build, config)
    return with_published_names(folder)


FAMILIES = {
    "Llama": _text("llama", **_heads(128, 4)),
    "Mistral": _text("mistral", sliding_window=20, **_heads(128, 4)),
    "Qwen2": _text(
        "qwen2",
        use_sliding_window=True,
        sliding_window=20,
        max_window_layers=1,
        **_heads(128, 7),
    ),
    "Qwen3": _text("qwen3", **_heads(128, 2)),
    "GPT-2": _text("gpt2", n_head=1),
    "Granite": _text(
        "granite",
        hidden_size=256,
        initializer_range=0.1,
        logits_scaling=0.5,
        attention_multiplier=0.2,
        **_heads(64, 4),
    ),
    "Gemma 2": _text("gemma2", attn_logit_softcapping=1.0, **_heads(256, 2)),
    "Gemma 4, text": _text(
        "gemma4_text",
        sliding_window=20,
        num_hidden_layers=4,
        layer_types=_WINDOWS["layer_types"] * 2,
        num_kv_shared_layers=2,
        global_head_dim=512,
        **_heads(256, 4),
        hidden_size_per_layer_input=16,
        vocab_size_per_layer_input=256,
        tie_word_embeddings=False,
    ),
    "Mixtral": _text("mixtral", num_local_experts=4, **_EXPERTS | _heads(128, 4)),
    "Qwen3-MoE": _text(
        "qwen3_moe", num_experts=8, moe_intermediate_size=128, **_EXPERTS | _heads(128, 8)
    ),
    "ERNIE 4.5": _text(
        "ernie4_5_moe",
        moe_num_experts=8,
        moe_k=2,
        **_heads(128, 5),
        moe_intermediate_size=128,
        moe_num_shared_experts=0,
        tie_word_embeddings=False,
    ),
    "gpt-oss": _text(
        "gpt_oss", num_local_experts=4, **_EXPERTS | _WINDOWS | _heads(64, 8)
    ),
    "Qwen3.5": _text("qwen3_5_text", **_PUBLISHED_DELTA | _heads(256, 4)),
    "LFM2": _text(
        "lfm2",
        layer_types=["conv", "full_attention"],
        **dict.fromkeys(["hidden_size", "conv_dim", "block_dim"], 256),
        initializer_range=0.1,
        **_heads(64, 4),
    ),
    "Mamba-2": _text(
        "mamba2",
        intermediate_size=2 * HIDDEN,
        num_heads=2,
        head_dim=64,
        n_groups=1,
        state_size=128,
        chunk_size=64,
    ),
    "Nemotron-H": _text(
        "nemotron_h",
        hybrid_override_pattern="M*",
        mamba_num_heads=2,
        mamba_head_dim=64,
        n_groups=1,
        ssm_state_size=128,
        **_heads(128, 4),
        chunk_size=64,
    ),
    "DeepSeek-V3": _text(
        "deepseek_v3",
        num_key_value_heads=4,
        head_dim=64,
        q_lora_rank=32,
        first_k_dense_replace=2,
        n_routed_experts=8,
    ),
    "LLaVA": partial(save_vision_model, **_heads(128, 1)),
    "Qwen3-VL": save_qwen3_vl,
    "Qwen3.5-VL": save_qwen3_5_vl,
    "Gemma 3": save_gemma3,
    "Gemma 4": save_gemma4,
}
HYBRIDS = "Qwen3.5", "LFM2", "Nemotron-H"
# How a prompt of each vision-language family refers to an image.
IMAGES = {
    "LLaVA": "~",
    "Qwen3-VL": "<|vision_start|><|image_pad|><|vision_end|>",
    "Qwen3.5-VL": "<|vision_start|><|image_pad|><|vision_end|>",
    "Gemma 3": "<start_of_image>",
    "Gemma 4": "<image>",
}
