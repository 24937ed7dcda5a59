"""Stand-ins for the n-gram lookup.

vLLM scores a history block by block. One pass does it here, so a row's best score
goes in its first block and the others stay 0.
"""

from vllm_plugin_zero.cpu.kernels.pointers import Pointer, at
from vllm_plugin_zero.cpu.kernels.repeats import longest_repeat
from vllm_plugin_zero.cpu.stand_ins.adapter import replaces_kernel


@replaces_kernel()
def scan_for_ngram(
    start: int,
    stop: int,
    token_ids_ptr: Pointer,
    token_ids_stride: int,
    idx_mapping_ptr: Pointer,
    total_len_ptr: Pointer,
    num_sampled_ptr: Pointer,
    scratch_ptr: Pointer,
    scratch_stride: int,
    L: int,
    MIN_N: int,
    MAX_N: int,
) -> None:
    for i in range(start, stop):
        row = idx_mapping_ptr[i]
        count = total_len_ptr[row] if num_sampled_ptr[i] > 0 else 0
        length, end = longest_repeat(
            at(token_ids_ptr, row * token_ids_stride), count, MAX_N
        )
        score = length * (L + 1) + end - length + 1
        scratch_ptr[i * scratch_stride] = score if length >= MIN_N else 0


@replaces_kernel(ignored="num_sampled_ptr N_BLOCKS")
def propose_ngram(
    start: int,
    stop: int,
    token_ids_ptr: Pointer,
    token_ids_stride: int,
    idx_mapping_ptr: Pointer,
    total_len_ptr: Pointer,
    last_sampled_ptr: Pointer,
    scratch_ptr: Pointer,
    scratch_stride: int,
    drafts_ptr: Pointer,
    L: int,
    K: int,
) -> None:
    for i in range(start, stop):
        row, score = idx_mapping_ptr[i], scratch_ptr[i * scratch_stride]
        length, position = divmod(score - 1, L + 1)
        for j in range(K):
            source = position + length + j
            if score > 0 and source < total_len_ptr[row]:
                drafts_ptr[i * K + j] = token_ids_ptr[row * token_ids_stride + source]
            else:
                drafts_ptr[i * K + j] = last_sampled_ptr[row]
