"""The tensors that recorded rounds read and write, in the groups that kernels take.

A *row* is a request's slot in vLLM's state, for as long as the request runs. Shapes
use `batch` for the requests of one burst, and `tokens` for all that a round scores.
"""

from typing import NamedTuple

import torch

# Columns of a request's results. Its tokens follow, then four counts for each round.
COUNT, ROUNDS, POSITION, DONE, HEADER = range(5)
ACCEPTED, DRAFTED, PROPOSED, MATCHED, LOG_WIDTH = range(5)


class RequestTensors(NamedTuple):
    """vLLM's state of each request, which stock steps share."""

    num_computed: torch.Tensor  # [rows] int32
    total_len: torch.Tensor  # [rows] int32
    last_sampled: torch.Tensor  # [rows, 1] int64
    token_ids: torch.Tensor  # [rows, max_model_len] int32
    draft_tokens: torch.Tensor  # [rows, num_drafts] int64
    token_counts: torch.Tensor  # [rows, vocab_size] int32, of the output
    max_model_len: int
    num_drafts: int
    vocab_size: int


class Limits(NamedTuple):
    """When each request ends. All are int32."""

    stops: torch.Tensor  # [rows, MAX_STOPS, MAX_SEQUENCE_LEN]
    prompt_len: torch.Tensor  # [rows]
    min_length: torch.Tensor  # [rows]
    length_limit: torch.Tensor  # [rows]
    done: torch.Tensor  # [rows]


class ModelInputs(NamedTuple):
    """The buffers that the model and its attention metadata point at."""

    input_ids: torch.Tensor  # [tokens] int32
    positions: torch.Tensor  # [tokens] int64
    is_padding: torch.Tensor  # [tokens] bool
    seq_lens: torch.Tensor  # [batch] int32
    query_start_loc: torch.Tensor  # [batch + 1] int32

    def cut(self, size: int, tokens: int) -> "ModelInputs":
        return ModelInputs(*_cut(self, tokens, tokens, tokens, size, size + 1))


class Batch(NamedTuple):
    """Which requests a burst runs.

    Most of vLLM's kernels cannot skip a request, so they read through `rows`, which
    is always valid. All that writes goes through `live_rows`.
    """

    members: torch.Tensor  # [batch] each request's row; -1 pads the batch.
    rows: torch.Tensor  # [batch] the same with padding mapped to row 0.
    live_rows: torch.Tensor  # [batch] the same with finished requests mapped to -1.
    token_rows: torch.Tensor  # [tokens] `rows`, repeated for each scored token.
    token_steps: torch.Tensor  # [tokens] each token's place among its request's.
    candidates: torch.Tensor  # [tokens] the input ids, with -1 for a missing draft.
    num_rejected: torch.Tensor  # [batch] scored tokens that the round discarded.

    @classmethod
    def allocate(cls, size: int, tokens: int, device: torch.device) -> "Batch":
        def zeros(count: int, dtype: torch.dtype = torch.int64) -> torch.Tensor:
            return torch.zeros(count, dtype=dtype, device=device)

        return cls(
            members=zeros(size) - 1,
            rows=zeros(size),
            live_rows=zeros(size),
            token_rows=zeros(tokens),
            token_steps=zeros(tokens, torch.int32),
            candidates=zeros(tokens, torch.int32),
            num_rejected=zeros(size, torch.int32),
        )

    def cut(self, size: int, tokens: int) -> "Batch":
        return Batch(*_cut(self, size, size, size, tokens, tokens, tokens, size))


class Results(NamedTuple):
    """What a burst has produced so far, in the columns named above."""

    data: torch.Tensor  # [batch, stride] int32
    stride: int
    log_column: int

    @classmethod
    def allocate(
        cls, size: int, rounds: int, tokens: int, device: torch.device
    ) -> "Results":
        log_column = HEADER + tokens
        stride = log_column + rounds * LOG_WIDTH
        values = torch.zeros(size, stride, dtype=torch.int32, device=device)
        return cls(values, stride, log_column)

    @property
    def most_tokens(self) -> int:
        return self.log_column - HEADER


class Verdict(NamedTuple):
    """The tokens that one round gives each request."""

    token_ids: torch.Tensor  # [batch, stride]: the accepted drafts, then one sampled.
    stride: int
    lens: torch.Tensor  # [batch]. The commit cuts them at a stop.


class Logits(NamedTuple):
    data: torch.Tensor  # [tokens, vocab_size]
    stride: int
    vocab_size: int

    @classmethod
    def of(cls, logits: torch.Tensor) -> "Logits":
        return cls(logits, logits.stride(0), logits.shape[1])


def _cut(tensors: tuple[torch.Tensor, ...], *lengths: int) -> list[torch.Tensor]:
    return [tensor[:length] for tensor, length in zip(tensors, lengths, strict=True)]
