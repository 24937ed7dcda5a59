"""How quantised weights lie in memory.

A *strip* is as many output columns as a vector has lanes, and a *block* is 32 inputs.
One vector holds four inputs of each of a strip's columns, which is what an integer dot
product takes. So a lane is a column, and no sum crosses lanes.
"""

from typing import NamedTuple

import torch
from torch.nn.functional import pad

from vllm_plugin_zero.cpu.kernels.vectors import LANES

BLOCK = 32
# A block of activations, in int32 words: its bytes, its scale and a correction.
SCALE_WORD, CORRECTION_WORD, RECORD_WORDS = 8, 9, 10


class Packed(NamedTuple):
    """A weight is `(code - zero) * scale * column_scale`.

    With `input_scales`, each block of those is then rotated, and multiplied by them.
    """

    # [strips, blocks, ...]. uint8, or int32 for 4 bits: then a byte holds the inputs
    # i and i + 16 of a block.
    codes: torch.Tensor
    scales: torch.Tensor  # [strips, groups, LANES]
    zeros: torch.Tensor | None  # uint8, likewise. None means the middle code.
    column_scales: torch.Tensor  # float32 [strips, LANES]
    input_scales: torch.Tensor | None  # float32 [blocks * BLOCK]
    columns: int  # Of each matrix. Experts lie one after another, in whole strips.
    depth: int
    blocks: int
    groups: int
    group_shift: int  # From a block to its group.

    @property
    def bits(self) -> int:
        return 4 if self.codes.dtype == torch.int32 else 8


def pad_to(x: torch.Tensor, multiple: int, dim: int = -1) -> torch.Tensor:
    """With zeros, along a negative `dim`."""
    missing = -x.shape[dim] % multiple
    return pad(x, (0, 0) * (-dim - 1) + (0, missing)) if missing else x


def pack(
    codes: torch.Tensor,
    bits: int,
    scales: torch.Tensor,
    zeros: torch.Tensor | None = None,
    column_scales: torch.Tensor | None = None,
) -> Packed:
    """From uint8 `codes` [..., columns, depth], and the rest [..., columns, groups].

    Unless there is only one, a group must be whole blocks.
    """
    (columns, depth), groups = codes.shape[-2:], scales.shape[-1]
    blocks = -(-depth // BLOCK)
    per_group = blocks // groups
    # The kernels find a block's group by a shift.
    repeats = 1 if groups == 1 or per_group.bit_count() == 1 else per_group

    def by_strip(x: torch.Tensor) -> torch.Tensor:
        strips = pad_to(x, LANES, -2).reshape(-1, LANES, x.shape[-1])
        return torch.empty_like(strips.mT, memory_format=torch.contiguous_format).copy_(
            strips.mT
        )

    if column_scales is None:
        column_scales = torch.ones(*codes.shape[:-1], 1, dtype=torch.float32)
    codes = pad_to(codes, BLOCK).contiguous()
    if bits == 4:
        low, high = codes.unflatten(-1, (blocks, 2, -1)).unbind(-2)
        codes = low.add(high, alpha=16).flatten(-2)
    words = by_strip(codes.view(torch.int32)).unflatten(1, (blocks, -1))
    return Packed(
        words if bits == 4 else words.view(torch.uint8),
        by_strip(scales.repeat_interleave(repeats, -1)),
        None if zeros is None else by_strip(zeros.repeat_interleave(repeats, -1)),
        by_strip(column_scales.float())[:, 0],
        None,
        columns,
        depth,
        blocks,
        groups * repeats,
        (per_group // repeats - 1).bit_length(),
    )
