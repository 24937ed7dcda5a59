"""`llm.metric`: the iterations of one `LLM`."""

import os
import time
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from importlib.metadata import version
from typing import Any

from vllm_plugin_zero.config import Switches
from vllm_plugin_zero.engine.setup import has_our_scheduler
from vllm_plugin_zero.engine.work import Row, step_work
from vllm_plugin_zero.metrics import csv_file
from vllm_plugin_zero.metrics.iteration import Iteration, Setting, summarize
from vllm_plugin_zero.metrics.report import Report
from vllm_plugin_zero.metrics.steps import Call, Step, sequence_id

MAX_ITERATIONS = 2048
# Requests and rows of steps are kept for the newest iterations only.
_MAX_DETAILS = 50_000
# Steps stay with the workers until a report needs them or this much has gathered,
# so that most calls pay for no round trip.
_FETCH_AFTER_CALLS, _FETCH_AFTER_TOKENS = 256, 200_000


class Metric:
    def __init__(self, llm: Any) -> None:
        self._llm = weakref.proxy(llm)
        self._config = llm.llm_engine.vllm_config
        self._hardware: dict[str, Any] = {}  # Set once the workers trace.
        self._on_device = False
        self._started: float | None = None
        self._unfetched: list[Call] = []
        self._unfetched_tokens = 0
        self._iterations: deque[Iteration] = deque(maxlen=MAX_ITERATIONS)
        self._count = 0
        self.last_report: Report | None = None

    def reset_metric(self) -> None:
        """Forget every iteration and the last report."""
        if self._hardware:
            self._fetch()
        self._iterations.clear()
        self._count, self.last_report = 0, None

    def to_csv(
        self, filename: str | os.PathLike[str], show_per_iter: bool = False
    ) -> None:
        """Append the last report's mean, or with `show_per_iter` its last iteration."""
        if self.last_report is None:
            raise ValueError("there is no report to save: call get_mlu_metrics() first")
        csv_file.append_row(filename, self.last_report.csv_row(show_per_iter))

    @contextmanager
    def timing(self) -> Iterator[None]:
        """Cover part of a call. The engine starts on the first request that is added."""
        if self._started is None:
            if not self._hardware:
                self._on_device = not Switches.from_env().latency_debug_no_device
                self._hardware = self._ask("start", self._on_device)[-1]
            self._started = time.perf_counter()
        try:
            yield
        except BaseException:
            self._started = None
            raise

    def finish(self, outputs: Sequence[Any]) -> None:
        """Close the call that `timing` opened."""
        started, self._started = self._started, None
        if started is None or not outputs:
            return
        ended = time.perf_counter()
        lengths: dict[str, tuple[int, int | None]] = {}
        for output in outputs:
            input_len = len(output.prompt_token_ids or ())
            if isinstance(output.outputs, list):
                for sample in output.outputs:
                    name = f"{output.request_id}/{sample.index}"
                    lengths[name] = input_len, len(sample.token_ids)
                    self._unfetched_tokens += len(sample.token_ids)
            else:
                lengths[f"{output.request_id}/0"] = input_len, None
        self._unfetched.append(Call(started, ended, lengths))
        if (
            len(self._unfetched) >= _FETCH_AFTER_CALLS
            or self._unfetched_tokens >= _FETCH_AFTER_TOKENS
        ):
            self._fetch()

    def iterations(self) -> list[Iteration]:
        if self._unfetched:
            self._fetch()
        return list(self._iterations)

    def environment(self) -> dict[str, Any]:
        model, parallel = self._config.model_config, self._config.parallel_config
        return {
            "model": model.model,
            "weight dtype": model.quantization or str(model.dtype).removeprefix("torch."),
            "quantization": model.quantization,
            "tp": parallel.tensor_parallel_size,
            "dp": parallel.data_parallel_size,
            "num_speculative_tokens": self._config.num_speculative_tokens,
            "device": self._hardware["device"],
            "peaks": self._hardware.get("peaks"),
            "zero_overhead": has_our_scheduler(self._config),
            "versions": {
                name: version(name) for name in ("vllm-plugin-zero", "vllm", "torch")
            },
        }

    def _ask(self, *command: Any) -> list[Any]:
        return self._llm.collective_rpc("zero_trace", args=command)

    def _fetch(self) -> None:
        before = time.perf_counter()
        # Only the worker whose outputs the engine reads has a log.
        now, logged = max(self._ask("take"), key=lambda reply: len(reply[1]))
        after = time.perf_counter()
        # A worker on another host has another clock.
        skew = 0 if before <= now <= after else (before + after) / 2 - now

        calls, self._unfetched, self._unfetched_tokens = self._unfetched, [], 0
        owners = {name: i for i, call in enumerate(calls) for name in call.lengths}
        steps: list[list[Step]] = [[] for _ in calls]
        for *fields, rows in logged:
            step = Step._make([*fields, [Row(*row) for row in rows]]).shifted(skew)
            names = (sequence_id(row.request_id) for row in step.rows)
            for owner in {owners[name] for name in names if name in owners}:
                steps[owner].append(step)
        for call, own in zip(calls, steps, strict=True):
            self._iterations.append(summarize(self._count, call, own, self._setting))
            self._count += 1
        self._drop_old_details()

    def _drop_old_details(self) -> None:
        kept = 0
        for iteration in reversed(self._iterations):
            if kept > _MAX_DETAILS:
                iteration.requests, iteration.steps = [], []
                iteration.call.lengths.clear()
            kept += len(iteration.requests) + sum(len(s.rows) for s in iteration.steps)

    @cached_property
    def _setting(self) -> Setting:
        # Imported late: a CPU worker must prepare before vLLM's layers load.
        from vllm_plugin_zero.metrics.analytic import analytic_model

        config, hardware = self._config, self._hardware
        model, peaks = analytic_model(config, hardware["weights"]), {}
        if self._on_device and model is not None:
            peaks = hardware["peaks"] = self._ask("peaks")[-1]
        return Setting(
            config.num_speculative_tokens,
            may_draft=has_our_scheduler(config),
            multimodal=config.model_config.supports_multimodal_inputs,
            work=partial(step_work, model) if peaks else None,
            peak_flops=peaks["flops"] if peaks else None,
            peak_bytes=peaks["bytes"] if peaks else None,
            **hardware["memory"],
        )
