"""Small random checkpoints. Large weights make each token depend on its context."""

import json
import random

import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from benchmarks.common import byte_tokenizer

VOCAB = 256
HIDDEN = 64
EOS = 2
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,  # With fewer, vLLM picks an attention backend that cannot burst.
    "max_position_embeddings": 256,
    "initializer_range": 0.2,
    "bos_token_id": 1,
    "eos_token_id": EOS,
}
_GPT2_SHAPE = {
    "vocab_size": VOCAB,
    "n_embd": HIDDEN,
    "n_layer": 2,
    "n_head": 2,
    "n_positions": 256,
    "initializer_range": 0.2,
    "bos_token_id": 1,
    "eos_token_id": EOS,
}


def save_model(folder, model_type, seed=0, noise=0.0, **overrides):
    """`noise` gives a near copy of the model with the same seed."""
    shape = _GPT2_SHAPE if model_type == "gpt2" else SHAPE
    config = transformers.AutoConfig.for_model(model_type, **shape | overrides)
    byte_tokenizer().save_pretrained(folder)
    build = transformers.AutoModelForCausalLM.from_config
    return save_randomised(folder, build, config, seed, noise)


def save_randomised(folder, build, config, seed=0, noise=0.0):
    torch.manual_seed(seed)
    model = build(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.dim() == 1:  # Norms and biases start as constants.
                weight.add_(torch.randn_like(weight) * (0.1 if "bias" in name else 0.2))
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * noise)
        # A default such as a router's bias of 0 would hide code that ignores it.
        for value in model.state_dict().values():
            if value.is_floating_point() and value.min() == value.max():
                value.add_(torch.randn_like(value) * 0.2)
    model.save_pretrained(folder)
    return str(folder)


def _edit(folder, weights, **config):
    save_file(weights, folder / "model.safetensors")
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return str(folder)


def _first_layer(weights, prefix):
    return {
        name.replace("model.layers.0.", prefix): weight.clone()
        for name, weight in weights.items()
        if name.startswith("model.layers.0.")
    }


# The heads below pass the token's embedding to a copy of the target's first layer.
# That is close enough to a target with small weights for some drafts to be accepted.
_FIRST_HALF, _SECOND_HALF = torch.eye(2 * HIDDEN).chunk(2)


def save_eagle(folder, target):
    save_model(folder, "llama", num_hidden_layers=1)
    weights = _first_layer(load_file(f"{target}/model.safetensors"), "layers.0.")
    del weights["layers.0.input_layernorm.weight"]
    return _edit(folder, weights | {"fc.weight": _FIRST_HALF + 0.1 * _SECOND_HALF})


def save_eagle3(folder, target):
    """With half the target's vocabulary, as real EAGLE-3 heads have a reduced one."""
    save_model(folder, "llama", num_hidden_layers=1)
    source = load_file(f"{target}/model.safetensors")
    weights = _first_layer(source, "midlayer.")
    for name in ("q", "k", "v"):
        key = f"midlayer.self_attn.{name}_proj.weight"
        weights[key] = weights[key] @ _FIRST_HALF
    weights |= {
        "midlayer.hidden_norm.weight": torch.ones(HIDDEN),
        "fc.weight": torch.eye(HIDDEN).repeat(1, 2) * 0.01,
        "norm.weight": source["model.norm.weight"],
        "lm_head.weight": source["lm_head.weight"][::2].clone(),
        "d2t": torch.arange(VOCAB // 2),
    }
    return _edit(
        folder,
        weights,
        architectures=["LlamaForCausalLMEagle3"],
        draft_vocab_size=VOCAB // 2,
        eagle_aux_hidden_state_layer_ids=[1, 2],
        eagle_config={"eagle_aux_hidden_state_layer_ids": [1, 2]},
    )


def save_mtp_model(folder, **overrides):
    """MiMo: Qwen2 with a multi-token prediction head in the same checkpoint."""
    save_model(folder, "qwen2", **overrides)
    weights, head = load_file(folder / "model.safetensors"), "model.mtp_layers.0."
    weights |= _first_layer(weights, head)
    for norm in ("token", "hidden", "final"):
        weights[f"{head}{norm}_layernorm.weight"] = torch.ones(HIDDEN)
    weights[f"{head}input_proj.weight"] = 0.02 * _SECOND_HALF + 0.002 * _FIRST_HALF
    return _edit(
        folder, weights, architectures=["MiMoForCausalLM"], num_nextn_predict_layers=1
    )


def random_prompts(lengths, seed=0):
    rng = random.Random(seed)
    return [[rng.randrange(3, VOCAB) for _ in range(length)] for length in lengths]


def _reference(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )


def transformers_gaps(folder, prompt, tokens):
    """How far each token's logit is below the best one."""
    with torch.no_grad():
        logits = _reference(folder)(torch.tensor([prompt + tokens])).logits[0]
    logits = logits[len(prompt) - 1 : -1]
    return (logits.amax(-1) - logits[range(len(tokens)), tokens]).tolist()


def transformers_greedy(folder, prompt, count):
    model = _reference(folder)
    tokens = torch.tensor([prompt])
    with torch.no_grad():
        for _ in range(count):
            best = model(tokens).logits[:, -1].argmax(-1, keepdim=True)
            tokens = torch.cat([tokens, best], dim=1)
    return tokens[0, len(prompt) :].tolist()


def save_vision_model(folder, **text):
    """LLaVA, with "~" as its image token."""
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["~"]})
    vision = transformers.CLIPVisionConfig(
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        image_size=16,
        patch_size=8,
    )
    config = transformers.LlavaConfig(
        vision_config=vision,
        text_config=transformers.LlamaConfig(**SHAPE | text),
        image_token_index=tokenizer.convert_tokens_to_ids("~"),
    )
    save_randomised(folder, transformers.LlavaForConditionalGeneration, config)
    transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16),
        tokenizer,
        patch_size=8,
        image_token="~",
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
    ).save_pretrained(folder)
    return with_published_names(folder)


def with_published_names(folder):
    """vLLM reads a vision tower under the names that published checkpoints have."""
    weights = load_file(folder / "model.safetensors")
    old, new = "vision_tower.", "vision_tower.vision_model."
    return _edit(folder, {name.replace(old, new): w for name, w in weights.items()})


def image_prompt():
    return {
        "prompt": "see ~ here",
        "multi_modal_data": {"image": Image.new("RGB", (16, 16), "red")},
    }


def save_tape(folder, tokenizer, tape, **shape):
    """A GPT-2 whose position embeddings spell `tape`, whatever the prompt holds."""
    shape = {"n_embd": 64, "n_layer": 1, "n_head": 2, "n_positions": 256} | shape
    ids = dict.fromkeys(["bos_token_id", "eos_token_id"], tokenizer.eos_token_id)
    config = transformers.GPT2Config(vocab_size=len(tokenizer), **shape, **ids)
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(config).requires_grad_(False)
    words = model.transformer.wte.weight
    words.copy_(torch.nn.functional.layer_norm(words, [config.n_embd]))
    model.transformer.wpe.weight[: len(tape) - 1] = 100 * words[tape[1:]]
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
