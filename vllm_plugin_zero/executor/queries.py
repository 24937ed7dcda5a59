"""What a round needs to know about each request, beyond vLLM's own state."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from vllm_plugin_zero.executor.buffers import (
    COUNT,
    DONE,
    HEADER,
    POSITION,
    ROUNDS,
    Limits,
)
from vllm_plugin_zero.executor.device import Device
from vllm_plugin_zero.stop_sequences import MAX_SEQUENCE_LEN, MAX_SEQUENCES

# A row's stop table holds its sequences, then its stop ids as sequences of one,
# each written backwards and padded with -1. Ids that do not fit are left to the
# scheduler, which discards whatever was generated past them.
MAX_STOPS = 2 * MAX_SEQUENCES


@dataclass(frozen=True)
class QueryInfo:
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
    options: frozenset[str] = frozenset()  # The optional stages that the request needs.
    cache_salt: str | None = None
    params: Any = None  # vLLM's `SamplingParams`, for the stages.


class QueryUpdate(NamedTuple):
    """What one burst did for one query."""

    position: int  # Tokens in the request afterwards; 0 if it was already done.
    tokens: list[int]
    done: bool
    rounds: int  # The rounds that this request took part in.

    @classmethod
    def unpack(cls, results: np.ndarray) -> list["QueryUpdate"]:
        updates = []
        for row in results[:, : HEADER + results[:, COUNT].max()].tolist():
            tokens = row[HEADER : HEADER + row[COUNT]]
            done = bool(row[DONE]) or not tokens
            updates.append(cls(row[POSITION], tokens, done, row[ROUNDS]))
        return updates


class QueryManager:
    """Each request's stop criteria and options on the device, indexed by its row.

    vLLM keeps the options too, but in buffers that move at each admission, where a
    recording would go on reading the old ones.
    """

    def __init__(self, rows: int, vocab_size: int, device: Device) -> None:
        self._rows, self._device = rows, device
        self._infos: dict[str, QueryInfo] = {}
        self._unsent: dict[int, QueryInfo] = {}
        # With each: the values that it holds, so that an unchanged row is not copied.
        self._tables: list[tuple[torch.Tensor, np.ndarray, Callable[..., Any]]] = []
        self._counters: list[torch.Tensor] = []

        table, int32 = self.add_table, torch.int32
        self.done = self.add_counter()
        self.prompt_len = table(int32, lambda q: q.prompt_len)
        self.min_length = table(int32, lambda q: q.prompt_len + q.min_tokens)
        self.length_limit = table(int32, lambda q: q.length_limit)
        self.stops = table(int32, stop_table, -1, (MAX_STOPS, MAX_SEQUENCE_LEN))
        self.temperature = table(torch.float32, lambda q: q.temperature)
        self.top_k = table(int32, lambda q: q.top_k or vocab_size, vocab_size)
        self.top_p = table(torch.float32, lambda q: q.top_p, 1)
        self.seeds = table(torch.int64, lambda q: q.seed)
        self.limits = Limits(*(getattr(self, name) for name in Limits._fields))

    def add_table(
        self,
        dtype: torch.dtype,
        value: Callable[[QueryInfo], Any],
        fill: float = 0,
        shape: tuple[int, ...] = (),
        dead_row: bool = False,
    ) -> torch.Tensor:
        """A tensor at a fixed address, with `value(query)` in each request's row.

        With `dead_row`, a kernel may also read row -1, which holds `fill`.
        """
        sent = torch.full(
            (dead_row + self._rows, *shape), fill, dtype=dtype, device="cpu"
        )
        tensor = sent.to(self._device.torch_device, copy=True)[int(dead_row) :]
        sent = sent[int(dead_row) :]
        self._tables.append((tensor, sent.numpy(), value))
        return tensor

    def add_counter(self) -> torch.Tensor:
        """A value for kernels to write, which is 0 for each newly admitted request."""
        counter = torch.zeros(
            self._rows, dtype=torch.int32, device=self._device.torch_device
        )
        self._counters.append(counter)
        return counter

    def __len__(self) -> int:
        return len(self._infos)

    def __getitem__(self, request_id: str) -> QueryInfo:
        return self._infos[request_id]

    def admit(self, queries: Iterable[QueryInfo]) -> None:
        for query in queries:
            self._infos[query.request_id] = query
            self._unsent[query.row] = query

    def free(self, request_id: str) -> None:
        if (query := self._infos.pop(request_id, None)) is not None:
            self._unsent.pop(query.row, None)

    def upload(self, needed: Iterable[int] | None = None) -> None:
        """Write the newly admitted rows once one is `needed`: prefills pay nothing."""
        if self._unsent.keys().isdisjoint(self._unsent if needed is None else needed):
            return
        rows, queries = list(self._unsent), list(self._unsent.values())
        self._unsent.clear()
        indices = self.send(np.array(rows))
        for counter in self._counters:
            counter.index_fill_(0, indices, 0)
        for tensor, sent, value in self._tables:
            values = np.array([value(query) for query in queries], sent.dtype)
            if values.tobytes() != sent[rows].tobytes():
                sent[rows] = values
                tensor.index_copy_(0, indices, self.send(values))

    def send(self, values: np.ndarray) -> torch.Tensor:
        """Copy to the device without waiting for it."""
        source = torch.from_numpy(values)
        staged = self._device.host_buffer(source).copy_(source)
        return staged.to(self._device.torch_device, non_blocking=True)


def stop_table(query: QueryInfo) -> np.ndarray:
    table = np.full((MAX_STOPS, MAX_SEQUENCE_LEN), -1, dtype=np.int32)
    stops = [*query.stop_sequences, *([token] for token in query.stop_ids)]
    for entry, stop in zip(table, stops, strict=False):
        entry[: len(stop)] = stop[::-1]
    return table
