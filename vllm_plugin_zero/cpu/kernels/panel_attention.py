"""Attention for many query rows, each in a column of a panel.

Every sum is taken in the order of `attention`'s own loop, so a token's result is the
same in a prefill and in a decode step.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from vllm_plugin_zero.cpu.kernels.compiler import inlined
from vllm_plugin_zero.cpu.kernels.outer import (
    LEVELS,
    PANEL,
    add_weighted,
    multiply_panel,
    pack_panel,
    transpose,
)
from vllm_plugin_zero.cpu.kernels.pointers import F32, I32, I64, at, scratch
from vllm_plugin_zero.cpu.kernels.simd import store_floats
from vllm_plugin_zero.cpu.kernels.spans import SPAN, cap_scores, page_at, seen_by
from vllm_plugin_zero.cpu.kernels.vectors import (
    LANES,
    exponential,
    load_as,
    load_vector,
    splat,
    store_vector,
)

# Query rows that share one widening of a span's keys and values.
PANEL_ROWS = 4 * PANEL
# Keeps a span's widened entries in different sets of the cache.
_PADDING = 16
# Keys that are scored together, with their unfinished sums in the first cache.
_KEYS = 32
_LIMITS = 2 * PANEL


@intrinsic
def _soften_columns(
    typer: Any, scores: Any, span: Any, limits: Any, state: Any, size: Any
) -> Any:
    """Turn `LANES` columns of scores into weights under their running maxima.

    `scores` has the positions of `span`, in whole multiples of `LANES`. A column sees
    those between its entries in the two rows of `limits`. `state` is (peak, mass, the
    panel of totals with `size` rows).
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        (low, high), (peak, mass, totals) = (
            cgutils.unpack_tuple(builder, args[i]) for i in (1, 3)
        )
        floats, count = ir.VectorType(F32, LANES), builder.sub(high, low)
        nothing = floats([-np.inf] * LANES)

        def row(panel: Any, index: Any) -> Any:
            return builder.gep(panel, [builder.mul(index, I64(PANEL))])

        def read(pointer: Any) -> Any:
            return load_vector(builder, pointer, types.float32, LANES)

        first, end = (
            load_as(builder, row(args[2], I64(i)), ir.VectorType(I32, LANES))
            for i in range(2)
        )
        running = cgutils.alloca_once_value(builder, before := read(peak))
        with cgutils.for_range(builder, count) as loop:
            place = row(args[0], loop.index)
            position = builder.trunc(builder.add(low, loop.index), I32)
            position = splat(builder, position, LANES)
            seen = builder.and_(
                builder.icmp_signed(">=", position, first),
                builder.icmp_signed("<", position, end),
            )
            score, top = builder.select(seen, read(place), nothing), builder.load(running)
            store_vector(builder, score, place)
            higher = builder.fcmp_ordered(">", score, top)
            builder.store(builder.select(higher, score, top), running)
        store_vector(builder, top := builder.load(running), peak)
        # A column that has seen nothing yet must not compute -inf minus -inf.
        top = builder.select(builder.fcmp_ordered(">", top, nothing), top, floats(None))

        sums = [cgutils.alloca_once_value(builder, floats(None)) for _ in range(LANES)]
        with cgutils.for_range_slice(builder, I64(0), count, I64(LANES)) as (start, _):
            for lane, total in enumerate(sums):
                place = row(args[0], builder.add(start, I64(lane)))
                weight = exponential(builder, builder.fsub(read(place), top))
                store_vector(builder, weight, place)
                builder.store(builder.fadd(builder.load(total), weight), total)
        added = [builder.load(total) for total in sums]
        while half := len(added) // 2:
            added = [*map(builder.fadd, added[:half], added[half:])]

        fade = exponential(builder, builder.fsub(before, top))
        store_vector(builder, builder.fadd(builder.fmul(read(mass), fade), *added), mass)
        with cgutils.for_range(builder, args[4]) as loop:
            place = row(totals, loop.index)
            store_vector(builder, builder.fmul(read(place), fade), place)

    return types.void(scores, span, limits, state, types.int64), emit


@inlined
def panel_memory(rows: int, size: int) -> int:
    """The floats that `attend_panels` needs for `rows`, a multiple of `PANEL`."""
    return 2 * rows * size + SPAN * (PANEL + 2 * size + _PADDING) + LEVELS * _KEYS * PANEL


@inlined
def attend_panels(work: Any, pages: Any, count: int, shape: Any, cap: float) -> None:
    """As `attention._attend_rows`, but `total`, `peak` and `mass` need room for whole
    panels, and `size` is a multiple of `LANES`."""
    (query, total, peak, mass, memory, bounds), (group, size) = work, shape
    rows, stride = count * group, 2 * size + _PADDING
    room = -(-rows // PANEL) * PANEL
    queries, totals, scores = memory, at(memory, room * size), at(memory, 2 * room * size)
    entries, sums = at(scores, SPAN * PANEL), at(scores, SPAN * (PANEL + stride))
    limits = scratch(_LIMITS, np.int32)
    for row in range(0, rows, PANEL):
        source = at(query, row * size), size
        pack_panel(at(queries, row * size), source, rows - row, size)
    for i in range(room * size):
        totals[i] = 0
    for row in range(rows, room):
        peak[row], mass[row] = -np.inf, 0

    begin, last = seen_by(bounds, 0, count)
    for base in range(begin & -SPAN, last, SPAN):
        position, end = max(base, begin), min(base + SPAN, last)
        while position < end:
            entry, run = page_at(pages, position, end)
            for i in range(run):
                into = at(entries, (position + i - base) * stride)
                store_floats(into, at(entry, i * pages[3]), 2 * size)
            position += run
        for row in range(0, rows, PANEL):
            final = min(row + PANEL, rows) - 1
            low, high = seen_by(bounds, row // group, final // group + 1)
            low, high = max(low, base) - base, min(high, end) - base
            if low >= high:
                continue
            first, stop = low & -LANES, high + LANES - 1 & -LANES
            panel = at(queries, row * size)
            for i in range(first, stop, _KEYS):
                keys = at(entries, i * stride), 1, LANES * stride, stride
                scored = at(scores, i * PANEL), PANEL
                multiply_panel(scored, sums, keys, panel, min(_KEYS, stop - i), size)
            cap_scores(at(scores, low * PANEL), (high - low) * PANEL, cap)
            for c in range(PANEL):
                own = at(bounds, min(row + c, final) // group * 2)
                limits[c], limits[PANEL + c] = own[0] - base, own[1] - base
            results = at(totals, row * size)
            for c in range(0, PANEL, LANES):
                state = at(peak, row + c), at(mass, row + c), at(results, c)
                column = at(scores, first * PANEL + c)
                _soften_columns(column, (first, stop), at(limits, c), state, size)
            values = at(entries, low * stride + size), stride
            add_weighted(results, values, at(scores, low * PANEL), size, high - low)

    for row in range(0, rows, LANES):
        results = at(totals, row // PANEL * PANEL * size + row % PANEL)
        for i in range(0, size, LANES):
            square = at(results, i * PANEL), PANEL
            transpose((at(total, row * size + i), size), square, LANES - 1)
