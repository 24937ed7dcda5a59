"""What closed kernels compute, by their documented meaning, on CPU tensors.

A twin gets the operator's results, and its arguments by their names in its schema.
Sums are taken in float64, so that a row's result does not depend on the batch.
"""

from itertools import pairwise
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.mock_gpu.native import library

TWINS = {}
PRODUCTS = {"aten::mm", "aten::addmm", "aten::bmm", "aten::linear", "aten::matmul"}
FP8_MAX = torch.finfo(torch.float8_e4m3fn).max


def twin_of(operator):
    """Returns `f(results, args, kwargs)`, or None. An ATen operator is its own twin."""
    name, parameters = operator._schema.name, operator._schema.arguments

    def by_name(results, args, kwargs):
        values = {p.name: p.default_value for p in parameters}
        values |= dict(zip(values, args, strict=False)) | kwargs
        TWINS[name](results, SimpleNamespace(**values))

    def itself(results, args, kwargs):
        if name in PRODUCTS:
            args, kwargs = tree_map_only(
                torch.Tensor, torch.Tensor.double, (args, kwargs)
            )
        if operator._overloadname == "dtype" and name in PRODUCTS:  # CUDA's alone.
            return results[0].copy_(operator.overloadpacket(*args[:-1], **kwargs))
        values = tree_leaves(operator(*args, **kwargs))
        for result, value in zip(results, values, strict=True):
            if torch.is_tensor(result) and result.data_ptr() != value.data_ptr():
                result.copy_(value)

    return by_name if name in TWINS else itself if operator.namespace == "aten" else None


def twin(*names):
    def register(function):
        TWINS.update(dict.fromkeys(names, function))
        return function

    return register


def require_unset(args, *names):
    if used := [name for name in names if getattr(args, name) is not None]:
        raise NotImplementedError(f"the twin lacks {used}")


def to_fp8(x):
    return x.float().clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)


@twin("aten::zero_")
def zero(results, a):
    if a.self.is_contiguous():  # Without making a whole KV cache resident.
        library.mock_zero(a.self.data_ptr(), a.self.nbytes)
    else:
        a.self.zero_()


def widened(x, scales, request, groups):
    """[token, KV head, its heads, width]. FP8 is scaled by request and KV head."""
    wide = x.double().unflatten(1, (groups, -1))
    if scales is None or x.itemsize > 1:
        return wide
    return wide * scales[request][:, None, None]


def products(queries, keys):
    return torch.einsum("qghd,kgd->ghqk", queries, keys[:, :, 0]).flatten(0, 1)


def attend(out, a, table, log_sums=None):
    lens = a.cu_seqlens_k.diff() if a.seqused_k is None else a.seqused_k
    for i, (first, end) in enumerate(pairwise(a.cu_seqlens_q.tolist())):
        if end <= first or not (length := int(lens[i])):
            continue
        assert end - first <= a.max_seqlen_q and length <= a.max_seqlen_k
        if table is None:
            keys, values = (x[a.cu_seqlens_k[i] :] for x in (a.k, a.v))
        else:
            blocks = table[i, : -(-length // a.k.shape[1])].long()
            keys, values = (x[blocks].flatten(0, 1) for x in (a.k, a.v))
        queries, keys, values = (
            widened(x, getattr(a, f"{name}_descale", None), i, keys.shape[1])
            for name, x in zip(
                "qkv", (a.q[first:end], keys[:length], values[:length]), strict=True
            )
        )
        scores = products(queries, keys) * a.softmax_scale
        if (latent := getattr(a, "q_v", None)) is not None:  # MLA also scores its values.
            latent = widened(latent[first:end], None, i, keys.shape[1])
            scores += products(latent, values) * a.softmax_scale
        if a.softcap:
            scores = a.softcap * torch.tanh(scores / a.softcap)
        behind = torch.arange(length - end + first, length)[:, None] - torch.arange(
            length
        )
        if a.is_causal:
            scores.masked_fill_(behind < 0, -torch.inf)
        if a.window_size_left >= 0:
            scores.masked_fill_(behind > a.window_size_left, -torch.inf)
        if (sinks := getattr(a, "s_aux", None)) is not None:
            sinks = sinks.double()[:, None, None].expand(-1, end - first, 1)
            scores = torch.cat([scores, sinks], -1)
        if log_sums is not None and table is None:  # MLA merges a prefill's parts by it.
            log_sums[:, first:end] = scores.logsumexp(-1)
        weights = scores.softmax(-1)[..., :length].nan_to_num()
        weights = weights.unflatten(0, (keys.shape[1], -1))
        mixed = torch.einsum("ghqk,kgd->qghd", weights, values[:, :, 0])
        out[first:end] = mixed.flatten(1, 2)


def stamp(a):
    """Stands for FlashAttention 3's tile schedule, which depends on these lengths."""
    return hash((*a.seqused_k.tolist(), *a.cu_seqlens_q.tolist())) % 2**30 + 1


@twin("_vllm_fa3_C::get_scheduler_metadata")
def tile_schedule(results, a):
    """Its size follows from its layout, which a graph's kernel has fixed."""
    results[0].fill_(stamp(a) + results[0].numel())


@twin("_vllm_fa3_C::fwd")
def flash_attention_3(results, a):
    require_unset(a, "k_new")
    if (schedule := a.scheduler_metadata) is not None:
        expected = stamp(a) + schedule.numel()
        assert schedule[0] == expected, "the tile schedule is stale, or of another layout"
    attend(results[0], a, a.page_table, results[1])


@twin("_vllm_fa2_C::varlen_fwd")
def flash_attention_2(results, a):
    require_unset(a, "alibi_slopes")
    attend(results[0], a, a.block_table)


@twin("_C_cache_ops::reshape_and_cache_flash")
def write_cache(results, a):
    [tokens] = torch.where(a.slot_mapping >= 0)
    slots, size = a.slot_mapping[tokens], a.key_cache.shape[1]
    for cache, x, scale in (
        (a.key_cache, a.key, a.k_scale),
        (a.value_cache, a.value, a.v_scale),
    ):
        if a.kv_cache_dtype.startswith("fp8"):
            x = to_fp8(x / scale.view(-1, 1)).view(cache.dtype)
        cache[slots // size, slots % size] = x[tokens]


@twin("_C_cache_ops::concat_and_cache_mla")
def write_latent_cache(results, a):
    [tokens] = torch.where(a.slot_mapping >= 0)
    slots, size = a.slot_mapping[tokens], a.kv_cache.shape[1]
    a.kv_cache[slots // size, slots % size] = torch.cat([a.kv_c, a.k_pe], -1)[tokens]


@twin("_C_cache_ops::gather_and_maybe_dequant_cache")
def gather_latent_cache(results, a):
    size = a.src_cache.shape[1]
    for i, (first, end) in enumerate(pairwise(a.cu_seq_lens.tolist())):
        at = torch.arange(end - first) + (0 if a.seq_starts is None else a.seq_starts[i])
        a.dst[first:end] = a.src_cache[a.block_table[i, at // size].long(), at % size]


@twin("_C::merge_attn_states")
def merge_attention(results, a):
    """Tokens past `prefill_tokens_with_context` have no prefix."""
    merged = slice(a.prefill_tokens_with_context)
    log_sums = torch.stack([a.prefix_lse[:, merged], a.suffix_lse[:, merged]])
    prefix, suffix = log_sums.double().softmax(0).mT[..., None]
    both = prefix * a.prefix_output[merged] + suffix * a.suffix_output[merged]
    a.output.copy_(a.suffix_output)
    a.output[merged] = both


def normalised(x, a):
    """A matrix of weights has a row for each entry of the first dimension."""
    unit = torch.rms_norm(x.double(), x.shape[-1:], None, a.epsilon)
    if a.weight is None:
        return unit
    return unit * a.weight.view(-1, *[1] * (x.dim() - 2), x.shape[-1])


@twin("_C::rms_norm")
def rms_norm(results, a):
    a.result.copy_(normalised(a.input, a))


@twin("_C::fused_add_rms_norm")
def add_and_rms_norm(results, a):
    a.input.copy_(normalised(a.residual.add_(a.input), a))


@twin("_C::rotary_embedding")
def rotate(results, a):
    assert not a.rope_dim_offset and not a.inverse
    cos, sin = a.cos_sin_cache[a.positions].float()[:, None].chunk(2, -1)
    for x in (a.query, a.key)[: 1 + (a.key is not None)]:
        heads = x.view(len(a.positions), -1, a.head_size)[..., : 2 * cos.shape[-1]]
        pairs = heads.chunk(2, -1) if a.is_neox else (heads[..., ::2], heads[..., 1::2])
        first, second = (part.to(torch.float32, copy=True) for part in pairs)
        pairs[0].copy_(first * cos - second * sin)
        pairs[1].copy_(second * cos + first * sin)


@twin("_C::silu_and_mul")
def silu_and_mul(results, a):
    gate, up = a.input.float().chunk(2, -1)
    a.result.copy_(torch.nn.functional.silu(gate) * up)


@twin("_C::gelu_tanh_and_mul")
def gelu_and_mul(results, a):
    gate, up = a.input.float().chunk(2, -1)
    a.out.copy_(torch.nn.functional.gelu(gate, approximate="tanh") * up)


@twin("_C::swigluoai_and_mul")
def clamped_swiglu(results, a):
    gate, up = a.input[..., ::2].float().clamp(max=a.limit), a.input[..., 1::2].float()
    a.out.copy_(gate * torch.sigmoid(a.alpha * gate) * (up.clamp(-a.limit, a.limit) + 1))


@twin("_C::gelu_new")
def new_gelu(results, a):
    a.out.copy_(torch.nn.functional.gelu(a.input.float(), approximate="tanh"))


@twin("_C::gelu_quick")
def quick_gelu(results, a):
    a.out.copy_(a.input.float() * torch.sigmoid(1.702 * a.input.float()))


@twin("_moe_C::topk_softmax")
def choose_experts(results, a):
    scores = a.gating_output.float().softmax(-1)
    steered = scores if a.bias is None else scores + a.bias
    experts = steered.topk(a.topk_weights.shape[1]).indices
    weights = scores.gather(1, experts)
    a.topk_weights.copy_(weights / weights.sum(-1, True) if a.renormalize else weights)
    a.topk_indices.copy_(experts)
    if a.is_padding is not None:
        a.topk_indices[a.is_padding[: len(experts)]] = -1


@twin("_moe_C::grouped_topk")
def choose_experts_of_one_group(results, a):
    assert a.n_group == 1
    scores = a.scores.float().sigmoid() if a.scoring_func else a.scores.float()
    experts = (scores + a.bias).topk(a.topk).indices
    weights = scores.gather(1, experts)
    weights /= weights.sum(-1, True) if a.renormalize else 1
    results[0].copy_(weights * a.routed_scaling_factor)
    results[1].copy_(experts)
    if a.is_padding is not None:
        results[1][a.is_padding[: len(experts)]] = -1


@twin("_moe_C::moe_align_block_size")
def group_by_expert(results, a):
    require_unset(a, "maybe_expert_map", "scatter_idx")
    a.sorted_token_ids.fill_(a.topk_ids.numel())
    a.experts_ids.fill_(-1)
    block = 0
    for expert in range(a.num_experts):
        [choices] = torch.where(a.topk_ids.flatten() == expert)
        for part in choices.split(a.block_size) if len(choices) else ():
            a.sorted_token_ids[block * a.block_size :][: len(part)] = part
            a.experts_ids[block], block = expert, block + 1
    a.num_tokens_post_pad.fill_(block * a.block_size)


@twin("_moe_C::moe_sum")
def sum_experts(results, a):
    require_unset(a, "expert_map")
    used = True if a.topk_ids is None else a.topk_ids[..., None] >= 0
    a.output.copy_(a.input.double().where(torch.as_tensor(used), 0).sum(1))


@twin("_C::static_scaled_fp8_quant")
def quantise(results, a):
    a.result.copy_(to_fp8(a.input.float() / a.scale))


@twin("_C::dynamic_scaled_fp8_quant", "_C::dynamic_per_token_scaled_fp8_quant")
def measure_and_quantise(results, a):
    peaks = a.input.float().abs().view(a.scale.numel(), -1).amax(1)
    a.scale.copy_((peaks / FP8_MAX).clamp(min=1e-10).view_as(a.scale))
    quantise(results, a)


@twin("_C::cutlass_scaled_mm")
def scaled_product(results, a):
    product = (
        a.a.double() @ a.b.double() * a.a_scales.view(-1, 1) * a.b_scales.view(1, -1)
    )
    a.out.copy_(product if a.bias is None else product + a.bias)
