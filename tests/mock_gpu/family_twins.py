"""Twins of the kernels that only sparse attention, Kimi or Muse Spark use."""

from itertools import pairwise
from types import SimpleNamespace

import torch

from tests.mock_gpu.twins import require_unset, rotate, twin, write_cache


def write_best(out, logits, starts, ends):
    """Each row's best columns, counted from its start, and then -1."""
    out.fill_(-1)
    for row, (start, end) in enumerate(zip(starts, ends, strict=True)):
        best = logits[row, start : max(end, start)].argsort(descending=True, stable=True)
        out[row, : len(best)] = best[: out.shape[1]].sort().values


@twin("_C::cooperative_topk", "_C::persistent_topk")
def best_in_each_row(results, a):
    lengths = a.lengths.flatten().tolist()[: len(a.logits)]
    write_best(a.output, a.logits, [0] * len(lengths), lengths)


@twin("_C::top_k_per_row_decode")
def best_for_decoding(results, a):
    ends = a.seq_lens
    if ends.numel() < a.numRows:
        ends = ends.view(-1, 1) + torch.arange(1 - a.next_n, 1)
    write_best(a.indices, a.logits, [0] * a.numRows, ends.flatten().tolist())


@twin("_C::top_k_per_row_prefill")
def best_for_prompts(results, a):
    write_best(a.indices, a.logits, a.rowStarts.tolist(), a.rowEnds.tolist())


def write_latents(cache, a):
    require_unset(a, "position_ids")
    [tokens] = torch.where(a.slot_mapping >= 0)
    slots, size = a.slot_mapping[tokens], a.cache_block_size
    cache[slots // size, slots % size] = torch.cat([a.kv_c_normed, a.k_pe], -1)[tokens]


@twin("_C::fused_kimi_k3_mla_decode_q_concat_kv_cache_insert")
def join_query_and_write_latents(results, a):
    a.mqa_q.copy_(torch.cat([a.ql_nope, a.q_pe], -1))
    write_latents(a.k_cache, a)


@twin("_C::fused_kimi_k3_mla_kv_concat")
def join_key(results, a):
    shared = a.k_pe[:, None].expand(-1, a.k_nope.shape[1], -1)
    a.k_out.copy_(torch.cat([a.k_nope, shared], -1))


@twin("_C::fused_kimi_k3_mla_key_concat_kv_cache_insert")
def join_key_and_write_latents(results, a):
    join_key(results, a)
    write_latents(a.k_cache, a)


@twin("_C::fused_muse_spark_qknorm_rope_kv_insert")
def normalise_rotate_and_write(results, a):
    require_unset(a, "q_fp8_out", "q_weight")
    heads = a.qkv.view(len(a.qkv), -1, a.head_dim)
    both = heads[:, : a.num_heads + a.num_kv_heads]
    both.copy_(torch.rms_norm(both.double(), [a.head_dim], None, a.eps))
    if a.cos_sin_cache is not None:
        plain = {"key": None, "is_neox": False, "rope_dim_offset": 0, "inverse": False}
        rotate((), SimpleNamespace(**vars(a), **plain, query=both, head_size=a.head_dim))
    if a.kv_cache is not None:
        a.key, a.value = heads[:, a.num_heads :].split(a.num_kv_heads, 1)[:2]
        a.key_cache, a.value_cache = a.kv_cache.transpose(1, 2).chunk(2, -1)
        write_cache((), a)


@twin("_C::muse_spark_mul_tanh_soft_cap")
def soft_cap(results, a):
    scaled = a.input.float() * a.multiplier
    a.out.copy_(a.soft_cap_temp * torch.tanh(scaled / a.soft_cap_temp))


@twin("_C::dsv3_fused_a_gemm")
def product(results, a):
    a.output.copy_(a.mat_a.double() @ a.mat_b.double())


@twin("_C::silu_and_mul_with_clamp")
def clamped_silu_and_mul(results, a):
    gate, up = a.input.float().chunk(2, -1)
    gate, up = gate.clamp(max=a.limit), up.clamp(-a.limit, a.limit)
    a.result.copy_(gate * torch.sigmoid(a.alpha * gate) * (up + a.beta))


@twin("_C_cache_ops::cp_gather_indexer_k_quant_cache")
def gather_index_keys(results, a):
    """A page has all its keys, and then their scales."""
    slots, size = a.kv_cache.shape[1], a.dst_k.shape[1]
    for table, (start, end) in zip(
        a.block_table, pairwise(a.cu_seq_lens.tolist()), strict=True
    ):
        pages = a.kv_cache[table[: -(-(end - start) // slots)].long()].flatten(1)
        keys, scales = pages.tensor_split([slots * size], 1)
        for out, part in ((a.dst_k, keys), (a.dst_scale, scales)):
            out = out.view(torch.uint8)
            out[start:end] = part.reshape(-1, out.shape[1])[: end - start]
