"""A tiny model with adapters, and what transformers says of an answer from it."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

from benchmarks.common import byte_tokenizer

VOCAB, EOS, RANK = 256, 2, 8
TARGETS = ["q_proj", "v_proj", "o_proj", "up_proj", "down_proj", "lm_head"]
_NEAR_TIE = 1e-3


def save_base(folder: Path) -> str:
    """Large weights make each token depend on its context."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCAB,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.2,
        eos_token_id=EOS,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    byte_tokenizer(EOS).save_pretrained(folder)
    return str(folder)


def save_adapter(folder: Path, base: str, seed: int) -> Path:
    """Also saves the base model with the adapter merged in, and returns where."""
    model, weights = transformers.AutoModelForCausalLM.from_pretrained(base), {}
    torch.manual_seed(seed)
    for name, layer in model.named_modules():
        if name.rpartition(".")[2] in TARGETS:
            a = torch.randn(RANK, layer.in_features) * 0.2
            b = torch.randn(layer.out_features, RANK) * 0.2
            layer.weight.data += b @ a
            weights[f"base_model.model.{name}.lora_A.weight"] = a
            weights[f"base_model.model.{name}.lora_B.weight"] = b
    model.save_pretrained(merged := folder / "merged")
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"r": RANK, "lora_alpha": RANK, "target_modules": TARGETS}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return merged


@dataclass
class Question:
    body: dict[str, Any]  # For /v1/completions.
    # If it has a grammar: for each token of the answer, the ids that it allows.
    allowed: list[list[int]] = field(default_factory=list)


def is_right(model: Any, question: Question, choice: dict[str, Any]) -> bool:
    """Whether each token was the best, or among the `top_k` best, up to a right end."""
    body, tokens = question.body, choice["token_ids"]
    prompt = body["prompt"]
    with torch.inference_mode():
        raw = model(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
    logits, steps = raw.clone(), range(len(tokens))
    for step, ids in zip(steps, question.allowed, strict=False):
        logits[step] = -torch.inf
        logits[step, ids] = raw[step, ids]
    for token, bias in body.get("logit_bias", {}).items():
        logits[:, int(token)] += bias
    chosen = torch.nn.functional.one_hot(torch.tensor(tokens), VOCAB)
    logits -= body.get("frequency_penalty", 0) * (chosen.cumsum(0) - chosen)
    least = logits.topk(body.get("top_k", 1)).values[:, -1]
    if not (logits[steps, tokens] >= least - _NEAR_TIE).all():
        return False
    if "logprobs" in body:
        reported = torch.tensor(choice["logprobs"]["token_logprobs"])
        if not torch.allclose(reported, raw.log_softmax(-1)[steps, tokens], atol=1e-3):
            return False
    ended = tokens[-1] == EOS or len(tokens) == body["max_tokens"]
    return ended and EOS not in tokens[:-1]
