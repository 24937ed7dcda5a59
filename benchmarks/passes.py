"""Counts the tokens in a forward pass, with the product's drafts on recorded answers.

No model runs. A file has a line `{"messages": [...]}` for each conversation. Only its
second half is counted, and the first fills the shared table.
"""

import argparse
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from vllm_plugin_zero.cpu.stage_kernels import text_drafts
from vllm_plugin_zero.executor.buffers import RequestTensors
from vllm_plugin_zero.stages.drafters.text import PLACE_BITS, Shared, Text

MOST_DRAFTS = 7


class Conversation(NamedTuple):
    tokens: list[int]
    answers: list[range]  # Positions in `tokens`.


class Trace(NamedTuple):
    """One answer."""

    start: int  # The length of its prompt.
    tokens: np.ndarray  # The pairs of `Drafter.replay`.


class Drafter:
    """The CPU's kernels, for one request at a time."""

    def __init__(
        self,
        vocab_size: int,
        longest: int,
        shares: bool = False,
        searched: int = 1 << PLACE_BITS,
    ) -> None:
        def zeros(count: int = 1, dtype: torch.dtype = torch.int32) -> torch.Tensor:
            return torch.zeros(count, dtype=dtype, device="cpu")

        self._row, self._prompt_len = zeros(1, torch.int64), zeros()
        self._requests = RequestTensors(
            num_computed=zeros(),
            total_len=zeros(),
            last_sampled=zeros(1, torch.int64),
            token_ids=zeros(longest),
            draft_tokens=zeros(MOST_DRAFTS, torch.int64),
            token_counts=zeros(),
            max_model_len=longest,
            num_drafts=MOST_DRAFTS,
            vocab_size=vocab_size,
        )
        self._text = Text(zeros(), zeros(), searched, zeros(), zeros())
        self._shared = Shared.allocate(zeros(1, torch.int64), shares)

    def begin(self, tokens: Sequence[int], prompt_len: int = 0) -> None:
        self._requests.token_ids.numpy()[: len(tokens)] = tokens
        self._text.known[0], self._prompt_len[0] = 0, prompt_len

    def propose(self, length: int) -> tuple[list[int], int]:
        """The drafts after the first `length` tokens, and the length of their match."""
        self._requests.total_len.numpy()[0] = length
        arguments = self._row, self._requests, self._text, self._shared
        for clears in (1, 0) if self._shared.slots else ():
            text_drafts.share[1](*arguments, self._prompt_len, clears)
        text_drafts.propose(*arguments)
        drafts = self._requests.draft_tokens.tolist()
        return drafts[: int(self._text.lens)], int(self._text.matches)

    def replay(self, talk: Conversation, answer: range) -> Iterator[tuple[int, int]]:
        """For each token after the answer's first: the length of the match before it,
        and how many drafts in a row are right from there on."""
        self.begin(talk.tokens, answer.start)
        for length in answer[1:]:
            drafts, match = self.propose(length)
            truth = talk.tokens[length : min(length + len(drafts), answer.stop)]
            wrong = (j for j, token in enumerate(truth) if drafts[j] != token)
            yield match, next(wrong, len(truth))
        self.propose(answer.stop)  # Shares the last token.


def read(path: Path, tokenizer: Any) -> list[Conversation]:
    talks = []
    for line in path.read_text().splitlines():
        talks.append(talk := Conversation([], []))
        for message in json.loads(line)["messages"]:
            ids = tokenizer.encode(message["content"] + "\n", add_special_tokens=False)
            if message["role"] == "assistant":
                talk.answers.append(range(len(talk.tokens), len(talk.tokens) + len(ids)))
            talk.tokens.extend(ids)
    return talks


def traces(path: Path, tokenizer: Any, shares: bool) -> list[Trace]:
    """For the answers in the file's second half."""
    talks = read(path, tokenizer)
    drafter = Drafter(len(tokenizer), max(len(talk.tokens) for talk in talks), shares)
    found = []
    for index, talk in enumerate(talks):
        counts = 2 * index >= len(talks)
        for answer in talk.answers if counts or shares else ():
            pairs = [*drafter.replay(talk, answer)]
            if counts and pairs:
                found.append(Trace(answer.start, np.array(pairs)))
    return found


def tokens_in_a_pass(answers: Sequence[Trace], drafts: int) -> float:
    passes = 0
    for _, trace in answers:
        position = 0
        while position < len(trace):
            position, passes = position + 1 + min(trace[position, 1], drafts), passes + 1
    return sum(len(trace.tokens) for trace in answers) / passes


def files_and_tokenizer(description: str) -> tuple[list[Path], Any]:
    """From the command line."""
    from transformers import AutoTokenizer

    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--tokenizer", default="ibm-granite/granite-4.0-350m")
    args = parser.parse_args()
    return args.files, AutoTokenizer.from_pretrained(args.tokenizer)


if __name__ == "__main__":
    files, tokenizer = files_and_tokenizer(__doc__)
    print("Tokens in a pass with 1, 3 and 7 drafts")
    for path in files:
        for title, shares in (("own text", False), ("shared", True)):
            answers = traces(path, tokenizer, shares)
            figures = (f"{tokens_in_a_pass(answers, count):.2f}" for count in (1, 3, 7))
            print(f"{path.stem:12} {title:9}", *figures)
