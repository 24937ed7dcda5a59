"""Marlin's kernels, on the layout that vLLM's own tests take as the reference."""

import torch
from vllm.model_executor.layers.quantization.utils import marlin_utils
from vllm.model_executor.layers.quantization.utils import marlin_utils_test as reference
from vllm.scalar_type import scalar_types

from tests.mock_gpu.twins import twin

_SHIFTS = torch.arange(0, 32, 4)


def restored(permuted, permute, *shape):
    places = permute(torch.arange(permuted.numel()).view(shape))
    return permuted.flatten()[places.flatten().argsort()].view(shape)


@twin("_C::gptq_marlin_repack")
def repack(results, a):
    assert a.num_bits == 4
    codes = (a.b_q_weight[:, None] >> _SHIFTS[:, None] & 15).flatten(0, 1)
    order = reference.get_weight_perm(4)
    results[0].copy_(reference.marlin_weights(codes, a.size_k, a.size_n, 4, order))


@twin("_C::marlin_gemm")
def product(results, a):
    assert a.b_type_id == scalar_types.uint4b8.id
    k, n, groups = a.size_k, a.size_n, len(a.b_scales)

    def permute_codes(x):
        return reference.marlin_permute_weights(x, k, n, reference.get_weight_perm(4))

    def permute_scales(x):
        return marlin_utils.marlin_permute_scales(x, k, n, k // groups)

    codes = restored(a.b_q_weight[..., None] >> _SHIFTS & 15, permute_codes, k, n) - 8
    scales = restored(a.b_scales, permute_scales, groups, n).double()
    weight = (codes.view(groups, -1, n) * scales[:, None]).view(k, n)
    results[0].copy_(a.a.double() @ weight)
