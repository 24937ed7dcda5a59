"""A register tile of integer dot products, in the best instructions that the host has.

Within a block the sums are exact integers, and blocks are added in order. So a row's
result does not depend on its neighbours or on the tile.
"""

from functools import cache, reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from vllm_plugin_zero.cpu.kernels.pointers import F32, I16, I32, I64, narrow
from vllm_plugin_zero.cpu.kernels.quantized.layout import (
    BLOCK,
    CORRECTION_WORD,
    RECORD_WORDS,
    SCALE_WORD,
    Packed,
)
from vllm_plugin_zero.cpu.kernels.vectors import (
    FEATURES,
    LANES,
    call,
    load_as,
    load_vector,
    multiply_add,
    prefetch,
    shuffle,
    splat,
    store_vector,
)

I8 = ir.IntType(8)
_FLOATS, _WORDS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
_HALVES, _BYTES = ir.VectorType(I16, 2 * LANES), ir.VectorType(I8, 4 * LANES)
_QUADS = BLOCK // 4
_HAS_VNNI = "avx512vnni" in FEATURES or (LANES == 8 and "avxvnni" in FEATURES)
# The instructions that multiply pairs of bytes, and then pairs of 16-bit sums.
_PAIRWISE: tuple[str, ...] = {
    (16, True): ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"),
    (8, True): ("avx2.pmadd.ub.sw", "avx2.pmadd.wd"),
}.get((LANES, ("avx512bw" if LANES == 16 else "avx2") in FEATURES), ())


def _nibble(builder: Any, words: Any, high: int) -> Any:
    return builder.and_(builder.lshr(words, _WORDS(4 * high)), _WORDS(0x0F0F0F0F))


class _Dot:
    """In each lane, sums products of four unsigned codes and four signed activations."""

    def __init__(self, builder: Any, start: Any, bits: int) -> None:
        self.builder, self._total, self._bits = builder, start, bits

    def add(self, codes: Any, activations: Any) -> None:
        builder, wide = self.builder, ir.VectorType(I32, 4 * LANES)
        products = builder.mul(
            builder.zext(builder.bitcast(codes, _BYTES), wide),
            builder.sext(builder.bitcast(activations, _BYTES), wide),
        )
        lanes = (list(range(i, 4 * LANES, 4)) for i in range(4))
        terms = (shuffle(builder, products, products, each) for each in lanes)
        self._total = reduce(builder.add, terms, self._total)

    def total(self) -> Any:
        return self._total


class _VnniDot(_Dot):
    def add(self, codes: Any, activations: Any) -> None:
        name = f"x86.avx512.vpdpbusd.{32 * LANES}"
        self._total = call(self.builder, name, _WORDS, self._total, codes, activations)


class _PairwiseDot(_Dot):
    """Its 16-bit sums hold a whole block of 4-bit codes, so 8 bits go in two halves."""

    def __init__(self, builder: Any, start: Any, bits: int) -> None:
        super().__init__(builder, start, bits)
        self._sums = [_HALVES(None)] * (bits // 4)

    def add(self, codes: Any, activations: Any) -> None:
        builder = self.builder
        for high, known in enumerate(self._sums):
            half = codes if self._bits == 4 else _nibble(builder, codes, high)
            operands = (builder.bitcast(v, _BYTES) for v in (half, activations))
            pairs = call(builder, f"x86.{_PAIRWISE[0]}", _HALVES, *operands)
            self._sums[high] = builder.add(known, pairs)

    def total(self) -> Any:
        terms = (
            call(self.builder, f"x86.{_PAIRWISE[1]}", _WORDS, sums, _HALVES(16**high))
            for high, sums in enumerate(self._sums)
        )
        return reduce(self.builder.add, terms, self._total)


_BEST_DOT = _VnniDot if _HAS_VNNI else _PairwiseDot if _PAIRWISE else _Dot


def _bits(weight: Any) -> int:
    return 4 if weight[0].dtype == types.int32 else 8


@intrinsic
def block_bytes(typer: Any, weight: Any) -> Any:
    """Of the codes of one strip and block."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return I64(LANES * BLOCK * _bits(weight) // 8)

    return types.int64(weight), emit


def integer_tile(height: int, width: int) -> Any:
    """Build `f(out, records, weight, bias, strips, ahead)`, for a tile of the product.

    `out` is (pointer, row stride). `strips` is (first, distance), and picks `width` of
    them. The columns of `out` and `bias` count from strip 0. With `ahead` as (offset,
    pace), block i prefetches `offset + i * pace` bytes past the start of each strip.
    """

    @intrinsic
    def tile(
        typer: Any,
        out: Any,
        records: Any,
        weight: Any,
        bias: Any,
        strips: Any,
        ahead: Any,
    ) -> Any:
        kinds, bits = dict(zip(Packed._fields, weight, strict=True)), _bits(weight)
        size, vectors = LANES * BLOCK * bits // 8, _QUADS * bits // 8

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            def at(pointer: Any, *terms: tuple[Any, ...]) -> Any:
                """The pointer, plus a sum of products."""
                for term in terms:
                    factors = (I64(f) if isinstance(f, int) else f for f in term)
                    pointer = builder.gep(pointer, [reduce(builder.mul, factors)])
                return pointer

            result, fields, (first, apart), (offset, pace) = (
                cgutils.unpack_tuple(builder, args[i]) for i in (0, 2, 4, 5)
            )
            w = Packed(*fields)
            chosen = [
                builder.add(first, builder.mul(apart, I64(c))) for c in range(width)
            ]
            codes = builder.bitcast(w.codes, I8.as_pointer())
            starts = [at(codes, (strip, w.blocks, size)) for strip in chosen]
            cells = [(r, c) for r in range(height) for c in range(width)]
            sums = {
                cell: cgutils.alloca_once_value(builder, _FLOATS(None)) for cell in cells
            }

            with cgutils.for_range(builder, w.blocks) as loop:
                block, group = loop.index, builder.lshr(loop.index, w.group_shift)
                for start in starts:
                    for line in range(0, size, 64):
                        prefetch(builder, at(start, (offset,), (block, pace), (line,)))

                @cache
                def word(r: int, index: int) -> Any:
                    place = (r, w.blocks, RECORD_WORDS), (block, RECORD_WORDS), (index,)
                    return splat(builder, builder.load(at(args[1], *place)), LANES)

                def of_group(pointer: Any, c: int) -> Any:
                    return at(pointer, (chosen[c], w.groups, LANES), (group, LANES))

                def correction(r: int, c: int) -> Any:
                    if kinds["zeros"].dtype != types.uint8:  # None
                        return word(r, CORRECTION_WORD)
                    zeros = load_as(
                        builder, of_group(w.zeros, c), ir.VectorType(I8, LANES)
                    )
                    return builder.mul(
                        builder.zext(zeros, _WORDS), word(r, CORRECTION_WORD)
                    )

                dots = {
                    cell: _BEST_DOT(builder, correction(*cell), bits) for cell in cells
                }
                for vector in range(vectors):
                    place = (block, size), (vector, 4 * LANES)
                    stored = [load_as(builder, at(s, *place), _WORDS) for s in starts]
                    for high in range(8 // bits):
                        quads = [
                            _nibble(builder, v, high) if bits == 4 else v for v in stored
                        ]
                        for r, c in cells:
                            dots[r, c].add(quads[c], word(r, vector + high * vectors))
                for r, c in cells:
                    stored_as = kinds["scales"].dtype
                    scales = load_vector(builder, of_group(w.scales, c), stored_as, LANES)
                    scaled = builder.fmul(
                        builder.sitofp(dots[r, c].total(), _FLOATS),
                        builder.bitcast(word(r, SCALE_WORD), _FLOATS),
                    )
                    multiply_add(builder, scaled, scales, sums[r, c])

            for c, strip in enumerate(chosen):
                place = at(w.column_scales, (strip, LANES))
                scales = load_vector(builder, place, types.float32, LANES)
                offsets = cgutils.alloca_once_value(builder, _FLOATS(None))
                with builder.if_then(cgutils.is_not_null(builder, args[3])):
                    place = at(args[3], (strip, LANES))
                    builder.store(load_vector(builder, place, bias.dtype, LANES), offsets)
                for r in range(height):
                    scaled = builder.fmul(builder.load(sums[r, c]), scales)
                    total = builder.fadd(scaled, builder.load(offsets))
                    place = at(result[0], (r, result[1]), (strip, LANES))
                    store_vector(builder, narrow(builder, total, out[0].dtype), place)

        return types.void(out, records, weight, bias, strips, ahead), emit

    return tile
