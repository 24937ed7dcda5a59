"""Makes the host's sequence lengths exact in the stock steps that rely on that.

For a decoding request the host only has an upper bound, which counts every token that
the steps in flight may yield. Attention reads other requests' KV if it trusts such a
bound, and it does so in two cases:

- Without speculation, vLLM expects each step to yield what was booked for it.
- Backends such as MLA decode only the batch's leading rows of one width. They send all
  later rows down their prefill path, which plans on the host.
"""

import numpy as np
from vllm.utils.gpu_sync_debug import gpu_sync_allowed
from vllm.v1.worker.gpu.model_runner import BatchReqState
from vllm.v1.worker.gpu.states import RequestState


def may_decode_as_prefill(batch: BatchReqState) -> bool:
    """Whether a decoding row comes after a prefill, or after a row of another width."""
    widths, prefills = batch.num_scheduled_tokens, batch.is_prefilling_np
    after_first_run = np.logical_or.accumulate(prefills | (widths != widths[0]))
    return bool((after_first_run & ~prefills).any())


def read_exact_lengths(states: RequestState, batch: BatchReqState) -> None:
    """Waits for the device."""
    rows = batch.idx_mapping_np[~batch.is_prefilling_np]
    with gpu_sync_allowed():
        exact = states.num_computed_tokens.gpu.cpu().numpy()
    states.num_computed_tokens_np[rows] = exact[rows]
