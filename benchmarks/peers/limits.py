"""What the machine can do at best, and the least time that this leaves for a step."""

import time
from dataclasses import dataclass
from typing import Any

import torch

from benchmarks import common
from vllm_plugin_zero.cli.engine_process import Workload

_READ_BYTES, _MATRIX = 1 << 30, 1536


@dataclass
class Limits:
    """The best rates seen so far. Neighbours on a shared host only ever lower them."""

    bytes_per_second: float = 0.0
    flops: float = 0.0

    def measure(self) -> None:
        read = _READ_BYTES / common.read_seconds(_READ_BYTES)
        self.bytes_per_second = max(self.bytes_per_second, read)
        matrix = torch.ones(_MATRIX, _MATRIX)
        for _ in range(4):
            start = time.perf_counter()
            matrix @ matrix
            self.flops = max(self.flops, 2 * _MATRIX**3 / (time.perf_counter() - start))

    def ms_per_token(self, model: Any, workload: Workload) -> float:
        """For a Llama with 16-bit weights and cache, given its configuration."""
        rows, context = len(workload.prompts), len(workload.prompts[0])
        head, layers = common.weight_counts(model)
        attention = 2 * model.num_hidden_layers * model.hidden_size  # For each position.
        if workload.output_len == 1:
            return 2e3 * (layers + attention * context / 2) / self.flops
        read = 2 * (head + layers) + rows * context * common.kv_bytes_per_token(model)
        work = 2 * rows * (head + layers + attention * context)
        return 1e3 * max(read / self.bytes_per_second, work / self.flops)
