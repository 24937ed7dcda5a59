"""Tiny targets, with drafters that guess about half of their tokens.

In each target the last token has most of the say, and the context the rest. Each drafter
passes a token's embedding to the target's LM head, with a little of its own context.
"""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.families.shapes import DELTA, FAMILIES, save_qwen3_5_vl
from tests.models import HIDDEN, SHAPE, VOCAB, save_model

MASK = VOCAB - 1
_EYE = torch.eye(HIDDEN)
_LONG = {"max_position_embeddings": 1024, "tie_word_embeddings": False}
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
}


def _predictable(folder, load=transformers.AutoModelForCausalLM):
    """Grow the embeddings until the last token alone gives 60% of the answers."""
    model = load.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    text = torch.randint(3, MASK, (4, 32), generator=torch.Generator().manual_seed(0))
    embedding, norm = model.get_input_embeddings(), model.get_decoder().norm
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("A_log"):  # A fresh state forgets a mistake in two tokens.
                weight.fill_(-5)
        for _ in range(40):
            guessed = model.lm_head(norm(embedding(text))).argmax(-1)
            if (model(text).logits.argmax(-1) == guessed).float().mean() > 0.6:
                break
            embedding.weight *= 1.25
        embedding.weight[MASK] = 0
    model.save_pretrained(folder)
    return load_file(Path(folder, "model.safetensors"))


def _named(weights, ending):
    [weight] = (w for name, w in weights.items() if name.endswith(ending))
    return weight.clone()


def _final_norm(weights):
    return _named(weights, "model.norm.weight")


def _quiet_layer(weights, index, prefix):
    """A copy of one of the target's layers that adds little to its input."""
    return {
        prefix + name.partition(f".layers.{index}.")[2]: weight
        * (0.02 if "o_proj" in name or "down_proj" in name else 1)
        for name, weight in weights.items()
        if f".layers.{index}." in name and "visual" not in name
    }


def _configure(folder, text=False, **options):
    path = Path(folder, "config.json")
    config = json.loads(path.read_text())
    config.get("text_config" if text else None, config).update(options)
    path.write_text(json.dumps(config))


def _with_mtp(folder, modules=1, load=transformers.AutoModelForCausalLM):
    weights = _predictable(folder, load)
    for module in range(modules):
        weights |= _quiet_layer(weights, 1, f"mtp.layers.{module}.")
    weights |= {
        "mtp.fc.weight": torch.cat([_EYE, 0.1 * _EYE], 1),
        "mtp.pre_fc_norm_embedding.weight": torch.zeros(HIDDEN),
        "mtp.pre_fc_norm_hidden.weight": torch.zeros(HIDDEN),
        "mtp.norm.weight": _final_norm(weights),
    }
    save_file(weights, Path(folder, "model.safetensors"))
    _configure(folder, True, mtp_num_hidden_layers=modules, num_nextn_predict_layers=1)
    return folder, {"method": "mtp"}


def _qwen(model_type, modules=1, **shape):
    def save(folder):
        return _with_mtp(save_model(folder, model_type, **DELTA | _LONG | shape), modules)

    return save


def _qwen_vl(folder):
    load = transformers.AutoModelForImageTextToText
    return _with_mtp(save_qwen3_5_vl(folder), load=load)


def _with_ngram(family, **shape):
    def save(folder):
        model = FAMILIES[family](folder, **_LONG | shape)
        if family == "Qwen3.5":
            _predictable(model)
        return model, {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 2}

    return save


def _gemma4(folder):
    target = FAMILIES["Gemma 4, text"](
        folder / "target", hidden_size_per_layer_input=0, **_LONG
    )
    weights, config = (
        _predictable(target),
        transformers.AutoConfig.from_pretrained(target),
    )
    text = config.to_dict() | {"num_hidden_layers": 2, "num_kv_shared_layers": 2}
    text |= {"layer_types": config.layer_types[:2], "vocab_size_per_layer_input": 0}
    text["per_layer_config"] = {"1": {"head_dim": 512}}
    head = {}
    for index in range(2):
        layer = _quiet_layer(weights, index, f"model.layers.{index}.")
        head |= {
            name: weight * (0.02 if ".post_" in name else 1)
            for name, weight in layer.items()
            if not any(part in name for part in ("k_proj", "v_proj", "k_norm"))
        }
    head |= {
        "pre_projection.weight": torch.cat([_EYE, 0.1 * _EYE], 1),
        "post_projection.weight": _EYE.clone(),
        "model.norm.weight": _final_norm(weights),
        "model.embed_tokens.weight": _named(weights, "lm_head.weight"),
    }
    transformers.Gemma4AssistantConfig(
        text_config=text,
        backbone_hidden_size=HIDDEN,
        tie_word_embeddings=True,
        architectures=["Gemma4AssistantForCausalLM"],
    ).save_pretrained(draft := folder / "draft")
    save_file(head, draft / "model.safetensors")
    return target, {"method": "mtp", "model": str(draft)}


def _block(method):
    """Its attention copies the newest token to the masks, which embed to zero."""

    def save(folder):
        target = save_model(folder / "target", "qwen3", num_hidden_layers=3, **_LONG)
        weights = _predictable(target)
        head, attention = _quiet_layer(weights, 0, "layers.0."), "layers.0.self_attn."
        # The first query head of each group reads one half of the values.
        halves = torch.zeros(HIDDEN, 2 * HIDDEN)
        halves[:32, :32] = halves[32:, 64:96] = torch.eye(32)
        head |= {
            f"{attention}v_proj.weight": _EYE.clone(),
            f"{attention}o_proj.weight": 50 * halves,
            f"{attention}q_norm.weight": torch.full((32,), 0.3),
            "layers.0.input_layernorm.weight": torch.ones(HIDDEN),
            "layers.0.mlp.down_proj.weight": torch.zeros(
                HIDDEN, SHAPE["intermediate_size"]
            ),
            "fc.weight": _EYE.repeat(1, 2),
            "hidden_norm.weight": torch.full((HIDDEN,), 0.01),
            "norm.weight": _final_norm(weights),
        }
        config = {"mask_token_id": MASK, "target_layer_ids": [0, 1]}
        options = {"architectures": ["DFlashDraftModel"], "dflash_config": config}
        if method == "dspark":  # Its Markov head sees each draft in turn.
            embedding = _named(weights, "embed_tokens.weight")
            head |= {
                "markov_head.markov_w1.weight": torch.rms_norm(
                    embedding, [HIDDEN], 8 * _final_norm(weights)
                ),
                "markov_head.markov_w2.weight": _named(weights, "lm_head.weight"),
            }
            options |= config | {
                "markov_rank": HIDDEN,
                "architectures": ["Qwen3DSparkModel"],
            }
        shape = SHAPE | _LONG | {"num_hidden_layers": 1} | options
        transformers.Qwen3Config(**shape).save_pretrained(draft := folder / "draft")
        save_file(head, draft / "model.safetensors")
        return target, {"method": method, "model": str(draft)}

    return save


# Each saves into a folder, and returns the target and a speculative config.
SET_UPS = {
    "Qwen3.5+mtp": _qwen("qwen3_5_text"),
    "Qwen3.5-MoE+mtp": _qwen("qwen3_5_moe_text", **_EXPERTS),
    "Qwen3-Next+mtp": _qwen("qwen3_next", **_EXPERTS),
    "Qwen3.5-VL+mtp": _qwen_vl,
    "Qwen3.5+3-module-mtp": _qwen("qwen3_5_text", modules=3),
    "Qwen3.5+ngram": _with_ngram("Qwen3.5"),
    "LFM2+ngram": _with_ngram("LFM2", initializer_range=0.05, tie_word_embeddings=True),
    "Gemma4+mtp": _gemma4,
    "dflash": _block("dflash"),
    "dspark": _block("dspark"),
}
