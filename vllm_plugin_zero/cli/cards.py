"""The GPUs that the doctor can judge for without having one."""

from typing import NamedTuple


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    gigabytes: int
    # The attention backends that vLLM picks by default.
    attention: str
    mla: str


CARDS = {
    "a100": Card("NVIDIA A100-SXM4-80GB", (8, 0), 80, "FLASH_ATTN", "TRITON_MLA"),
    "h100": Card("NVIDIA H100 80GB HBM3", (9, 0), 80, "FLASH_ATTN", "FLASH_ATTN_MLA"),
    "b200": Card("NVIDIA B200", (10, 0), 180, "FLASHINFER", "FLASHINFER_MLA"),
}
