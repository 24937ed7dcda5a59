"""Keeps running streams flowing where a prefill occupies the engine's thread."""

import math
import time
from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

from vllm.config import VllmConfig
from vllm.sampling_params import RequestOutputKind
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from vllm_plugin_zero.cpu.patches.prefill_budget import TIMED_PREFILL
from vllm_plugin_zero.engine.record import StepRecord
from vllm_plugin_zero.engine.work import computed_tokens
from vllm_plugin_zero.scheduler.pacing import Pacer, Queues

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

    def seconds(self, spans: Iterable[Span]) -> float:
        """Infinite before a measurement."""
        return self.work(spans) * self._seconds / self._work if self._work else math.inf

    def tokens_within(self, seconds: float, spans: Iterable[Span]) -> int:
        """How many tokens fit, taken in order. None do before a measurement."""
        left, tokens = seconds * self._work / (self._seconds or math.inf), 0
        for span in spans:
            if (work := self.work([span])) > left:
                cost = self._crossover + span.position
                return tokens + int(math.sqrt(cost**2 + 2 * left) - cost)
            left, tokens = left - work, tokens + span.tokens
        return tokens


def prefill_is_timed(config: VllmConfig) -> bool:
    """Whether the scheduler may cut prompts wherever their measured time suggests."""
    scheduling, extras = config.scheduler_config, config.additional_config
    return (
        isinstance(extras, dict)
        and TIMED_PREFILL in extras
        and scheduling.enable_chunked_prefill
        # An image that no chunk could hold would never be scheduled.
        and not scheduling.disable_chunked_mm_input
    )


class SharedCoresPacer(Pacer):
    """With `VLLM_ZERO_BURST_MS=0` it changes nothing, so that no clock decides."""

    def __init__(self, config: VllmConfig, queues: Queues) -> None:
        super().__init__(config, queues)
        self._width = config.num_speculative_tokens + 1
        self._sizes_chunks = prefill_is_timed(config)
        self._step_times = StepTimes(config.model_config.get_hidden_size())
        self._began = 0.0  # When the latest step's scheduling began.
        # The prefill step being timed: the step, its work and when it began.
        self._timed: tuple[SchedulerOutput, float, float] | None = None

    def may_schedule(self, bursts: bool) -> bool:
        # The engine starts a step before it hands out the last one's tokens, so streams
        # would wait out both steps. Count waiting requests even when `max_num_seqs` is
        # reached, or one prefill would fill the vacancies of two steps.
        return not (
            self.switches.burst_ms
            and any(request.num_in_flight_tokens for request in self.queues.running)
            and self._prefill_is_due()
            and (bursts or self._stream_waits())
        )

    def token_budget(self, limit: int) -> int:
        self._began = time.perf_counter()
        timed = self.switches.burst_ms and self._prefill_is_due()
        return (
            min(self._timed_budget(), limit) if timed and self._stream_waits() else limit
        )

    def stock_seconds(self, step: SchedulerOutput, round_seconds: float) -> float:
        return self._step_times.seconds(_spans(step))

    def scheduled(self, step: SchedulerOutput) -> None:
        longest = max(step.num_scheduled_tokens.values(), default=0)
        if longest > self._width:
            self._timed = step, self._step_times.work(_spans(step)), self._began

    def observe(self, step: SchedulerOutput, record: StepRecord) -> None:
        super().observe(step, record)
        if self._timed is not None and self._timed[0] is step:
            (_, work, start), self._timed = self._timed, None
            in_rounds = record.rounds.timing.busy if record.rounds else 0
            self._step_times.observe(work, time.perf_counter() - start - in_rounds)

    def _prefill_is_due(self) -> bool:
        running, waiting = self.queues.running, self.queues.waiting
        return bool(waiting) or any(r.is_prefill_chunk for r in running)

    def _stream_waits(self) -> bool:
        """Whether anybody reads tokens as they come. In an offline batch nobody does."""
        return self._sizes_chunks and any(
            not request.is_prefill_chunk and _is_streamed(request)
            for request in self.queues.running
        )

    def _timed_budget(self) -> int:
        running, width = self.queues.running, self._width
        decodes = [
            Span(r.num_computed_tokens, width) for r in running if not r.is_prefill_chunk
        ]
        started = (
            Span(r.num_computed_tokens, r.num_tokens - r.num_computed_tokens)
            for r in running
            if r.is_prefill_chunk
        )
        # A hit in the prefix cache may start these anywhere, so assume the worst.
        queued = (Span(r.num_tokens, r.num_tokens) for r in self.queues.waiting)
        spans = chain(decodes, started, queued)
        fitting = self._step_times.tokens_within(_STEP_SECONDS, spans)
        # However slow the decodes are, prefills keep half of the step.
        decode_tokens = width * len(decodes)
        return max(fitting, decode_tokens + max(decode_tokens, _MIN_CHUNK))


def _spans(step: SchedulerOutput) -> list[Span]:
    computed = computed_tokens(step)
    return [Span(computed[name], n) for name, n in step.num_scheduled_tokens.items()]


def _is_streamed(request: Request) -> bool:
    params = request.sampling_params
    return params is not None and params.output_kind != RequestOutputKind.FINAL_ONLY
