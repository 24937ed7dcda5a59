"""What a round needs to know about each request, beyond vLLM's own state."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from vllm_plugin_zero.executor.buffers import COUNT, DONE, HEADER, POSITION, ROUNDS
from vllm_plugin_zero.executor.device import Device
from vllm_plugin_zero.executor.shapes import Sampling
from vllm_plugin_zero.stop_sequences import MAX_SEQUENCE_LEN, MAX_SEQUENCES

# A row's stop table holds its sequences, then its stop ids as sequences of one,
# each written backwards and padded with -1. Ids that do not fit are left to the
# scheduler, which discards whatever was generated past them.
MAX_STOPS = 2 * MAX_SEQUENCES


@dataclass(frozen=True)
class Query:
    """A request as it is admitted to a row."""

    request_id: str
    row: int
    prompt_len: int
    length_limit: int  # Prompt and output together.
    stop_ids: Sequence[int] = ()
    stop_sequences: Sequence[Sequence[int]] = ()
    temperature: float = 0.0
    top_k: int = 0  # 0 keeps every token.
    top_p: float = 1.0
    seed: int = 0
    min_tokens: int = 0
    has_options: bool = False  # Any that only `Sampling.FULL` applies.
    num_logprobs: int | None = None

    def sampling(self, drafts: int) -> Sampling:
        if self.has_options or self.num_logprobs is not None:
            return Sampling.FULL
        # The plain sampler divides by the temperature itself; verification does not.
        scaled = drafts > 0 and self.temperature not in (0, 1)
        return Sampling(scaled or self.top_k > 0 or self.top_p < 1)


class QueryUpdate(NamedTuple):
    """What one burst did for one query."""

    position: int  # Tokens in the request afterwards; 0 if it was already done.
    tokens: list[int]
    done: bool
    rounds: int  # Those that it took part in.


@dataclass
class QueryInfo:
    """A query's timings on the host, in seconds of `time.perf_counter`.

    Prefill lasts from admission until the query's first burst starts. Decode
    covers the bursts that it took part in.
    """

    query: Query
    enqueue_time: float = field(default_factory=time.perf_counter)
    prefill_duration: float | None = None
    decode_duration: float = 0.0
    decode_tokens: int = 0

    @property
    def is_prefill(self) -> bool:
        return self.prefill_duration is None

    @property
    def prefill_tokens_per_second(self) -> float | None:
        duration = self.prefill_duration
        return self.query.prompt_len / duration if duration else None

    @property
    def decode_tokens_per_second(self) -> float | None:
        duration = self.decode_duration
        return self.decode_tokens / duration if duration else None


class QueryManager:
    """Stop criteria and sampling options on the device, indexed by request row.

    vLLM keeps the sampling options too, but in buffers that move at each
    admission, where a recording would go on reading the old ones.
    """

    def __init__(self, rows: int, vocab_size: int, device: Device) -> None:
        self._device = device
        self._vocab_size = vocab_size
        self._infos: dict[str, QueryInfo] = {}
        self._unsent: dict[int, Query] = {}

        def table(fill: float, dtype: torch.dtype, *shape: int) -> torch.Tensor:
            where = device.torch_device
            return torch.full((rows, *shape), fill, dtype=dtype, device=where)

        self.done = table(0, torch.int32)
        self.prompt_len = table(0, torch.int32)
        self.min_length = table(0, torch.int32)
        self.length_limit = table(0, torch.int32)
        self.stops = table(-1, torch.int32, MAX_STOPS, MAX_SEQUENCE_LEN)
        self.temperature = table(0, torch.float32)
        self.top_k = table(vocab_size, torch.int32)
        self.top_p = table(1, torch.float32)
        self.seeds = table(0, torch.int64)

    def __len__(self) -> int:
        return len(self._infos)

    def __getitem__(self, request_id: str) -> QueryInfo:
        return self._infos[request_id]

    def admit(self, queries: Iterable[Query]) -> None:
        for query in queries:
            self._infos[query.request_id] = QueryInfo(query)
            self._unsent[query.row] = query

    def free(self, request_id: str) -> None:
        if (info := self._infos.pop(request_id, None)) is not None:
            self._unsent.pop(info.query.row, None)

    def upload(self) -> None:
        """Write the rows admitted since the last burst, so prefills pay nothing."""
        if not self._unsent:
            return
        queries = list(self._unsent.values())
        self._unsent.clear()
        rows = self._send([q.row for q in queries], torch.int64)
        for table, values in (
            (self.done, [0] * len(queries)),
            (self.prompt_len, [q.prompt_len for q in queries]),
            (self.min_length, [q.prompt_len + q.min_tokens for q in queries]),
            (self.length_limit, [q.length_limit for q in queries]),
            (self.stops, _stop_tables(queries)),
            (self.temperature, [q.temperature for q in queries]),
            (self.top_k, [q.top_k or self._vocab_size for q in queries]),
            (self.top_p, [q.top_p for q in queries]),
            (self.seeds, [q.seed for q in queries]),
        ):
            table.index_copy_(0, rows, self._send(values, table.dtype))

    @staticmethod
    def update(
        infos: Sequence[QueryInfo], results: np.ndarray, seconds: float
    ) -> list[QueryUpdate]:
        """Unpack a finished burst, one row of `results` for each of `infos`."""
        started = time.perf_counter() - seconds
        used = HEADER + results[:, COUNT].max()
        updates = []
        for info, row in zip(infos, results[:, :used].tolist(), strict=True):
            tokens = row[HEADER : HEADER + row[COUNT]]
            if info.prefill_duration is None:
                info.prefill_duration = max(started - info.enqueue_time, 0.0)
            if tokens:
                info.decode_duration += seconds
                info.decode_tokens += len(tokens)
            done = bool(row[DONE]) or not tokens
            updates.append(QueryUpdate(row[POSITION], tokens, done, row[ROUNDS]))
        return updates

    def _send(self, values: object, dtype: torch.dtype) -> torch.Tensor:
        source = torch.as_tensor(values, dtype=dtype, device="cpu")
        staged = self._device.host_buffer(source).copy_(source)
        return staged.to(self._device.torch_device, non_blocking=True)


def _stop_tables(queries: Sequence[Query]) -> np.ndarray:
    tables = np.full((len(queries), MAX_STOPS, MAX_SEQUENCE_LEN), -1, dtype=np.int32)
    for table, query in zip(tables, queries, strict=True):
        stops = [*query.stop_sequences, *([token] for token in query.stop_ids)]
        for entry, stop in zip(table, stops, strict=False):
            entry[: len(stop)] = stop[::-1]
    return tables
