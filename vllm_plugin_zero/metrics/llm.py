"""Gives `LLM` its `metric` and `get_mlu_metrics`, and times its calls."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

from vllm import LLM

from vllm_plugin_zero.config import Switches
from vllm_plugin_zero.hijack import Original, patches
from vllm_plugin_zero.log import logger
from vllm_plugin_zero.metrics.iteration import Iteration
from vllm_plugin_zero.metrics.recorder import Metric
from vllm_plugin_zero.metrics.report import Report
from vllm_plugin_zero.upstream import names


def _metric(self: LLM) -> Metric:
    """Holds the iterations of one `LLM`."""
    if "_zero_metric" not in vars(self):
        self._zero_metric = Metric(self)
    return self._zero_metric


patches(LLM, "metric", "add")(property(_metric))


@patches(LLM, names.ADD_REQUESTS)
def _add(original: Original, self: LLM, *args: Any, **kwargs: Any) -> Any:
    """The engine starts as soon as it has a request."""
    if not Switches.from_env().records_metrics:
        return original(self, *args, **kwargs)
    with self.metric.timing():
        return original(self, *args, **kwargs)


@patches(LLM, names.RUN_ENGINE)
@patches(LLM, names.RUN_POOLING_ENGINE)
def _run(original: Original, self: LLM, *args: Any, **kwargs: Any) -> Any:
    """Each call is one iteration."""
    outputs = _add(original, self, *args, **kwargs)
    self.metric.finish(outputs)
    return outputs


@patches(LLM, "get_mlu_metrics", "add")
def get_mlu_metrics(
    self: Any,
    metrics_idx_start: int = 0,
    only_average: bool = False,
    input_len: int | None = None,
    output_len: int | None = None,
    tp_nums: int | None = None,
    quantization: str | None = None,
    show_per_iter: bool = False,
    is_embedding_task: bool | None = None,
    mm_kwargs: Mapping[str, Any] | None = None,
    total_prefill_steps: int | None = None,
    num_speculative_tokens: int | None = None,
    dp_size: int | None = None,
) -> Report | None:
    """Print and return the latency, throughput and efficiency of past calls.

    Each `generate`, `chat` or `embed` made under VLLM_LATENCY_DEBUG is one iteration.
    `metrics_idx_start` skips warm-up iterations, `only_average` prints just the mean
    and `show_per_iter` just the latest. `dp_size` scales batch size and throughput,
    and `mm_kwargs` become columns. The other arguments are measured anyway, so a
    given value is only checked.
    """
    iterations = self.metric.iterations()
    if not iterations:
        if Switches.from_env().records_metrics:
            raise ValueError(
                "there is no iteration yet: call generate() or embed() first"
            )
        logger.warning(
            "get_mlu_metrics() has nothing to report: set VLLM_LATENCY_DEBUG=1 (or "
            "VLLM_LATENCY_DEBUG_NO_DEVICE=1) before generating."
        )
        return None
    if dp_size is not None and not (isinstance(dp_size, Integral) and dp_size >= 1):
        raise ValueError(f"dp_size={dp_size!r} must be an integer of at least 1")
    if mm_kwargs is not None and not isinstance(mm_kwargs, Mapping):
        raise ValueError(f"mm_kwargs={mm_kwargs!r} must map column names to values")

    iterations = _from(metrics_idx_start, iterations)
    environment = self.metric.environment()
    shown = iterations[-1:] if show_per_iter else iterations
    drafts = environment["num_speculative_tokens"]

    def seen(column: str) -> list[Any]:
        return [it.columns[column] for it in shown if column in it.columns]

    for name, given, measured in (
        ("input_len", input_len, seen("input len")),
        ("output_len", output_len, seen("output len")),
        ("total_prefill_steps", total_prefill_steps, seen("prefill steps")),
        ("is_embedding_task", is_embedding_task, [not seen("output len")]),
        ("tp_nums", tp_nums, [environment["tp"]]),
        ("quantization", quantization, [environment["quantization"]]),
        ("num_speculative_tokens", num_speculative_tokens, [drafts]),
        # A script may well scale the figures of an engine that ran alone.
        ("dp_size", dp_size, [environment["dp"]] if environment["dp"] > 1 else []),
    ):
        others = [value for value in measured if value != given]
        if given is not None and others:
            message = "get_mlu_metrics() was given %s=%r, but %r is what ran."
            logger.warning(message, name, given, others[0])
    environment["dp"] = int(dp_size or environment["dp"])
    self.metric.last_report = report = Report(iterations, environment, mm_kwargs or {})
    print(report.table(only_average, show_per_iter))
    return report


def _from(start: int, iterations: list[Iteration]) -> list[Iteration]:
    oldest, newest = iterations[0].index, iterations[-1].index
    if not isinstance(start, Integral) or not 0 <= start <= newest:
        raise ValueError(
            f"metrics_idx_start={start!r} is out of range: the recorded iterations "
            f"are 0 to {newest}"
        )
    if start < oldest:
        logger.warning(
            "Only the last %d iterations are kept, so the report starts at %d.",
            len(iterations),
            oldest,
        )
    return iterations[max(start - oldest, 0) :]
