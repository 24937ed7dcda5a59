"""Linear layers and embeddings whose weights are packed."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from vllm_plugin_zero.cpu.kernels.compiler import inlined
from vllm_plugin_zero.cpu.kernels.launch import kernel
from vllm_plugin_zero.cpu.kernels.pointers import (
    Pointer,
    address_of,
    at,
    load,
    pointer_to,
    scratch,
    store,
)
from vllm_plugin_zero.cpu.kernels.quantized.layout import (
    BLOCK,
    RECORD_WORDS,
    Packed,
    pad_to,
)
from vllm_plugin_zero.cpu.kernels.quantized.rounding import rotate, round_activations
from vllm_plugin_zero.cpu.kernels.quantized.tile import block_bytes, integer_tile
from vllm_plugin_zero.cpu.kernels.results import new_result
from vllm_plugin_zero.cpu.kernels.vectors import LANES

# A register tile's strips, for 1, 2, 3 and 4 rows. AVX-512 has twice the registers, and
# keeps up with memory on one strip, which it then reads fastest.
_TILE_WIDTHS = (1, 2, 2, 2) if LANES == 16 else (2, 2, 1, 1)
_TILE_ROWS = len(_TILE_WIDTHS)
# A panel's weights stay in cache for all its rows.
_PANEL_ROWS, PANEL_STRIPS = 64, 4
_LEAD_BYTES = 2048


def _sweeper(height: int, lower: Any) -> Any:
    width = _TILE_WIDTHS[height - 1]
    wide, single = integer_tile(height, width), integer_tile(height, 1)

    @inlined
    def sweep(
        out: Any, x: Any, weight: Any, bias: Any, rows: int, span: Any, ahead: Any
    ) -> None:
        """A tile takes its strips from equal parts of the span, to read long streams."""
        if height > 1 and rows < height:
            lower(out, x, weight, bias, rows, span, ahead)
            return
        apart = (span[1] - span[0]) // width
        for strip in range(span[0], span[0] + apart):
            wide(out, x, weight, bias, (strip, apart), ahead)
        for strip in range(span[0] + apart * width, span[1]):
            single(out, x, weight, bias, (strip, apart), ahead)

    return sweep


@inlined
def _sweep(
    out: Any, x: Any, weight: Any, bias: Any, rows: int, span: Any, ahead: Any
) -> None:
    pass


for _height in range(1, _TILE_ROWS + 1):
    _sweep = _sweeper(_height, _sweep)


@inlined
def multiply_strips(
    out: Any, records: Pointer, weight: Packed, bias: Pointer, rows: int, span: Any
) -> None:
    """The product's columns for the strips in `span`. `out` is (pointer, row stride)."""
    streaming, strip_bytes = rows <= _TILE_ROWS, weight.blocks * block_bytes(weight)
    step = span[1] - span[0] if streaming else PANEL_STRIPS
    # Each pass over a panel prefetches its share of the next one.
    pace = block_bytes(weight) * _TILE_ROWS // max(rows, _TILE_ROWS)
    for strip in range(span[0], span[1], step):
        for row in range(0, rows, _TILE_ROWS):
            offset = strip_bytes * PANEL_STRIPS + strip_bytes * row // rows
            _sweep(
                (at(out[0], row * out[1]), out[1]),
                at(records, row * weight.blocks * RECORD_WORDS),
                weight,
                bias,
                rows - row,
                (strip, min(strip + step, span[1])),
                (_LEAD_BYTES if streaming else offset, pace),
            )


@kernel
def _multiply(
    start: int,
    stop: int,
    out: Pointer,
    records: Pointer,
    weight: Packed,
    bias: Pointer,
    rows: int,
    strips: int,
) -> None:
    """An item is one panel of the output."""
    across, item, stride = -(-strips // PANEL_STRIPS), start, strips * LANES
    while item < stop:
        row, panel = item // across * _PANEL_ROWS, item % across
        count = min(stop - item, across - panel)
        multiply_strips(
            (at(out, row * stride), stride),
            at(records, row * weight.blocks * RECORD_WORDS),
            weight,
            bias,
            min(_PANEL_ROWS, rows - row),
            (panel * PANEL_STRIPS, min((panel + count) * PANEL_STRIPS, strips)),
        )
        item += count


def in_whole_strips(
    multiply: Callable[..., None],
    x: torch.Tensor,
    weight: Packed,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
) -> torch.Tensor:
    """Call `multiply(out, records, bias, strips)`, and drop the columns of padding."""
    records, strips = round_activations(x, weight), -(-weight.columns // LANES)
    out = new_result((*x.shape[:-1], strips * LANES), dtype)
    multiply(out, records, None if bias is None else pad_to(bias, LANES), strips)
    return out[..., : weight.columns].contiguous() if weight.columns % LANES else out


def packed_linear(
    x: torch.Tensor,
    weight: Packed,
    bias: torch.Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """`torch.nn.functional.linear`, with the result in `dtype`, or else that of `x`."""

    def multiply(
        out: torch.Tensor, records: torch.Tensor, bias: Any, strips: int
    ) -> None:
        rows = len(records)
        items = -(-rows // _PANEL_ROWS) * -(-strips // PANEL_STRIPS)
        cost = min(rows, _PANEL_ROWS) * PANEL_STRIPS * LANES * weight.depth // 2
        _multiply[items, cost](out, records, weight, bias, rows, strips)

    return in_whole_strips(multiply, x, weight, bias, dtype or x.dtype)


@kernel
def _embed(start: int, stop: int, out: Pointer, ids: Pointer, weight: Packed) -> None:
    values, size = scratch(BLOCK, np.float32), block_bytes(weight)
    codes, nibbles = pointer_to(address_of(weight.codes), np.uint8), size < LANES * BLOCK
    for row in range(start, stop):
        # An empty draft slot holds -1; its row is never used.
        column = min(max(ids[row], 0), weight.columns - 1)
        strip, lane = divmod(column, LANES)
        for block in range(weight.blocks):
            source = at(codes, (strip * weight.blocks + block) * size + 4 * lane)
            scale = load(weight.scales, (strip * weight.groups + block) * LANES + lane)
            for i in range(BLOCK):
                byte = np.int64(source[i // 4 * 4 * LANES % size + i % 4])
                level = (byte >> i // 16 * 4 & 15) - 8 if nibbles else byte - 128
                values[i] = level * scale * weight.column_scales[column]
            rotate(values, values)
            for i in range(min(BLOCK, weight.depth - block * BLOCK)):
                place = block * BLOCK + i
                value = values[i] * load(weight.input_scales, place)
                store(out, row * weight.depth + place, value)


def packed_embed(ids: torch.Tensor, table: Packed, dtype: torch.dtype) -> torch.Tensor:
    """Rows of a table that `rounding.quantize` made."""
    out = torch.empty((*ids.shape, table.depth), dtype=dtype)
    _embed[ids.numel(), 32 * table.depth](out, ids.contiguous(), table)
    return out
