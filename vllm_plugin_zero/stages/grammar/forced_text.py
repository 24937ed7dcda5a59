"""The only text that a grammar allows next, found with a bounded amount of work.

A grammar may force a text of any length, or an endless one.
"""

from codecs import getincrementaldecoder
from contextlib import suppress
from os.path import commonprefix
from typing import Any

import numpy as np
import torch
from vllm.utils.math_utils import cdiv
from vllm.v1.structured_output.backend_guidance import GuidanceGrammar
from vllm.v1.structured_output.backend_xgrammar import XgrammarGrammar

# An upper estimate of a token's length, to bound the text.
_BYTES_PER_TOKEN = 16
# Where a grammar allows more tokens than this, it forces nothing.
_MOST_ALLOWED = 128
# Leaves out a last character that is incomplete.
_DECODER = getincrementaldecoder("utf-8")


class ForcedText:
    def __init__(self, most_tokens: int, vocab_size: int) -> None:
        self._most_tokens = most_tokens
        self._mask = torch.empty(1, cdiv(vocab_size, 32), dtype=torch.int32, device="cpu")
        self._vocabulary: list[bytes] = []

    def of(self, grammar: object) -> str:
        """About `most_tokens` of forced text, or none if it starts within a character."""
        text = b""
        if isinstance(grammar, XgrammarGrammar):
            text = self._follow_masks(grammar)
        elif isinstance(grammar, GuidanceGrammar):  # Bounded by llguidance itself.
            text = grammar.ll_matcher.compute_ff_bytes()
        with suppress(UnicodeDecodeError):
            return _DECODER().decode(text[: self._most_tokens * _BYTES_PER_TOKEN])
        return ""

    def _follow_masks(self, grammar: XgrammarGrammar) -> bytes:
        """xgrammar's own `find_jump_forward_string` takes no limit."""
        if not self._vocabulary:
            self._vocabulary = grammar.ctx.tokenizer_info.decoded_vocab
        text, taken, matcher = b"", 0, grammar.matcher
        while taken < self._most_tokens and (allowed := self._allowed(matcher)):
            longest = max(allowed, key=len)
            rivals = [word for word in allowed if not longest.startswith(word)]
            text += commonprefix([longest, *rivals]) or b""  # noqa: RUF071
            if rivals or not matcher.accept_token(allowed[longest]):
                break
            taken += 1
        matcher.rollback(taken)
        return text

    def _allowed(self, matcher: Any) -> dict[bytes, int]:
        """The tokens that may come next, unless there are many or the text may end."""
        if matcher.is_completed():
            return {}
        matcher.fill_next_token_bitmask(self._mask, 0)
        words = self._mask.numpy()[0]
        used = np.flatnonzero(words)[: _MOST_ALLOWED + 1]
        bits = np.flatnonzero(
            np.unpackbits(words[used].view(np.uint8), bitorder="little")
        )
        if len(bits) > _MOST_ALLOWED:
            return {}
        ids = (32 * used[bits // 32] + bits % 32).tolist()
        return {self._vocabulary[i]: i for i in ids if i < len(self._vocabulary)}
