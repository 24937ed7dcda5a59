"""Private parts of vLLM's attention backends."""

from typing import Any

import torch
from vllm.v1.attention import selector


def rebuild_mla_decode(builder: Any, metadata: Any, width: int) -> None:
    """Plan the tiles for the lengths that are on the device now.

    FlashMLA plans in its first call with each decode object, so a recording needs a new
    object to hold that kernel.
    """
    decode, rows = metadata.decode, metadata.num_decodes
    metadata.decode = builder._build_decode(
        block_table_tensor=decode.block_table,
        seq_lens_device=decode.seq_lens,
        max_seq_len=metadata.max_seq_len,
        query_start_loc_cpu=torch.arange(rows + 1, device="cpu") * width,
        query_start_loc_device=metadata.query_start_loc[: rows + 1],
        num_decode_tokens=rows * width,
        max_query_len=width,
        dcp_tot_seq_lens_device=None,
    )


def forget_chosen_backends() -> None:
    """So that vLLM asks the platform again."""
    selector._cached_get_attn_backend.cache_clear()
