"""vLLM's sampling noise, so that a seed means the same here as on a GPU.

The noise is MurmurHash3 of (seed, position, token id), turned into a Gumbel draw.
"""

import math

import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros

from vllm_plugin_zero.cpu.kernels.compiler import inlined

_WORD = 0xFFFFFFFF
_LN2 = np.float32(math.log(2))


@inlined
def times(a: int, b: int) -> np.int64:
    """The product modulo 2**64. Numba lets LLVM assume that signed ones never wrap."""
    return np.int64(np.uint64(a) * np.uint64(b))


@inlined
def _rotate_left(word: int, bits: int) -> int:
    word &= _WORD
    return (word << bits | word >> (32 - bits)) & _WORD


@inlined
def _absorb(state: int, word: int) -> int:
    scrambled = times(_rotate_left(times(word, 0xCC9E2D51), 15), 0x1B873593)
    return (_rotate_left(state ^ scrambled, 13) * 5 + 0xE6546B64) & _WORD


@inlined
def noise_stream(seed: int, position: int) -> int:
    """The hash state that all tokens at one position share."""
    return _absorb(_absorb(_absorb(0, seed), seed >> 32), position)


@inlined
def random_bits(stream: int, token: int) -> int:
    state = _absorb(stream, token) ^ 16  # The key's length in bytes.
    state = times(state ^ state >> 16, 0x85EBCA6B) & _WORD
    state = times(state ^ state >> 13, 0xC2B2AE35) & _WORD
    return state ^ state >> 16


@inlined
def gumbel(bits: int) -> np.float32:
    fraction = min((bits + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return np.float32(-math.log(-math.log1p(-fraction)))


@inlined
def gumbel_ceiling(bits: int) -> np.float32:
    """A bound on `gumbel(bits)` that needs no logarithm."""
    return np.float32(leading_zeros(np.uint32(bits)) + 1) * _LN2 + np.float32(1e-3)


@inlined
def uniform(seed: int, position: int) -> np.float32:
    """The draw that decides on a draft: Philox-4x32-10, as in Triton's `tl.rand`."""
    key_low, key_high = seed & _WORD, seed >> 32 & _WORD
    a, b, c, d = position & _WORD, position >> 32, 0, 0
    for _ in range(10):
        left, right = times(a, 0xD2511F53), times(c, 0xCD9E8D57)
        a, b = (right >> 32 ^ b ^ key_low) & _WORD, right & _WORD
        c, d = (left >> 32 ^ d ^ key_high) & _WORD, left & _WORD
        key_low, key_high = key_low + 0x9E3779B9, key_high + 0xBB67AE85
    folded = _WORD - a if a >> 31 else a
    return np.float32(max(folded, 1)) * np.float32(4.6566127342e-10)
