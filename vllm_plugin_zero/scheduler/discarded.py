"""Counts the tokens that were computed and that no client will get."""

from bisect import bisect_left
from contextlib import suppress
from functools import cached_property
from typing import Any

from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

# A frontend finds a stop string within a few bursts, so only the end is searched.
_SEARCHED_TOKENS = 1024


class Discarded:
    def __init__(self, scheduler: Any) -> None:
        self._requests = scheduler.requests
        self._model = scheduler.vllm_config.model_config
        self._count = 0

    def take(self) -> int:
        count, self._count = self._count, 0
        return count

    def observe(self, output: ModelRunnerOutput) -> None:
        """A step may have been in flight when a request ended."""
        if output.sampled_token_ids:
            for name in set(output.req_ids).difference(self._requests):
                self._count += len(output.sampled_token_ids[output.req_ids.index(name)])

    def request_ended(self, request: Request) -> None:
        """The frontend looks for stop strings, and does not say where it found one."""
        params = request.sampling_params
        if params is None or not params.stop or self._tokenizer is None:
            return
        first = max(request.num_output_tokens - _SEARCHED_TOKENS, params.min_tokens)
        tokens = request.output_token_ids[first:]

        def has_stopped(length: int) -> bool:
            text = self._tokenizer.decode(
                tokens[:length], skip_special_tokens=params.skip_special_tokens
            )
            return any(stop in text for stop in params.stop)

        # Some tokenizers raise for an id that they lack, which must not end the engine.
        with suppress(Exception):
            if has_stopped(len(tokens)):
                kept = bisect_left(range(len(tokens)), True, key=has_stopped)
                self._count += len(tokens) - kept

    @cached_property
    def _tokenizer(self) -> Any:
        return cached_tokenizer_from_config(self._model)
