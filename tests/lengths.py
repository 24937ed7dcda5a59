"""Checks the host's sequence lengths against the device's, in every stock step."""

from types import SimpleNamespace

import numpy as np
import torch
from vllm.v1.attention.backends.utils import split_decodes_and_prefills


def first_prefill(batch, widest_decode):
    """As the strictest of vLLM's attention backends would split the batch."""
    rows = batch.num_reqs
    metadata = SimpleNamespace(
        max_query_len=int(batch.num_scheduled_tokens.max()),
        num_reqs=rows,
        num_actual_tokens=batch.num_tokens,
        query_start_loc_cpu=torch.from_numpy(batch.query_start_loc_np[: rows + 1]),
        is_prefilling=torch.from_numpy(batch.is_prefilling_np),
    )
    return split_decodes_and_prefills(metadata, widest_decode, True, False)[0]


class LengthWatch:
    """Keeps copies on the device until `check`, so that no step waits for it."""

    def __init__(self, runner):
        self._runner, self._steps = runner, []
        self._prepare, runner.prepare_inputs = runner.prepare_inputs, self._noting
        self.decodes_as_prefill = 0

    def _noting(self, *args):
        batch, runner = self._prepare(*args), self._runner
        rows = batch.num_reqs
        as_prefill = np.arange(rows) >= first_prefill(batch, runner.decode_query_len)
        self.decodes_as_prefill += int((as_prefill & ~batch.is_prefilling_np).sum())
        on_device = batch.seq_lens[:rows].clone(), runner.executor.queries.done.clone()
        bounds = batch.seq_lens_cpu_upper_bound[:rows].numpy().copy()
        self._steps.append((*on_device, bounds, batch.idx_mapping_np, as_prefill))
        return batch

    def check(self):
        steps, self._steps = self._steps, []
        for lengths, done, bounds, rows, exact in steps:
            lengths = lengths.cpu().numpy()
            if not self._runner.executor.round.workspace.requests.num_drafts:
                # vLLM then trusts every bound. A finished request's result is dropped.
                exact = exact | (done.cpu().numpy()[rows] == 0)
            assert (bounds >= lengths).all(), (bounds, lengths)
            assert (bounds == lengths)[exact].all(), (bounds, lengths, exact)


class WatchingWorker:
    """A `worker_extension_cls`, for an engine in another process."""

    def watch_lengths(self):
        self._length_watch = LengthWatch(self.model_runner)

    def check_lengths(self):
        self._length_watch.check()
