"""What default drafts gain on an H100, by the cost model and on recorded answers.

A steady batch decodes the answers of `passes`, in the widths that the product's tuner
chooses. Only the card's time counts, so stock vLLM's host is taken to be hidden.
"""

import random
from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from functools import cache
from itertools import cycle
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from tabulate import tabulate

from benchmarks.costs import H100, Costs, Load
from benchmarks.passes import Trace, files_and_tokenizer, traces
from vllm_plugin_zero.engine.own_drafts import GPU_TOKENS
from vllm_plugin_zero.executor.buffers import ACCEPTED, DRAFTED, LOG_WIDTH, MATCHED
from vllm_plugin_zero.scheduler.draft_tuner import DraftTuner
from vllm_plugin_zero.scheduler.round_times import RoundTimes

_BATCH_SIZES = 1, 8, 32, 64, 128, 1024
_REQUEST_ROUNDS = 30_000
# The search for drafts, for each 1,024 tokens of the longest text.
_SEARCH_SECONDS = 1e-6
# A batch's KV must fit beside the weights, so a large one has shorter contexts.
_KV_TOKENS = 400_000


class Shape(NamedTuple):
    hidden_size: int
    intermediate_size: int  # Of the experts that one token takes, together.
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int
    head_dim: int = 128
    share: float = 1  # Of a layer's experts that one token takes.

    @cache  # noqa: B019  # The few shapes live as long as the process.
    def costs(self) -> Costs:
        return Costs.of(SimpleNamespace(**self._asdict()))

    def seconds(self, load: Load, live_tokens: int) -> float:
        costs, rates = self.costs(), H100
        # Tokens are taken to choose their experts independently, and padding none.
        read = (1 - (1 - self.share) ** live_tokens) / self.share
        mlps = 3 * self.hidden_size * self.intermediate_size * self.num_hidden_layers
        return costs.pass_seconds(load) + (read - 1) * 2 * mlps / rates.bytes_per_second


SHAPES = {
    "Llama-3.1-8B": Shape(4096, 14336, 32, 32, 8, 128256),
    "Qwen3-30B-A3B": Shape(2048, 8 * 768, 48, 32, 4, 151936, share=8 / 128),
}


def speed_up(shape: Shape, answers: Sequence[Trace], batch: int) -> float:
    """Against passes of one token, over the same contexts."""
    sizes = {d: [t // (d + 1) for t in grid] for d, grid in GPU_TOKENS.items()}
    sizes[0], times = [batch], RoundTimes()
    most = max(drafts for drafts in sizes if batch <= sizes[drafts][-1])
    tuner = DraftTuner([*sizes], times, by_matches=True)
    queue = cycle(random.Random(0).sample(answers, len(answers)))
    running, at = [next(queue) for _ in range(batch)], [0] * batch
    in_flight: deque[tuple[int, float, np.ndarray]] = deque()
    ours = plain = 0.0
    for _ in range(_REQUEST_ROUNDS // min(batch, 32)):
        is_widest = batch == 1 and shape.share == 1
        drafts = most if is_widest else tuner.choose(batch, most, False)
        log, width = np.zeros((batch, 1, LOG_WIDTH), np.int32), drafts + 1
        lengths, tokens = [], 0
        for i, trace in enumerate(running):
            match, right = trace.tokens[at[i]]
            accepted = min(right, drafts, len(trace.tokens) - at[i] - 1)
            log[i, 0, [MATCHED, DRAFTED, ACCEPTED]] = match, drafts, accepted
            lengths.append(min(trace.start + at[i], _KV_TOKENS // batch))
            tokens, at[i] = tokens + 1 + accepted, at[i] + 1 + accepted
            if at[i] == len(trace.tokens):
                running[i], at[i] = next(queue), 0
        padded, context = sizes[drafts][bisect_left(sizes[drafts], batch)], sum(lengths)
        load = Load(padded * width, context, context * width)
        seconds = shape.seconds(load, batch * width)
        if most:
            seconds += 3 * H100.launch_seconds + _SEARCH_SECONDS * max(lengths) / 1024
        ours += seconds
        plain += tokens / batch * shape.seconds(Load(batch, context, context), batch)
        in_flight.append((drafts, seconds, log))
        if len(in_flight) == 2:  # A step is planned before the last one's output.
            drafts, seconds, log = in_flight.popleft()
            times.observe(batch, drafts, seconds)
            tuner.acceptance[False].observe(log, [1] * batch)
    return plain / ours


if __name__ == "__main__":
    files, tokenizer = files_and_tokenizer(__doc__)
    texts = {path.stem: traces(path, tokenizer, shares=False) for path in files}
    texts["no draft is right"] = [
        trace._replace(tokens=trace.tokens * (1, 0))
        for trace in next(iter(texts.values()))
    ]
    rows = [
        [model, text, *(speed_up(shape, answers, batch) for batch in _BATCH_SIZES)]
        for model, shape in SHAPES.items()
        for text, answers in texts.items()
    ]
    print(tabulate(rows, ["Shape", "Text", *_BATCH_SIZES], floatfmt=".3f"))
