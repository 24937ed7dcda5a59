"""How long a step should last, by the clock."""

import math
from collections import deque
from typing import Any

from vllm.platforms import current_platform
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput

from vllm_plugin_zero.engine.messages import get_notes
from vllm_plugin_zero.engine.switches import hides_host

# A step outlasts this share of the host's latest turns.
_COVERED_SHARE, _REMEMBERED_TURNS = 0.95, 64


class Pacer:
    """Fills the time budget. For a host that cannot work while the device does."""

    def __init__(self, scheduler: Any) -> None:
        self.scheduler = scheduler

    def round_limits(
        self, step: SchedulerOutput, batch_size: int, drafts: int, after_stock_step: bool
    ) -> dict[str, int]:
        """Bounds on a burst's rounds, each under the name that the statistics give it."""
        switches, times = self.scheduler.switches, self.scheduler.round_times
        limits = {"VLLM_ZERO_MAX_ROUNDS": switches.max_rounds - after_stock_step}
        if not switches.burst_ms:
            return limits

        def fitting(round_seconds: float) -> dict[str, int]:
            own = self.stock_seconds(step, round_seconds) if after_stock_step else 0
            counts = self.timed_limits(round_seconds, own)
            return {name: max(n, int(not after_stock_step)) for name, n in counts.items()}

        seconds = times.estimate(batch_size, drafts)
        timed = fitting(seconds) if seconds else {"first measurement": 0}
        if not min(timed.values()) and not times.measured(batch_size, drafts):
            # A guess errs on the long side, and only a round can correct it.
            hopeful = min(fitting(times.shortest() or 1e-6).values())
            timed = {"first measurement": min(hopeful, 1)}
        return limits | timed

    def timed_limits(self, round_seconds: float, stock_seconds: float) -> dict[str, int]:
        left = max(self.scheduler.switches.burst_ms / 1e3 - stock_seconds, 0)
        return {"VLLM_ZERO_BURST_MS": int(left / round_seconds)}

    def stock_seconds(self, step: SchedulerOutput, round_seconds: float) -> float:
        """The time that vLLM's own part of the step is counted at."""
        return round_seconds

    def may_schedule(self) -> bool:
        return True

    def token_budget(self, limit: int) -> int:
        """Called before each step. `limit` is vLLM's own budget."""
        return limit

    def scheduled(self, step: SchedulerOutput) -> None:
        """Called once vLLM has counted the step's tokens as computed."""

    def observe(self, step: SchedulerOutput, output: ModelRunnerOutput) -> None:
        """Called with each step's output."""


class GapPacer(Pacer):
    """Keeps the device busy for as long as the host will need for the next step."""

    def __init__(self, scheduler: Any) -> None:
        super().__init__(scheduler)
        self.turns: deque[float] = deque(maxlen=_REMEMBERED_TURNS)

    def timed_limits(self, round_seconds: float, stock_seconds: float) -> dict[str, int]:
        turns = sorted(self.turns) or [0.0]
        # Rounds after a prefill delay its first token, so they cover only a typical turn.
        share = 0.5 if stock_seconds else _COVERED_SHARE
        gap = turns[int(share * (len(turns) - 1))] - stock_seconds
        hidden = {"host is hidden": math.ceil(gap / round_seconds)}
        return hidden | super().timed_limits(round_seconds, stock_seconds)

    def observe(self, step: SchedulerOutput, output: ModelRunnerOutput) -> None:
        if not self.scheduler.running:  # The next load may be nothing like the last.
            self.turns.clear()
        elif turn := get_notes(output).turn:
            self.turns.append(turn)


def make_pacer(scheduler: Any) -> Pacer:
    if hides_host(scheduler.vllm_config):
        return GapPacer(scheduler)
    name = getattr(type(current_platform), "pacer", None)
    return (resolve_obj_by_qualname(name) if name else Pacer)(scheduler)
