"""The tensors that recorded rounds read and write, all at fixed addresses."""

from typing import NamedTuple

import torch

# Columns of a result row. Its tokens follow, then three counts for each round.
COUNT, ROUNDS, POSITION, DONE, HEADER = range(5)
ACCEPTED, DRAFTED, PROPOSED, LOG_WIDTH = range(4)


class RequestTensors(NamedTuple):
    """vLLM's state of each request row, which stock steps share."""

    num_computed: torch.Tensor  # [rows] int32
    total_len: torch.Tensor  # [rows] int32
    last_sampled: torch.Tensor  # [rows, 1] int64
    token_ids: torch.Tensor  # [rows, max_model_len] int32
    draft_tokens: torch.Tensor  # [rows, K] int64
    token_counts: torch.Tensor  # [rows, vocabulary] int32, of the output


class ModelInputs(NamedTuple):
    """The buffers that the model and its attention metadata point at."""

    input_ids: torch.Tensor  # [tokens] int32
    positions: torch.Tensor  # [tokens] int64
    is_padding: torch.Tensor  # [tokens] bool
    seq_lens: torch.Tensor  # [batch] int32
    query_start_loc: torch.Tensor  # [batch + 1] int32


class Batch(NamedTuple):
    """Which requests a burst runs.

    Most of vLLM's kernels cannot skip a row, so they read through `rows`, which
    is always valid. All that writes goes through `live_rows`.
    """

    members: torch.Tensor  # [batch] request rows; -1 pads the bucket.
    rows: torch.Tensor  # [batch] the same with padding mapped to row 0.
    live_rows: torch.Tensor  # [batch] the same with finished rows mapped to -1.
    token_rows: torch.Tensor  # [tokens] `rows`, repeated for each scored token.
    candidates: torch.Tensor  # [tokens] the input ids, with -1 for a missing draft.
    num_rejected: torch.Tensor  # [batch] scored tokens that the round discarded.

    @classmethod
    def allocate(cls, rows: int, width: int, device: torch.device) -> "Batch":
        def zeros(size: int, dtype: torch.dtype = torch.int64) -> torch.Tensor:
            return torch.zeros(size, dtype=dtype, device=device)

        return cls(
            members=zeros(rows) - 1,
            rows=zeros(rows),
            live_rows=zeros(rows),
            token_rows=zeros(rows * width),
            candidates=zeros(rows * width, torch.int32),
            num_rejected=zeros(rows, torch.int32),
        )


class Logprobs(NamedTuple):
    """For each scored token: the chosen id, then the most likely ones."""

    token_ids: torch.Tensor  # [tokens, columns]
    values: torch.Tensor  # [tokens, columns]
    ranks: torch.Tensor  # [tokens], of the chosen id


class Verdict(NamedTuple):
    token_ids: torch.Tensor  # [batch, width]: the accepted drafts, then a sampled token.
    lens: torch.Tensor  # [batch]
    logprobs: Logprobs | None


class PrepareArgs(NamedTuple):
    """Parameters of each device's `prepare` kernel, which fills a round's inputs.

    A finished or padding row gets the inputs of vLLM's dummy requests: token 0
    at the first positions.
    """

    members: torch.Tensor
    done: torch.Tensor
    num_computed: torch.Tensor
    last_sampled: torch.Tensor
    draft_tokens: torch.Tensor
    draft_stride: int
    rows: torch.Tensor
    live_rows: torch.Tensor
    token_rows: torch.Tensor
    candidates: torch.Tensor
    input_ids: torch.Tensor
    positions: torch.Tensor
    is_padding: torch.Tensor
    seq_lens: torch.Tensor
    query_start_loc: torch.Tensor
    width: int


class CommitArgs(NamedTuple):
    """Parameters of each device's `commit` kernel.

    For each live row it cuts the accepted tokens at the first stop, appends them
    to the request and to the burst's results, and sets the done flag.
    """

    live_rows: torch.Tensor
    accepted: torch.Tensor
    accepted_stride: int
    accepted_lens: torch.Tensor
    num_rejected: torch.Tensor
    candidates: torch.Tensor
    proposal_lens: torch.Tensor
    stops: torch.Tensor
    prompt_len: torch.Tensor
    min_length: torch.Tensor
    length_limit: torch.Tensor
    done: torch.Tensor
    num_computed: torch.Tensor
    total_len: torch.Tensor
    last_sampled: torch.Tensor
    token_ids: torch.Tensor
    token_stride: int
    token_counts: torch.Tensor
    vocab_size: int
    results: torch.Tensor
    result_stride: int
    log_column: int
    width: int


class PublishArgs(NamedTuple):
    """Parameters of each device's `publish` kernel.

    It hands the first `proposed` of each live row's drafts to the next round, and
    marks the rest as missing. `lens`, if given, says how many are not filler.
    """

    live_rows: torch.Tensor
    drafts: torch.Tensor
    lens: torch.Tensor | None
    draft_tokens: torch.Tensor
    proposal_lens: torch.Tensor
    proposed: int
    num_drafts: int


class NgramArgs(NamedTuple):
    """Parameters of each device's `measure_ngram` kernel.

    vLLM's n-gram lookup pads its drafts with filler and does not say how much.
    The kernel counts the tokens that follow the best match, from the lookup's
    scores: `length * radix + position + 1` for a match, else 0.
    """

    live_rows: torch.Tensor
    scores: torch.Tensor
    total_len: torch.Tensor
    lens: torch.Tensor
    num_scores: int
    radix: int


class LogprobArgs(NamedTuple):
    """Parameters of each device's `keep_logprobs` kernel, which precedes `commit`.

    For each accepted token it appends to the burst's logprobs `columns` ids, as
    many values, and a rank. `kept_words` and `kept_floats` are the same memory.
    """

    live_rows: torch.Tensor
    accepted_lens: torch.Tensor
    token_ids: torch.Tensor
    values: torch.Tensor
    ranks: torch.Tensor
    results: torch.Tensor
    result_stride: int
    kept_words: torch.Tensor
    kept_floats: torch.Tensor
    kept_stride: int
    columns: int
    width: int
