"""Finds the tokens that were computed and that no client will get."""

from bisect import bisect_left
from collections.abc import Callable, Container
from functools import cache
from itertools import accumulate
from typing import Any

from vllm.config import VllmConfig
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from vllm_plugin_zero.engine.switches import engine_switches

# A frontend finds a stop string within a few bursts, so only the end is searched.
_SEARCHED_BURSTS, _LONGEST_STOP = 6, 32


def past_the_end(output: ModelRunnerOutput, running: Container[str]) -> int:
    """A step may have been in flight when a request ended."""
    count = 0
    for name, tokens in zip(output.req_ids, output.sampled_token_ids or (), strict=False):
        if name not in running:
            count += len(tokens)
    return count


class StopStrings:
    """The frontend looks for stop strings, and does not say where it found one.

    Decoding each answer again would cost more than a small model's steps. So this joins
    each token's own text, and misses a stop string with a character in several tokens.
    """

    def __init__(self, config: VllmConfig) -> None:
        model, rounds = config.model_config, engine_switches(config).max_rounds
        burst = rounds * (config.num_speculative_tokens + 1)
        self._searched = _SEARCHED_BURSTS * burst + _LONGEST_STOP
        self._speller = cache(
            lambda skip: _speller(cached_tokenizer_from_config(model), skip)
        )

    def tokens_past(self, request: Request) -> int:
        params = request.sampling_params
        if params is None or not params.stop:
            return 0
        first = max(request.num_output_tokens - self._searched, params.min_tokens)
        spell = self._speller(params.skip_special_tokens)
        text = "".join(pieces := [*map(spell, request.output_token_ids[first:])])
        ends = [at + len(stop) for stop in params.stop if (at := text.find(stop)) >= 0]
        if not ends:
            return 0
        return len(pieces) - 1 - bisect_left([*accumulate(map(len, pieces))], min(ends))


def _speller(tokenizer: Any, skip_special_tokens: bool) -> Callable[[int], str]:
    def decode(tokens: list[int]) -> str:
        return tokenizer.decode(tokens, skip_special_tokens=skip_special_tokens)

    @cache
    def spell(token: int) -> str:
        """After another token, since some tokenizers drop a text's leading space."""
        try:
            return decode([token] * 2)[len(decode([token])) :]
        except Exception:  # An id that the tokenizer lacks must not end the engine.
            return ""

    return spell
