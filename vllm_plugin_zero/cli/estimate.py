"""Whether the host or the card sets the pace of stock vLLM's steps, by `costs.py`.

Bursts hide the host, so the ratio of the two times is about what they gain.
"""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from vllm_plugin_zero.cli.costs import Costs, Load, Rates

if TYPE_CHECKING:
    from vllm.config import VllmConfig

    from vllm_plugin_zero.cli.skeleton import Skeleton

BATCHES = 1, 8, 64, 256
# How many times as fast as the host below. The first is near a server's own core.
HOSTS = {"Fast host": 3, "Slow host": 1}
WORTH_IT = 1.15
# The modelled benchmark's requests, and the share of drafts that it accepts.
_PROMPT, _ANSWER, _ACCEPTED = 128, 160, 0.5
_CONTEXT = _PROMPT + _ANSWER // 2
_LAUNCHES_IN_A_LAYER = 12


class _HostSeconds(NamedTuple):
    """Stock vLLM's, from `benchmarks.host_times` on 2 cores of an AMD EPYC."""

    step: float = 1.5e-3
    token: float = 3.5e-5  # For each that a step yields.
    drafting: float = 1.3e-3
    recurrence: float = 2.0e-3  # The metadata of a hybrid model's states.
    # A prefill replays no whole graph, so it costs this for each layer of a kind.
    attention_layer: float = 3.3e-4
    recurrent_layer: float = 1.9e-3


class Shape(NamedTuple):
    """One rank's part of a model."""

    costs: Costs
    attention_layers: int
    recurrent_layers: int
    drafts: int = 0
    drafter: Costs | None = None  # Also None for one without a model, such as ngram.


def shape_of(config: "VllmConfig", skeleton: "Skeleton") -> Shape:
    from vllm.v1.kv_cache_interface import MambaSpec

    caches = [layers.cache for layers in skeleton.attention]
    states = [cache for cache in caches if isinstance(cache, MambaSpec)]
    pages = [cache for cache in caches if not isinstance(cache, MambaSpec)]
    model, parallel = config.model_config, config.parallel_config
    layers = model.get_total_num_hidden_layers()
    attention = max(layers - len(states), bool(pages))
    queries = model.get_num_attention_heads(parallel) * model.get_head_size()
    dense, experts, share, size = _weights(skeleton.model)
    costs = Costs(
        weights=dense,
        head_weights=model.get_vocab_size()
        * model.get_hidden_size()
        // parallel.tensor_parallel_size,
        kv_bytes=sum(cache.page_size_bytes / cache.block_size for cache in pages),
        pair_flops=attention * 4 * queries,
        state_bytes=sum(cache.page_size_bytes for cache in states),
        weight_bytes=size,
        expert_weights=experts,
        chosen_share=share,
    )
    drafter, speculation = None, config.speculative_config
    if speculation and speculation.method not in ("ngram", "ngram_gpu", "suffix"):
        drafter = _drafter(costs, layers, attention, speculation)
    return Shape(costs, attention, len(states), config.num_speculative_tokens, drafter)


def _weights(model: Any) -> tuple[int, int, float, float]:
    """Dense and expert weights, the experts' chosen share, and a weight's bytes."""
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

    text = getattr(model, "get_language_model", lambda: model)()
    dense = experts = 0
    share = size = 0.0
    for module in text.modules():
        if isinstance(module, VocabParallelEmbedding):
            continue
        for weight in module.parameters(recurse=False):
            count = weight.numel() * getattr(weight, "packed_factor", 1)
            size += count * _bytes_after_loading(module) or weight.nbytes
            if hasattr(module, "local_num_experts") and hasattr(module, "top_k"):
                experts, share = experts + count, module.top_k / module.global_num_experts
            else:
                dense += count
    return int(dense), int(experts), share, size / (dense + experts)


def _bytes_after_loading(layer: Any) -> float:
    """For a weight that vLLM quantises as it loads; 0 for any other."""
    method = getattr(layer, "quant_method", None)
    if not getattr(method, "uses_meta_device", False):
        return 0
    return 0.5 if "4" in type(method).__name__ else 1


def _drafter(target: Costs, layers: int, attention: int, speculation: Any) -> Costs:
    """As that many of the target's layers, at the drafter's width."""
    draft, model = speculation.draft_model_config, speculation.target_model_config
    width = draft.get_hidden_size() / model.get_hidden_size()
    depth = 1 if speculation.method == "mtp" else draft.get_total_num_hidden_layers()
    words = getattr(draft.hf_config, "draft_vocab_size", None) or draft.get_vocab_size()
    part = depth / layers * width**2
    return target._replace(
        weights=int(target.weights * part),
        expert_weights=int(target.expert_weights * part),
        head_weights=int(target.head_weights * width * words / model.get_vocab_size()),
        kv_bytes=target.kv_bytes * depth / max(attention, 1),
        pair_flops=target.pair_flops * depth // max(attention, 1),
        state_bytes=0,
    )


def _tokens(shape: Shape, batch: float) -> float:
    return batch * (1 + _ACCEPTED * shape.drafts)


def _arrivals(shape: Shape, batch: float) -> float:
    """The new requests in a step that keep the batch at its size."""
    return _tokens(shape, batch) / _ANSWER


def device_seconds(shape: Shape, batch: float, rates: Rates) -> float:
    width, context, new = shape.drafts + 1, batch * _CONTEXT, _arrivals(shape, batch)
    pairs = context * width + new * _PROMPT**2 / 2
    load = Load(batch * width + new * _PROMPT, context, pairs, batch * (1 + width))
    seconds = shape.costs.forward_seconds(load, rates)
    seconds += shape.costs.head_seconds(batch * width, rates)
    layers = shape.attention_layers + shape.recurrent_layers
    if (drafter := shape.drafter) is not None:
        each = drafter.forward_seconds(Load(batch, context, context), rates)
        seconds += shape.drafts * (each + drafter.head_seconds(batch, rates))
        layers += 2 * shape.drafts  # With the sampling of each draft.
    return seconds + layers * _LAUNCHES_IN_A_LAYER * rates.launch_seconds


def host_seconds(shape: Shape, batch: float, speed: float) -> tuple[float, float]:
    """For a step that only decodes, and for one with a prefill."""
    host = _HostSeconds()
    seconds = host.step + _tokens(shape, batch) * host.token
    seconds += host.drafting * bool(shape.drafts)
    seconds += host.recurrence * bool(shape.recurrent_layers)
    prefill = shape.attention_layers * host.attention_layer
    prefill += shape.recurrent_layers * host.recurrent_layer
    return seconds / speed, (seconds + prefill) / speed


def gain(shape: Shape, batch: float, rates: Rates, speed: float) -> float:
    """vLLM queues one step ahead, so a quick step cannot make up for a slow one."""
    device = device_seconds(shape, batch, rates)
    decode, prefill = (max(own, device) for own in host_seconds(shape, batch, speed))
    only_decodes = math.exp(-_arrivals(shape, batch))
    return (only_decodes * decode + (1 - only_decodes) * prefill) / device


def report(shape: Shape, rates: Rates, most_requests: int) -> Iterator[str]:
    yield f"Estimate, not a measurement ({_PROMPT} tokens in, {_ANSWER} out)."
    yield "Milliseconds for a step. A host has two: to decode, and with a prefill."
    yield f"{'Batch':>7}{'Card':>8}" + "".join(f"    {n:<37}" for n in HOSTS).rstrip()
    for batch in sorted({min(size, most_requests) for size in BATCHES}):
        row = f"{batch:7}{1e3 * device_seconds(shape, batch, rates):8.1f}"
        for speed in HOSTS.values():
            likely = gain(shape, batch, rates, speed) >= WORTH_IT
            words = "gain likely" if likely else "the device sets the pace"
            times = ", ".join(f"{1e3 * t:.1f}" for t in host_seconds(shape, batch, speed))
            row += f"    {f'{times}: {words}':<37}"
        yield row.rstrip()
