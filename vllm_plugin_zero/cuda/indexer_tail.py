"""Keeps vLLM's graph of later drafts from writing into another request's cache.

GLM-5-Next's indexer has a small ring of recent keys for each request. That graph takes
the ring's block from a buffer which only a `build` fills, and replays without one. After
capture the buffer names no block. After a round, or a step without graphs, it names a
block that may since have gone to another request.
"""

from typing import Any

import torch
from vllm.v1.attention.backends.mla.indexer import KpoolTailMetadataBuilder

from vllm_plugin_zero.hijack import Original, patches


@patches(KpoolTailMetadataBuilder, "update_draft_decode_metadata")
def _write_no_tail(original: Original, self: Any, metadata: Any) -> None:
    if torch.cuda.is_current_stream_capturing():
        metadata.slot_mapping.fill_(-1)
    original(self, metadata)
