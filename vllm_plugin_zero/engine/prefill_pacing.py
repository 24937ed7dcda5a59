"""Keeps running streams flowing where a prefill occupies the engine's thread."""

from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler

from vllm_plugin_zero.config import Switches


class PrefillPacingScheduler(Scheduler):
    """Changes nothing on a device that runs stock steps in the background."""

    switches: Switches

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._stock_step_blocks = self.vllm_config.device_config.device_type == "cpu"

    def should_schedule(self) -> bool:
        # The engine starts a step before it hands out the last one's tokens, so streams
        # would wait out both steps. A request with no seat yet counts too, or two
        # steps' vacancies would be filled by one prefill of twice the length.
        if (
            self._stock_step_blocks
            and self.switches.burst_ms
            and self._blocker is None
            and any(request.num_in_flight_tokens for request in self.running)
            and (self.waiting or any(r.is_prefill_chunk for r in self.running))
        ):
            return False
        return super().should_schedule()
