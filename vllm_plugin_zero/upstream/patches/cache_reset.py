"""Lets `reset_prefix_cache` run in an engine that returns routed experts.

A reset starts a new generation of stored experts. The worker asserts that no step of the
old one is in flight by then, but under async scheduling vLLM does not wait for them.
"""

from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import EngineCore

from vllm_plugin_zero.hijack import Original, patches


@patches(EngineCore, "reset_prefix_cache")
def _reset(original: Original, self: EngineCore, *args: Any, **kwargs: Any) -> bool:
    done = original(self, *args, **kwargs)
    if done and self.vllm_config.aux_output_config.enabled:
        # The engine's own queue, which shrinks as its loop takes each step's output.
        self.scheduler.zero_steps_before_reset = self.batch_queue
    return done


@patches(Scheduler, "should_schedule")
def _should(original: Original, self: Scheduler) -> bool:
    if getattr(self, "zero_steps_before_reset", None):
        return False
    self.zero_steps_before_reset = None
    return original(self)
