"""Logs a worker's steps, whether the worker is ours or vLLM's."""

import threading
import time
from collections import Counter, deque
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput

from vllm_plugin_zero.engine.messages import get_plan, get_record
from vllm_plugin_zero.engine.work import Row, burst_rows, computed_tokens
from vllm_plugin_zero.hijack import apply_hijack
from vllm_plugin_zero.metrics.steps import Step
from vllm_plugin_zero.worker.outputs import amended


class _HostEvent:
    """A CUDA event's stand-in on the CPU, where the calling thread runs a stock step."""

    def record(self) -> None:
        self._time = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: "_HostEvent") -> float:
        return 1e3 * (end._time - self._time)


def _between(first: Any, second: Any) -> float:
    return first.elapsed_time(second) / 1e3


@dataclass
class _OpenStep:
    scheduled: SchedulerOutput
    prefill_lens: dict[str, int]
    kv_blocks: int
    launched: float
    start_mark: Any = None
    end_mark: Any = None
    encoder_marks: list[tuple[Any, Any]] = field(default_factory=list)
    launch_seconds: float = 0.0
    done: float = 0.0
    burst_seconds: float | None = None
    rows: list[Row] = field(default_factory=list)
    # If rounds lead a stock step: the mark between the two, and its host time.
    split: tuple[Any, float] | None = None


class Tracer:
    """Stands between a worker wrapper and its callers, from the first traced call on.

    A server never asks for a trace, so it never has one to grow.
    """

    def __init__(self, wrapper: Any, on_device: bool) -> None:
        events = {
            "cuda": partial(torch.cuda.Event, enable_timing=True),
            "cpu": _HostEvent,
        }
        # Events mark the device's work, and are read only once it has passed them.
        self._event: Any = events.get(wrapper.worker.device.type) if on_device else None
        self._lock = threading.Lock()  # Outputs may be read on another thread.
        self._open: _OpenStep | None = None
        self._unread: deque[_OpenStep] = deque()  # Until the device passes their marks.
        self._steps: list[Step] = []
        self._anchor: tuple[Any, float] | None = None  # A mark, and its host time.
        self._prefill_lens: dict[str, int] = {}
        self._blocks: dict[str, list[int]] = {}
        self._block_users: Counter[int] = Counter()

        runner = wrapper.worker.model_runner
        self._eager = wrapper.worker.model_config.enforce_eager
        self._device = getattr(runner, "zero_device", None)
        wrap = partial(apply_hijack, mode="wrap", reason="time each step")
        wrap(wrapper, "execute_model", self.execute_model)
        wrap(wrapper, "sample_tokens", self.sample_tokens)
        if self._device is not None:
            wrap(runner, "before_stock_step", self.lead)
        if self._event and getattr(runner, "supports_mm_inputs", False):
            wrap(runner.model_state, "execute_mm_encoder", self.encode)

    def execute_model(self, original: Any, scheduler_output: SchedulerOutput) -> Any:
        self._follow_requests(scheduler_output)
        if not scheduler_output.num_scheduled_tokens:
            return original(scheduler_output)
        if self._device is not None:
            self._device.fence()  # The runner would; its wait is not this step's time.
        lens = {
            r: self._prefill_lens.get(r, 0) for r in scheduler_output.num_scheduled_tokens
        }
        step = _OpenStep(
            scheduler_output, lens, len(self._block_users), time.perf_counter()
        )
        step.start_mark, self._open = self._mark(), step
        output = original(scheduler_output)
        return None if output is None else self._close(output)

    def sample_tokens(self, original: Any, *args: Any) -> Any:
        return self._close(original(*args))

    def lead(self, original: Any, step: SchedulerOutput) -> None:
        original(step)
        if self._open is not None and get_plan(step).leaders:
            self._open.split = self._mark(), time.perf_counter()

    def encode(
        self, original: Any, scheduled_encoder_inputs: dict[str, list[int]]
    ) -> None:
        start = self._mark()
        original(scheduled_encoder_inputs)
        if scheduled_encoder_inputs and self._open is not None:
            self._open.encoder_marks.append((start, self._mark()))

    def take(self) -> list[Step]:
        with self._lock:
            if self._event and self._unread and not self._unread[-1].end_mark.query():
                self._unread[-1].end_mark.synchronize()
            self._read_marks()
            steps, self._steps, self._anchor = self._steps, [], None
        return steps

    def _mark(self) -> Any:
        if self._event is None:
            return None
        (event := self._event()).record()
        return event

    def _follow_requests(self, step: SchedulerOutput) -> None:
        for request_id in chain(step.finished_req_ids, step.preempted_req_ids or ()):
            self._prefill_lens.pop(request_id, None)
            for block in self._blocks.pop(request_id, ()):
                self._block_users[block] -= 1
                if not self._block_users[block]:
                    del self._block_users[block]
        cached = step.scheduled_cached_reqs
        granted = list(zip(cached.req_ids, cached.new_block_ids, strict=True))
        for new in step.scheduled_new_reqs:
            self._prefill_lens[new.req_id] = len(new.prefill_token_ids)
            granted.append((new.req_id, new.block_ids))
        for request_id, groups in granted:
            if groups:
                blocks = [block for block in chain(*groups) if block]  # 0 is no block.
                self._blocks.setdefault(request_id, []).extend(blocks)
                self._block_users.update(blocks)

    def _close(self, output: Any) -> Any:
        step, self._open = self._open, None
        if step is None:
            return output
        step.end_mark = self._mark()
        step.launch_seconds = time.perf_counter() - step.launched

        def finish(result: ModelRunnerOutput) -> ModelRunnerOutput:
            step.done = time.perf_counter()
            with self._lock:
                self._unread += _parts(step, result)
                self._read_marks()
            return result

        # An early pipeline stage has no rows, and leaves the log to the last.
        is_pending = isinstance(output, AsyncModelRunnerOutput)
        has_rows = is_pending or getattr(output, "req_ids", None)
        return amended(output, finish) if has_rows else output

    def _read_marks(self) -> None:
        while self._unread and (not self._event or self._unread[0].end_mark.query()):
            step = self._unread.popleft()
            start = seconds = encoder = None
            if self._event:
                # Events have no absolute time, so each is placed after the one before.
                mark, when = self._anchor or (step.start_mark, step.launched)
                start = max(when + _between(mark, step.start_mark), step.launched)
                self._anchor = step.start_mark, start
                seconds = step.burst_seconds or _between(step.start_mark, step.end_mark)
                if step.encoder_marks:
                    encoder = sum(_between(*marks) for marks in step.encoder_marks)
            host = step.launched, step.launch_seconds, step.done
            replayed = step.burst_seconds is not None and not self._eager
            self._steps.append(
                Step(*host, start, seconds, encoder, step.kv_blocks, replayed, step.rows)
            )


def _parts(step: _OpenStep, output: ModelRunnerOutput) -> list[_OpenStep]:
    """A stock step and the rounds ahead of it count as two steps."""
    if (rounds := get_record(output).rounds) is None:
        return [replace(step, rows=_stock_rows(step, output, {}))]
    busy = rounds.timing.busy
    rows = burst_rows(rounds, computed_tokens(step.scheduled))
    burst = replace(step, rows=rows, burst_seconds=busy)
    if step.split is None:
        return [burst]
    mark, when = step.split
    gained = dict(zip(rounds.members, rounds.gained, strict=True))
    burst.end_mark, burst.encoder_marks = mark, []
    burst.launch_seconds = when - step.launched
    burst.done = min(max(when, step.launched + busy), step.done)
    stock = replace(step, start_mark=mark, rows=_stock_rows(step, output, gained))
    stock.launched = when
    stock.launch_seconds -= burst.launch_seconds
    return [burst, stock]


def _stock_rows(
    step: _OpenStep, output: ModelRunnerOutput, from_rounds: dict[str, int]
) -> list[Row]:
    rows, computed = [], computed_tokens(step.scheduled)
    for index, name in enumerate(output.req_ids):
        tokens = len(output.sampled_token_ids[index]) if output.sampled_token_ids else 0
        tokens -= from_rounds.get(name, 0)
        computed[name] += from_rounds.get(name, 0)
        drafted = accepted = 0
        if output.num_verified_tokens_per_req and tokens:
            drafted, accepted = output.num_verified_tokens_per_req[index], tokens - 1
        is_prefill = computed[name] < step.prefill_lens[name]
        counts = step.scheduled.num_scheduled_tokens[name], 1, tokens, drafted, accepted
        rows.append(Row(name, is_prefill, computed[name], *counts))
    return rows
