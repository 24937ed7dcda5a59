"""Matrix products of any size, out of register tiles.

A matrix is passed as (pointer, row stride). Results are float32.
"""

from typing import Any

from vllm_plugin_zero.cpu.kernels.compiler import inlined
from vllm_plugin_zero.cpu.kernels.pointers import at, load
from vllm_plugin_zero.cpu.kernels.simd import dot_tile, weighted_tile
from vllm_plugin_zero.cpu.kernels.vectors import LANES


@inlined
def part(matrix: Any, row: int, column: int) -> Any:
    return at(matrix[0], row * matrix[1] + column), matrix[1]


@inlined
def _no_rows(out: Any, a: Any, b: Any, rows: int, columns: int, depth: int) -> None:
    pass


def _dot_strips(height: int, width: int, reach: int, lead: int, lower: Any) -> Any:
    wide, narrow = dot_tile(height, width, reach, lead), dot_tile(height, 1, 0)

    @inlined
    def strips(out: Any, a: Any, bs: Any, rows: int, columns: int, depth: int) -> None:
        done, whole = rows - rows % height, columns - columns % width
        b, ahead, rate = bs  # Prefetch `rate` 256ths of a value for each multiply-add.
        pace = height * width * LANES * rate >> 8
        for r in range(0, done, height):
            left = part(a, r, 0)
            for c in range(0, whole, width):
                coming = at(ahead, (r * columns + c * height) * depth * rate >> 8), pace
                wide(part(out, r, c), left, part(b, c, 0), coming, depth)
            for c in range(whole, columns):
                narrow(part(out, r, c), left, part(b, c, 0), (ahead, pace), depth)
        bs = b, at(ahead, done * columns * depth * rate >> 8), rate
        lower(part(out, done, 0), part(a, done, 0), bs, rows - done, columns, depth)

    return strips


def dot_products(widths: list[int], reach: int = 0, lead: int = 0) -> Any:
    """Build `f(out, a, b, ahead, rows, columns, depth)`, which sets `out = a @ b.T`.

    `widths` gives the tile's columns for 1, 2, ... rows. A tile's sums, its shorter
    side and one more vector must fit the registers. From the pointer `ahead` on,
    `reach` times the size of `b` is prefetched, evenly over the work, so that memory
    stays busy while later rows reuse `b`. With `lead`, each row of `b` is instead
    prefetched that many values ahead of its use.
    """
    strips = _no_rows
    for height, width in enumerate(widths, 1):
        strips = _dot_strips(height, width, reach, lead, strips)

    @inlined
    def multiply(
        out: Any, a: Any, b: Any, ahead: Any, rows: int, columns: int, depth: int
    ) -> None:
        strips(out, a, (b, ahead, (reach << 8) // rows), rows, columns, depth & -LANES)
        for k in range(depth & -LANES, depth):
            for r in range(rows):
                for c in range(columns):
                    term = load(a[0], r * a[1] + k) * load(b[0], c * b[1] + k)
                    out[0][r * out[1] + c] += term

    return multiply


def _weighted_strips(height: int, lower: Any) -> Any:
    wide, narrow = weighted_tile(height, 4), weighted_tile(height, 1)

    @inlined
    def strips(out: Any, a: Any, b: Any, rows: int, columns: int, depth: int) -> None:
        """`out += a @ b`, in whole vectors. Each sum runs through the depth in order."""
        done, whole = rows - rows % height, columns & -4 * LANES
        for c in range(0, whole, 4 * LANES):
            for r in range(0, done, height):
                wide(part(out, r, c), part(a, r, 0), part(b, 0, c), depth)
        for c in range(whole, columns, LANES):
            for r in range(0, done, height):
                narrow(part(out, r, c), part(a, r, 0), part(b, 0, c), depth)
        lower(part(out, done, 0), part(a, done, 0), b, rows - done, columns, depth)

    return strips


add_product = _no_rows
for _height in (1, 2, 3, 6) if LANES == 16 else (1, 2, 3):
    add_product = _weighted_strips(_height, add_product)
