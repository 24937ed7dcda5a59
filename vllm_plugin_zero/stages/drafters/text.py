"""Drafts from a request's own text, for an engine that has no speculative config.

The drafts are what followed the place that is most like the text's end. Each place gets
a bit for each of the `REACH` tokens before it, set if that token equals the one as far
from the end. The nearest token has the highest bit, so the longest match wins, then the
one that agrees most beyond its first difference, and then the latest.

With `VLLM_ZERO_SHARED_DRAFTS`, a hash table also maps the last few tokens of any answer
to the token that followed. Its longest match takes over where it is longer than ours.
"""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from vllm.utils.math_utils import next_power_of_2

from vllm_plugin_zero.config import Switches
from vllm_plugin_zero.executor import SpecStepKind
from vllm_plugin_zero.executor.queries import QueryInfo
from vllm_plugin_zero.executor.stage import RoundShape, RoundState
from vllm_plugin_zero.stages.core.base import VllmStage
from vllm_plugin_zero.stages.core.parts import EngineParts

REACH = 16
# A place's score and its position within the searched tokens share 31 bits.
PLACE_BITS = 31 - REACH
# Bit n - 1 is set if the shared table has an entry for a text's last n tokens.
SHARED_LENGTHS = sum(1 << length - 1 for length in (1, 2, 3, 5, 8, 16))
# A hash's top bits choose the slot. The next 31 stand in it, above the token.
SLOT_BITS = 22
CHECK_SHIFT = 64 - SLOT_BITS - 31


class Text(NamedTuple):
    known: torch.Tensor  # [rows] int32: a request's length when it last got drafts.
    # [rows, searched] int32: a GPU's ring of the last tokens, since vLLM keeps the text
    # in host memory.
    copy: torch.Tensor
    searched: int  # A power of two: how far back a match may lie.
    lens: torch.Tensor  # [rows] int32: the number of drafts.
    matches: torch.Tensor  # [rows] int32: the length of the match behind the first.


class Shared(NamedTuple):
    table: torch.Tensor  # [slots] int64
    slots: int  # 0 if requests share nothing.
    salts: torch.Tensor  # [rows] int64
    factors: torch.Tensor  # [REACH] int64: a hash is the salt plus the tokens by these.

    @classmethod
    def allocate(cls, salts: torch.Tensor, shares: bool) -> "Shared":
        slots, generator = shares << SLOT_BITS, random.Random(0)  # Alike on all ranks.
        factors = [generator.getrandbits(63) | 1 for _ in range(REACH)]
        return cls(salts.new_zeros(slots or 1), slots, salts, salts.new_tensor(factors))


class TextDrafts(VllmStage):
    name = "text drafts"
    kinds = (SpecStepKind.FIRST_PROPOSAL,)

    @classmethod
    def applies(cls, engine: EngineParts) -> bool:
        return engine.own_drafts

    def set_up(self) -> None:
        self._kernels, context = self.kernels("text_drafts"), self.workspace.context
        known = self.queries.add_counter()
        searched = min(next_power_of_2(self.requests.max_model_len), 1 << PLACE_BITS)
        copy = self._kernels.allocate_copy(len(known), searched, known.device)
        self._text = Text(known, copy, searched, context.proposal_lens, context.matches)

        salts = self.queries.add_table(torch.int64, _salt)
        self._shared = Shared.allocate(salts, Switches.from_env().shared_drafts)

    @contextmanager
    def start_up(self) -> Iterator[None]:
        yield
        self._shared.table.zero_()

    def num_proposals(self, shape: RoundShape) -> int:
        return 1  # That step makes all the drafts.

    def load(self, queries: list[QueryInfo], shape: RoundShape) -> None:
        """A stock step makes no drafts, so the burst's first round may lack them."""
        self._propose(self.workspace.batch.members[: shape.batch_size])

    def run(self, state: RoundState) -> None:
        self._propose(state.batch.live_rows)

    def _propose(self, rows: torch.Tensor) -> None:
        arguments = rows, self.requests, self._text, self._shared
        if self._shared.slots:
            # Clear the slots, and then let the largest entry win, so that the table does
            # not depend on the order of the writes.
            for clears in (1, 0):
                self._kernels.share[(len(rows),)](
                    *arguments, self.queries.prompt_len, clears
                )
        elif len(rows) > self.engine.largest_drafting_batch:
            return
        self._kernels.propose(*arguments)


def _salt(query: QueryInfo) -> int:
    digest = hashlib.sha256((query.cache_salt or "").encode(errors="surrogatepass"))
    return int.from_bytes(digest.digest()[:8], signed=True)
