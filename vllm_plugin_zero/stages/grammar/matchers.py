"""The worker's own grammar matchers, made and driven by vLLM's structured-output code.

The scheduler's matchers see a burst's tokens only when it is over, and may live in
another process.
"""

import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from vllm.utils.cache import LRUCache
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.structured_output.backend_xgrammar import XgrammarBackend

from vllm_plugin_zero.memory import release_freed_memory
from vllm_plugin_zero.stages.core.parts import EngineParts
from vllm_plugin_zero.stages.grammar import xgrammar_batch
from vllm_plugin_zero.stages.grammar.forced_text import ForcedText
from vllm_plugin_zero.upstream import grammars

# A worker in its scheduler's process shares its compiled grammars. The key is the `id` of
# their config, since an engine core renews `instance_id` at the end of its start-up.
SCHEDULER_MANAGERS: WeakValueDictionary[int, StructuredOutputManager]
SCHEDULER_MANAGERS = WeakValueDictionary()
# xgrammar keeps each compiled grammar up to VLLM_XGRAMMAR_CACHE_MB, but counts under half
# of a small one's memory. So its cache is emptied after this many new grammars.
_NEW_GRAMMARS = 256
# A grammar among this many recent ones is not new, so a fixed set stays compiled.
_RECENT_GRAMMARS = 8192


@dataclass
class Matcher:
    request: Request
    # The request's length once the grammar had rejected a token, which ends it.
    failed_at: int | None = None
    native: xgrammar_batch.Native | None = None  # Set while xgrammar_batch may drive it.


class Matchers:
    def __init__(self, engine: EngineParts, masks: torch.Tensor) -> None:
        """`masks` is host memory, with a row for each token that a round may score."""
        self._config, self._masks = engine.config, masks
        self._drafts = engine.most_drafts
        self._compiler = ThreadPoolExecutor(4, "zero-grammar")
        self._lock = threading.Lock()
        # Made for the first request that needs it, since it loads the tokenizer.
        self._manager: Any = None
        self._new_grammars = 0
        self._recent_grammars = LRUCache(_RECENT_GRAMMARS)
        # By first row: a manager that fills masks from there, while others fill theirs.
        self._filler = cache(lambda row: grammars.writing_to(self._manager, masks[row:]))
        self._encode = lru_cache(1024)(
            lambda text: self._manager.tokenizer.encode(text, add_special_tokens=False)
        )
        self._forced = ForcedText(engine.most_drafts, engine.vocab_size)

    def compile(self, request: NewRequestData, reasoning: Any) -> Future[Matcher]:
        return self._compiler.submit(self._compile, *_copy_of(request, reasoning))

    def advance_all(self, work: Iterable[tuple[Matcher, list[int]]]) -> None:
        batch = []
        for matcher, tokens in work:
            if (native := matcher.native) and native.special.isdisjoint(tokens):
                matcher.request.append_output_token_ids(tokens)
                batch.append((matcher, native.matcher, tokens))
            elif tokens:
                self.advance(matcher, tokens)
        taken = xgrammar_batch.accept([b[1] for b in batch], [b[2] for b in batch])
        for (matcher, _, tokens), count in zip(batch, taken, strict=True):
            if count < len(tokens):
                matcher.failed_at, matcher.native = matcher.request.num_tokens, None

    def fill_all(self, work: Iterable[tuple[Matcher, list[int], int]]) -> None:
        """Takes the arguments of `fill_masks` for each request."""
        natives, all_drafts, rows = [], [], []
        for matcher, drafts, first_row in work:
            if (native := matcher.native) and native.special.isdisjoint(drafts):
                natives.append(native.matcher)
                all_drafts.append(drafts)
                rows.append(first_row)
            else:
                self.fill_masks(matcher, drafts, first_row)
        if natives:
            xgrammar_batch.fill(self._masks, natives, all_drafts, rows)

    def advance(self, matcher: Matcher, tokens: list[int]) -> None:
        request = matcher.request
        request.append_output_token_ids(tokens)
        if matcher.failed_at is None and not self._manager.accept_tokens(request, tokens):
            matcher.failed_at = request.num_tokens
        matcher.native = None if matcher.failed_at else xgrammar_batch.Native.of(request)

    def fill_masks(self, matcher: Matcher, drafts: list[int], first_row: int) -> None:
        """K+1 rows: for the next token, and after each draft."""
        structure = matcher.request.structured_output_request
        grammar = structure.grammar
        if not drafts and structure.reasoning_ended and not grammar.is_terminated():
            # The manager would do just this, in several times the mask's own time.
            grammar.fill_bitmask(self._masks, first_row)
            return
        name = matcher.request.request_id
        filler = self._filler(first_row)
        filler.grammar_bitmask({name: matcher.request}, [name], {name: drafts})

    def forced_tokens(self, matcher: Matcher) -> Sequence[int]:
        """The usual spelling of the only text that may come next, if there is any."""
        request = matcher.request
        grammar = request.structured_output_request.grammar
        reasons = grammars.still_reasons(self._manager, request)
        if reasons or grammar.is_terminated() or not (text := self._forced.of(grammar)):
            return ()
        if text.endswith('"'):
            # JSON allows space after a key, but models write `":` as one token.
            tokens = self._encode(text + ":")
            if len(grammar.validate_tokens(tokens)) == len(tokens):
                return tokens
        return self._encode(text)

    def shutdown(self) -> None:
        self._compiler.shutdown(wait=False, cancel_futures=True)

    def _compile(self, request: Request, output: list[int]) -> Matcher:
        grammar = grammars.compile_grammar(self._backend(request), request)
        request.structured_output_request.grammar = grammar
        matcher = Matcher(request)
        self.advance(matcher, output)
        return matcher

    def _backend(self, request: Request) -> Any:
        with self._lock:
            if self._manager is None:
                self._manager = StructuredOutputManager(self._config)
            owner = SCHEDULER_MANAGERS.get(id(self._config), self._manager)
            backend = grammars.backend_for(owner, request, self._drafts)
            if isinstance(backend, XgrammarBackend):
                key = request.structured_output_request.structured_output_key
                self._note_grammar(backend, hash(key))
            return backend

    def _note_grammar(self, backend: XgrammarBackend, digest: int) -> None:
        if self._recent_grammars.get(digest):
            return
        self._recent_grammars[digest] = True
        self._new_grammars += 1
        if self._new_grammars % _NEW_GRAMMARS == 0:
            backend.compiler.clear_cache()
            backend.full_vocab_compiler.clear_cache()  # Has the tool calls' grammars.
            release_freed_memory()


class TrialMatchers(Matchers):
    """For the self-check: a grammar that needs no tokenizer, and allows one token."""

    @staticmethod
    def next_token(last: int) -> int:
        return (last + 1) % 32

    def compile(self, request: NewRequestData, reasoning: Any) -> Future[Matcher]:
        future: Future[Matcher] = Future()
        future.set_result(Matcher(_copy_of(request, reasoning)[0]))
        return future

    def advance(self, matcher: Matcher, tokens: list[int]) -> None:
        matcher.request.append_output_token_ids(tokens)

    def fill_masks(self, matcher: Matcher, drafts: list[int], first_row: int) -> None:
        masks = self._masks.numpy().view(np.uint32)[first_row:]
        scored = matcher.request.all_token_ids[-1], *drafts
        for mask, token in zip(masks, scored, strict=False):
            mask[:], mask[0] = 0, 1 << self.next_token(token)

    def forced_tokens(self, matcher: Matcher) -> Sequence[int]:
        return [self.next_token(matcher.request.all_token_ids[-1])]


def _copy_of(data: NewRequestData, reasoning: Any) -> tuple[Request, list[int]]:
    """The request with its prompt alone, and its output if it was preempted.

    Call this on the engine's thread: the tokens may be the scheduler's own array, which
    cannot grow while NumPy reads it.
    """
    tokens = np.asarray(data.prefill_token_ids).tolist()
    prompt, params = tokens[: data.prompt_len], data.sampling_params
    request = Request(data.req_id, prompt, params, pooling_params=None, **reasoning)
    return request, tokens[data.prompt_len :]
