"""Rounds and bursts: the same code on every device, and none of it imports vLLM."""

from vllm_plugin_zero.config import is_zero_no_thread
from vllm_plugin_zero.executor.queries import QueryInfo, QueryManager
from vllm_plugin_zero.executor.state_machine import SpecStepKind, ZeroOverheadSpecContext
from vllm_plugin_zero.executor.streams import zero_overhead_stream

__all__ = [
    "QueryInfo",
    "QueryManager",
    "SpecStepKind",
    "ZeroOverheadSpecContext",
    "is_zero_no_thread",
    "zero_overhead_stream",
]
