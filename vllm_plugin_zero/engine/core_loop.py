"""Decides when the engine's thread waits for a step's output."""

from collections.abc import Callable
from queue import Queue
from typing import Any

from vllm.v1.engine import EngineCoreRequestType
from vllm.v1.engine.core import EngineCore

from vllm_plugin_zero.hijack import apply_hijack

# A timed wait may oversleep by this much.
_OVERSLEEP_SECONDS = 3e-4


def install() -> None:
    reason = "keep the queue's last place for a prefill, or for the burst after it"
    apply_hijack(EngineCore, "step_with_batch_queue", _step, mode="wrap", reason=reason)


def _step(original: Callable[..., Any], self: EngineCore) -> Any:
    """vLLM takes a step's output only if its queue is full. If the scheduler instead
    declines to go on, vLLM takes the output in a further call and then sleeps."""
    outputs, launched = original(self)
    scheduler = self.scheduler
    if outputs is not None or not launched or not getattr(scheduler, "overlap", None):
        return outputs, launched
    if not scheduler.has_room():
        inputs = getattr(self, "input_queue", None)  # Only an engine process has one.
        if not (inputs and _request_arrives(inputs, scheduler.seconds_to_listen())):
            outputs, _ = original(self)
    return outputs, launched


def _request_arrives(inputs: Queue[Any], seconds: float) -> bool:
    """vLLM would notice a new request only once the oldest burst has ended."""
    if seconds <= _OVERSLEEP_SECONDS:
        return False
    with inputs.not_empty:
        if not inputs.not_empty.wait_for(
            lambda: inputs.queue, seconds - _OVERSLEEP_SECONDS
        ):
            return False
        return inputs.queue[0][0] == EngineCoreRequestType.ADD
