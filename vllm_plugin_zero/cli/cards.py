"""The GPUs that the doctor can judge for."""

from typing import NamedTuple


class Card(NamedTuple):
    name: str
    major: int  # Of its compute capability.
    memory: int  # In bytes.

    def default_attention(self, mla: bool, fp8_cache: bool) -> str:
        """The backend that vLLM picks."""
        if self.major == 10:
            return "FLASHINFER_MLA" if mla else "FLASHINFER"
        if mla:
            return "FLASH_ATTN_MLA" if self.major == 9 else "TRITON_MLA"
        return "FLASHINFER" if fp8_cache and self.major != 9 else "FLASH_ATTN"


CARDS = {
    "a100": Card("an A100 with 80 GB", 8, 80 << 30),
    "h100": Card("an H100 with 80 GB", 9, 80 << 30),
    "b200": Card("a B200", 10, 180 << 30),
}
