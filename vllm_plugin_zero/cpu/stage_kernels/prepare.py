"""Numba kernels for `stages/core/forward.py`."""

from vllm_plugin_zero.cpu.kernels.launch import kernel
from vllm_plugin_zero.cpu.kernels.pointers import Pointer, at
from vllm_plugin_zero.executor.buffers import Batch, ModelInputs, RequestTensors


@kernel
def prepare(
    start: int,
    stop: int,
    batch: Batch,
    requests: RequestTensors,
    done: Pointer,
    inputs: ModelInputs,
    width: int,
) -> None:
    inputs.query_start_loc[0] = 0
    for i in range(start, stop):
        row = max(batch.members[i], 0)
        live = batch.members[i] >= 0 and done[row] == 0
        first = requests.num_computed[row] if live else 0
        batch.rows[i], batch.live_rows[i] = row, row if live else -1
        inputs.seq_lens[i], inputs.query_start_loc[i + 1] = first + width, (i + 1) * width
        drafts = at(requests.draft_tokens, row * requests.num_drafts)
        for j in range(width):
            token, place = 0, i * width + j
            if live:
                token = drafts[j - 1] if j else requests.last_sampled[row]
            batch.candidates[place], inputs.input_ids[place] = token, max(token, 0)
            batch.token_rows[place], batch.token_steps[place] = row, j
            inputs.positions[place], inputs.is_padding[place] = first + j, not live
