"""Notes which requests the user's logits processors take on. Only the others burst."""

from contextlib import AbstractContextManager
from typing import Any

from vllm.v1.worker.gpu.sample.bad_words import BadWordsState
from vllm.v1.worker.gpu.sample.logit_bias import LogitBiasState
from vllm.v1.worker.gpu.sample.penalties import PenaltiesState
from vllm.v1.worker.gpu.sample.sampler import Sampler

from vllm_plugin_zero.hijack import Original, apply_hijack, hijacked

# vLLM's own processors, each of which a stage serves.
_SERVED = LogitBiasState, PenaltiesState, BadWordsState


class CustomProcessors:
    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        custom = [p for p in sampler.logits_processors if type(p) not in _SERVED]
        self.exist = bool(custom)
        self.taken: set[int] = set()  # The rows of new requests, for the runner to clear.
        for processor in custom:
            reason = "note which requests it takes on"
            apply_hijack(processor, "add_request", self._ask, mode="wrap", reason=reason)

    def _ask(self, add_request: Original, *args: Any) -> bool:
        # The user's processor may name its parameters, a row and its options, freely.
        if takes := add_request(*args):
            self.taken.add(args[0])
        return takes

    def set_aside(self) -> AbstractContextManager[None]:
        """For the self-check, whose made-up requests no processor should see."""
        served = [p for p in self._sampler.logits_processors if type(p) in _SERVED]
        reason = "hide the self-check from the user's processors"
        return hijacked(self._sampler, "logits_processors", served, reason=reason)
