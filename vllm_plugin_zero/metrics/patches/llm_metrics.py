"""Gives `LLM` its `metric` and `get_mlu_metrics`, and times its calls.

vLLM has no hook for any of this.
"""

from collections.abc import Callable
from typing import Any

from vllm import LLM

from vllm_plugin_zero.config import Switches
from vllm_plugin_zero.hijack import apply_hijack
from vllm_plugin_zero.metrics.arguments import get_mlu_metrics
from vllm_plugin_zero.metrics.recorder import Metric
from vllm_plugin_zero.upstream import names


def apply() -> None:
    if getattr(LLM, "get_mlu_metrics", get_mlu_metrics) is not get_mlu_metrics:
        return  # Cambricon's own plugin got here first.
    for name, patch, reason in (
        ("get_mlu_metrics", get_mlu_metrics, "benchmark scripts call it"),
        ("metric", _METRIC, "holds the iterations of one LLM"),
    ):
        apply_hijack(LLM, name, patch, mode="add", reason=reason)
    for name, wrapper, reason in (
        (names.RUN_ENGINE, _run, "each call is one iteration"),
        (names.RUN_POOLING_ENGINE, _run, "pooling calls take another route"),
        (names.ADD_REQUESTS, _add, "the engine starts as soon as it has a request"),
    ):
        apply_hijack(LLM, name, wrapper, mode="wrap", reason=reason)


def _metric(self: LLM) -> Metric:
    if "_zero_metric" not in vars(self):
        self._zero_metric = Metric(self)
    return self._zero_metric


_METRIC = property(_metric)


def _add(original: Callable[..., Any], self: LLM, *args: Any, **kwargs: Any) -> Any:
    if not Switches.from_env().records_metrics:
        return original(self, *args, **kwargs)
    with self.metric.timing():
        return original(self, *args, **kwargs)


def _run(original: Callable[..., Any], self: LLM, *args: Any, **kwargs: Any) -> Any:
    outputs = _add(original, self, *args, **kwargs)
    self.metric.finish(outputs)
    return outputs
