"""The worker's own grammar matchers, made and driven by vLLM's structured-output code.

The scheduler's matchers see a burst's tokens only when it is over, and may live in
another process.
"""

import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.structured_output.backend_guidance import GuidanceGrammar
from vllm.v1.structured_output.backend_xgrammar import XgrammarGrammar

from vllm_plugin_zero.upstream import grammars

# By `instance_id`. A worker in its scheduler's process shares its compiled grammars.
SCHEDULER_MANAGERS: WeakValueDictionary[str, StructuredOutputManager]
SCHEDULER_MANAGERS = WeakValueDictionary()


class Reasoning(NamedTuple):
    """What the front end said about a request's reasoning section."""

    ended: bool | None = None
    parser_kwargs: dict[str, Any] | None = None


@dataclass
class Matcher:
    request: Request
    # The request's length once the grammar had rejected a token, which ends it.
    failed_at: int | None = None


class Matchers:
    def __init__(self, config: VllmConfig, masks: torch.Tensor) -> None:
        """`masks` is host memory, with a row for each token that a round may score."""
        self._config, self._masks = config, masks
        self._compiler = ThreadPoolExecutor(4, "zero-grammar")
        self._lock = threading.Lock()
        # Made for the first request that needs it, since it loads the tokenizer.
        self._manager: Any = None
        self._filler = lru_cache(None)(self._new_filler)
        self._encode = lru_cache(1024)(self._encode_now)

    def compile(self, request: NewRequestData, reasoning: Reasoning) -> Future[Matcher]:
        return self._compiler.submit(self._compile, request, reasoning)

    def advance(self, matcher: Matcher, tokens: list[int]) -> None:
        request = matcher.request
        request.append_output_token_ids(tokens)
        if matcher.failed_at is None and not self._manager.accept_tokens(request, tokens):
            matcher.failed_at = request.num_tokens

    def fill_masks(
        self, matchers: Sequence[Matcher], drafts: dict[str, list[int]], first_row: int
    ) -> None:
        """Each matcher gets K+1 rows: for its next token, and after each draft."""
        requests = {matcher.request.request_id: matcher.request for matcher in matchers}
        self._filler(first_row).grammar_bitmask(requests, [*requests], drafts)

    def forced_tokens(self, matcher: Matcher) -> Sequence[int]:
        """The usual spelling of the only text that may come next, if there is any."""
        request = matcher.request
        grammar = request.structured_output_request.grammar
        reasons = grammars.still_reasons(self._manager, request)
        if reasons or grammar.is_terminated() or not (text := _forced_text(grammar)):
            return ()
        if text.endswith('"'):
            # JSON allows space after a key, but models write `":` as one token.
            tokens = self._encode(text + ":")
            if len(grammar.validate_tokens(tokens)) == len(tokens):
                return tokens
        return self._encode(text)

    def shutdown(self) -> None:
        self._compiler.shutdown(wait=False, cancel_futures=True)

    def _compile(self, data: NewRequestData, reasoning: Reasoning) -> Matcher:
        tokens = np.asarray(data.prefill_token_ids).tolist()
        request = Request(
            data.req_id,
            tokens[: data.prompt_len],
            data.sampling_params,
            pooling_params=None,
            reasoning_ended=reasoning.ended,
            reasoning_parser_kwargs=reasoning.parser_kwargs,
        )
        grammar = grammars.compile_grammar(self._backend(request), request)
        request.structured_output_request.grammar = grammar
        matcher = Matcher(request)
        self.advance(matcher, tokens[data.prompt_len :])  # If it was preempted.
        return matcher

    def _backend(self, request: Request) -> Any:
        with self._lock:
            if self._manager is None:
                self._manager = StructuredOutputManager(self._config)
            owner = SCHEDULER_MANAGERS.get(self._config.instance_id, self._manager)
            return grammars.backend_for(owner, request)

    def _new_filler(self, first_row: int) -> Any:
        """A manager that fills masks from `first_row` on, while others fill theirs."""
        return grammars.writing_to(self._manager, self._masks[first_row:])

    def _encode_now(self, text: str) -> list[int]:
        return self._manager.tokenizer.encode(text, add_special_tokens=False)


def _forced_text(grammar: object) -> str:
    with suppress(UnicodeDecodeError):  # It starts or ends within a character.
        if isinstance(grammar, XgrammarGrammar):
            return grammar.matcher.find_jump_forward_string()
        if isinstance(grammar, GuidanceGrammar):
            return grammar.ll_matcher.compute_ff_bytes().decode()
    return ""
