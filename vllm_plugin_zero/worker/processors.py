"""Notes which requests the user's logits processors take on. Only the others burst."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from vllm import SamplingParams
from vllm.v1.worker.gpu.sample.bad_words import BadWordsState
from vllm.v1.worker.gpu.sample.logit_bias import LogitBiasState
from vllm.v1.worker.gpu.sample.penalties import PenaltiesState
from vllm.v1.worker.gpu.sample.sampler import Sampler

# vLLM's own processors, each of which a stage serves.
_SERVED = LogitBiasState, PenaltiesState, BadWordsState


class CustomProcessors:
    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._custom = [p for p in sampler.logits_processors if type(p) not in _SERVED]
        self._taken: set[tuple[int, int]] = set()  # A processor's place, and a row.
        for place, processor in enumerate(self._custom):
            processor.add_request = partial(self._ask, place, processor.add_request)

    def __len__(self) -> int:
        return len(self._custom)

    def _ask(
        self,
        place: int,
        add_request: Callable[[int, SamplingParams], bool],
        row: int,
        params: SamplingParams,
    ) -> bool:
        takes = add_request(row, params)
        (self._taken.add if takes else self._taken.discard)((place, row))
        return takes

    def have_taken(self, row: int) -> bool:
        return any((place, row) in self._taken for place in range(len(self)))

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """For the self-check, whose made-up requests no processor should see."""
        everything = self._sampler.logits_processors
        self._sampler.logits_processors = [p for p in everything if type(p) in _SERVED]
        try:
            yield
        finally:
            self._sampler.logits_processors = everything
