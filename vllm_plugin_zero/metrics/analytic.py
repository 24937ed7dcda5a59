"""vLLM's analytic model of FLOPs and bytes, fitted to the model that was loaded.

From the configuration alone, vLLM assumes a gated MLP in each layer, an output head, and
one size of weight for each quantisation method that it knows.
"""

import copy
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models.interfaces import supports_multimodal
from vllm.v1.metrics.perf import ExecutionContext, ModelMetrics


def count_weights(model: Any) -> dict[str, float]:
    """In a worker: the weights and bytes of its linear layers, and the head's bytes."""
    text = model.get_language_model() if supports_multimodal(model) else model
    counts = dict.fromkeys(("weights", "bytes", "head_bytes"), 0.0)
    for name, layer in text.named_modules():
        if "pooler" in name:  # It sees one token of each request.
            continue
        held = sum(weight.nbytes for weight in layer.parameters(recurse=False))
        if isinstance(layer, VocabParallelEmbedding):  # The head is the last of these.
            counts["head_bytes"] = held
        elif isinstance(layer, torch.nn.Linear):
            counts["weights"] += layer.weight.numel()
            counts["bytes"] += held
        elif isinstance(layer, LinearBase):
            inputs = getattr(layer, "input_size_per_partition", layer.input_size)
            counts["weights"] += inputs * sum(layer.output_partition_sizes)
            counts["bytes"] += held
    return counts


def analytic_model(config: VllmConfig, counts: dict[str, float]) -> ModelMetrics | None:
    """`counts` are those of `count_weights`. None if vLLM cannot count the layers."""
    if dense := not config.model_config.is_moe:
        config = copy.copy(config)
        config.quant_config = None  # vLLM skips the layers of an unknown method.
    model = ModelMetrics(config)
    parts = {part.component_type(): part for part in model.metrics}
    mlp, head = parts.get("ffn"), parts.get("unembed")
    attention = parts.get("attn") or parts.get("mla_attn")
    if not (mlp and attention and head):
        return None
    if config.model_config.runner_type == "pooling":
        model.metrics.remove(head)
    elif counts["head_bytes"]:
        head_weights = head.vocab_size * head.hidden_size / head.tp_size
        head.weight_byte_size = counts["head_bytes"] / head_weights
    if dense:
        # One token with no context costs two FLOPs for each weight. The weights that
        # attention does not account for are counted as a gated MLP of the same size.
        token = ExecutionContext.from_single_request(1, 0, True)
        flops = 2 * counts["weights"] - attention.get_num_flops(token)
        mlp.intermediate_size *= flops / mlp.get_num_flops(token)
        size = counts["bytes"] / counts["weights"]
        mlp.weight_byte_size = attention.weight_byte_size = size
    return model
