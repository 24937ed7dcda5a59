"""Notes which requests the user's logits processors take on. Only the others burst."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from vllm.v1.worker.gpu.sample.bad_words import BadWordsState
from vllm.v1.worker.gpu.sample.logit_bias import LogitBiasState
from vllm.v1.worker.gpu.sample.penalties import PenaltiesState
from vllm.v1.worker.gpu.sample.sampler import Sampler

from vllm_plugin_zero.hijack import apply_hijack, hijacked

# vLLM's own processors, each of which a stage serves.
_SERVED = LogitBiasState, PenaltiesState, BadWordsState


class CustomProcessors:
    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._custom = [p for p in sampler.logits_processors if type(p) not in _SERVED]
        self._taken: set[tuple[int, int]] = set()  # A processor's place, and a row.
        for place, processor in enumerate(self._custom):
            ask, reason = partial(self._ask, place), "note which requests it takes on"
            apply_hijack(processor, "add_request", ask, mode="wrap", reason=reason)

    def __len__(self) -> int:
        return len(self._custom)

    def _ask(self, place: int, add_request: Callable[..., bool], *args: Any) -> bool:
        # The user's processor may name its parameters, a row and its options, freely.
        takes = add_request(*args)
        (self._taken.add if takes else self._taken.discard)((place, args[0]))
        return takes

    def have_taken(self, row: int) -> bool:
        return any((place, row) in self._taken for place in range(len(self)))

    def set_aside(self) -> AbstractContextManager[None]:
        """For the self-check, whose made-up requests no processor should see."""
        served = [p for p in self._sampler.logits_processors if type(p) in _SERVED]
        reason = "hide the self-check from the user's processors"
        return hijacked(self._sampler, "logits_processors", served, reason=reason)
