"""Ways round the kernels that CuTe DSL, TileLang, FlashInfer and DeepGEMM compile.

The mock cannot load those. Where vLLM has another kernel for the job, it takes that.
DeepGEMM's scores for sparse attention get twins of their Python functions.
"""

from contextlib import ExitStack, contextmanager
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import patch

import torch

from tests import mock_gpu


def _never(*args, **kwargs):
    return False


def _plain_router(gate, x):
    logits = (x.float() @ gate.weight.float().T).to(gate.out_dtype or x.dtype)
    return (logits, None) if gate.return_bias else logits


def _delta_rule_in_triton(*args, enable_pdl=False, **kwargs):
    layer = import_module("vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn")
    return layer.fused_gdn_decode_post_conv_mtp_triton(*args, **kwargs)


def _scores(queries, weights, keys, scales):
    products = torch.einsum("hd,nd->hn", queries.double(), keys.double()).relu()
    return weights.double() @ products * scales


def _stamp(lengths):
    return hash(tuple(lengths.flatten().tolist())) % 2**30


def _launch(twin, out, *arguments):
    from tests.mock_gpu.dispatch import submit

    submit(twin.__name__, twin, out, *arguments)
    return out


def _schedule(lengths, block_size, slots):
    def stamp(out, lengths):
        out.fill_(_stamp(lengths))

    return _launch(stamp, lengths.new_empty(slots + 1, 2), lengths)


def _prompt_scores(q, kv, weights, starts, ends, longest, logits_dtype):
    def score(out, queries, keys, scales, weights, starts, ends):
        for i, own in enumerate(map(slice, starts.tolist(), ends.tolist())):
            row = _scores(queries[i], weights[i], keys[own], scales[own])
            out[i, : len(row)] = row

    out = weights.new_empty(len(weights), longest, dtype=logits_dtype)
    return _launch(score, out, q[0], *kv, weights, starts, ends)


def _paged_scores(q, cache, weights, lengths, table, schedule, longest, logits_dtype):
    def score(out, queries, cache, weights, lengths, table, schedule):
        assert schedule[0, 0] == _stamp(lengths), "the indexer's schedule is stale"
        (_, width, _, size), slots = queries.shape, cache.shape[1]
        for i, length in enumerate(lengths.flatten().tolist()):
            # A page has all its keys, and then their scales.
            pages = cache[table[i // width, : -(-length // slots)].long()].flatten(1)
            keys = pages[:, : slots * size].view(queries.dtype).reshape(-1, size)
            scales = pages[:, slots * size :].contiguous().view(torch.float32).flatten()
            query = queries[i // width, i % width]
            out[i, :length] = _scores(query, weights[i], keys, scales)[:length]

    out = weights.new_empty(lengths.numel(), longest, dtype=logits_dtype)
    return _launch(score, out, q[0], cache, weights, lengths, table, schedule)


def _replacements():
    yield "models.qwen3_5.nvidia.model", "has_flashinfer", _never
    mixing = "models.qwen4_exp.nvidia.hyperconnection"
    yield mixing, "MAX_FUSED_M", 0
    yield mixing, "hc_up_gate_mix_small_m_supported", _never
    layers = "model_executor.layers"
    yield f"{layers}.fused_moe.router.gate_linear.GateLinear", "forward", _plain_router
    yield "model_executor.warmup.kernel_warmup", "_warmup_ll_bf16_router_gemm", _never
    delta = f"{layers}.mamba.gdn.qwen_gdn_linear_attn"
    yield delta, "gdn_prefill_conv_supported", _never
    yield "_custom_ops", "fused_gdn_decode_post_conv_mtp", _delta_rule_in_triton
    for name in ("MHCPreOp", "MHCPostOp", "MHCFusedPostPreOp"):
        operation = getattr(import_module(f"vllm.{layers}.mhc"), name)
        yield f"{layers}.mhc.{name}", "forward_cuda", operation.forward_native
    yield "utils.deep_gemm", "_lazy_init", _never
    yield (
        "utils.deep_gemm",
        "_import_deep_gemm",
        lambda: SimpleNamespace(get_num_sms=lambda: 2),
    )
    yield "utils.deep_gemm", "_get_paged_mqa_logits_metadata_impl", _schedule
    yield "utils.deep_gemm", "_fp8_fp4_mqa_logits_impl", _prompt_scores
    yield "utils.deep_gemm", "_fp8_fp4_paged_mqa_logits_impl", _paged_scores


@contextmanager
def detours():
    """Does nothing on a real GPU or the CPU."""
    with ExitStack() as stack:
        for module, name, value in _replacements() if mock_gpu.is_active() else ():
            stack.enter_context(patch(f"vllm.{module}.{name}", value))
        yield
