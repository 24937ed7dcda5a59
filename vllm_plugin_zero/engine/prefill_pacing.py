"""Keeps running streams flowing where a prefill occupies the engine's thread."""

import math
import time
from collections.abc import Iterable
from itertools import chain
from typing import Any, NamedTuple

from vllm.sampling_params import RequestOutputKind
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from vllm_plugin_zero.config import Switches
from vllm_plugin_zero.engine.pacing import steps_block_host
from vllm_plugin_zero.engine.setup import prefill_is_timed
from vllm_plugin_zero.upstream.scheduler import BaseScheduler

# What a step with a prefill chunk should take while a stream waits for its next token.
_STEP_SECONDS = 0.18
# Below this, reading the weights takes longer than using them.
_MIN_CHUNK = 16
# The weight that the past keeps at each measurement.
_DECAY = 0.6


class Span(NamedTuple):
    """Consecutive tokens of one request."""

    position: int
    tokens: int


class StepTimes:
    """Predicts a step's time from its tokens, which cost more the later they come."""

    def __init__(self, hidden_size: int) -> None:
        # The position at which a token's attention costs about as much as its weights.
        self._crossover = 4 * hidden_size
        self._work = self._seconds = 0.0

    def work(self, spans: Iterable[Span]) -> float:
        """The integral of `crossover + position` over the tokens."""
        return sum(n * (self._crossover + position + n / 2) for position, n in spans)

    def observe(self, work: float, seconds: float) -> None:
        # Sums, so that a short prompt, which is mostly overhead, counts for little.
        self._work = _DECAY * self._work + work
        self._seconds = _DECAY * self._seconds + seconds

    def tokens_within(self, seconds: float, spans: Iterable[Span]) -> int:
        """How many tokens fit, taken in order. None do before a measurement."""
        left, tokens = seconds * self._work / (self._seconds or math.inf), 0
        for span in spans:
            if (work := self.work([span])) > left:
                cost = self._crossover + span.position
                return tokens + int(math.sqrt(cost**2 + 2 * left) - cost)
            left, tokens = left - work, tokens + span.tokens
        return tokens


class PrefillPacingScheduler(BaseScheduler):
    """Changes nothing on a device that runs stock steps in the background."""

    switches: Switches
    blocker: str | None  # Why the engine never bursts.
    max_num_scheduled_tokens: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._stock_step_blocks = steps_block_host()
        self._sizes_chunks = prefill_is_timed(self.vllm_config)
        self._step_times = StepTimes(self.vllm_config.model_config.get_hidden_size())
        # The prefill step being timed: the step, its work and when it began.
        self._timed: tuple[SchedulerOutput, float, float] | None = None

    def should_schedule(self) -> bool:
        # The engine starts a step before it hands out the last one's tokens, so streams
        # would wait out both steps. A request with no seat yet counts too, or two
        # steps' vacancies would be filled by one prefill of twice the length.
        if (
            self._stock_step_blocks
            and self.switches.burst_ms
            and any(request.num_in_flight_tokens for request in self.running)
            and self._prefill_is_due()
            and (self.blocker is None or self._stream_waits())
        ):
            return False
        return super().should_schedule()

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        # Without a time budget no clock may decide, as under an external launcher.
        if not (self._sizes_chunks and self.switches.burst_ms and self._prefill_is_due()):
            return super().schedule(*args, **kwargs)
        limit, start = self.max_num_scheduled_tokens, time.perf_counter()
        if self._stream_waits():
            self.max_num_scheduled_tokens = min(self._token_budget(), limit)
        try:
            step = super().schedule(*args, **kwargs)
        finally:
            self.max_num_scheduled_tokens = limit
        scheduled = step.num_scheduled_tokens
        if max(scheduled.values(), default=0) > self.num_spec_tokens + 1:
            work = self._step_times.work(
                Span(self.requests[request_id].num_computed_tokens - tokens, tokens)
                for request_id, tokens in scheduled.items()
            )
            self._timed = step, work, start
        return step

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        if self._timed is not None and self._timed[0] is scheduler_output:
            (_, work, start), self._timed = self._timed, None
            self._step_times.observe(work, time.perf_counter() - start)
        return super().update_from_output(scheduler_output, model_runner_output)

    def _prefill_is_due(self) -> bool:
        return bool(self.waiting) or any(r.is_prefill_chunk for r in self.running)

    def _stream_waits(self) -> bool:
        """Whether anybody reads tokens as they come. In an offline batch nobody does."""
        return self._sizes_chunks and any(
            not request.is_prefill_chunk and _is_streamed(request)
            for request in self.running
        )

    def _token_budget(self) -> int:
        width = self.num_spec_tokens + 1
        decodes = [
            Span(r.num_computed_tokens, width)
            for r in self.running
            if not r.is_prefill_chunk
        ]
        started = (
            Span(r.num_computed_tokens, r.num_tokens - r.num_computed_tokens)
            for r in self.running
            if r.is_prefill_chunk
        )
        # A hit in the prefix cache may start these anywhere, so assume the worst.
        queued = (Span(r.num_tokens, r.num_tokens) for r in self.waiting)
        spans = chain(decodes, started, queued)
        fitting = self._step_times.tokens_within(_STEP_SECONDS, spans)
        # However slow the decodes are, prefills keep half of the step.
        decode_tokens = width * len(decodes)
        return max(fitting, decode_tokens + max(decode_tokens, _MIN_CHUNK))


def _is_streamed(request: Request) -> bool:
    params = request.sampling_params
    return params is not None and params.output_kind != RequestOutputKind.FINAL_ONLY
