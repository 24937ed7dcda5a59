"""How long a step should last, by the clock."""

import math
from collections import defaultdict, deque
from functools import partial
from statistics import median
from typing import Any

from vllm.platforms import current_platform
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput

from vllm_plugin_zero.engine.messages import get_notes, get_plan
from vllm_plugin_zero.engine.switches import hides_host

# A step that only decodes outlasts this share of the host's latest turns.
_COVERED_SHARE, _REMEMBERED_TURNS = 0.75, 16


class Pacer:
    """Fills the time budget. For a host that cannot work while the device does."""

    def __init__(self, scheduler: Any) -> None:
        self.scheduler = scheduler

    def round_limits(
        self, step: SchedulerOutput, batch_size: int, drafts: int, leads: bool
    ) -> dict[str, int]:
        """Bounds on a burst's rounds, each under the name that the statistics give it.

        A burst that `leads` runs ahead of a stock step, and may have no rounds.
        """
        switches, times = self.scheduler.switches, self.scheduler.round_times
        limits = {"VLLM_ZERO_MAX_ROUNDS": switches.max_rounds - leads}
        if not switches.burst_ms:
            return limits

        def fitting(round_seconds: float) -> dict[str, int]:
            counts = self.timed_limits(step, round_seconds, leads)
            return {name: max(n, int(not leads)) for name, n in counts.items()}

        seconds = times.estimate(batch_size, drafts)
        timed = fitting(seconds) if seconds else {"first measurement": 0}
        if not min(timed.values()) and not times.measured(batch_size, drafts):
            # A guess errs on the long side, and only a round can correct it.
            hopeful = min(fitting(times.shortest() or 1e-6).values())
            timed = {"first measurement": min(hopeful, 1)}
        return limits | timed

    def timed_limits(
        self, step: SchedulerOutput, round_seconds: float, leads: bool
    ) -> dict[str, int]:
        own = self.stock_seconds(step, round_seconds) if leads else 0
        left = max(self.scheduler.switches.burst_ms / 1e3 - own, 0)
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
    """Keeps the device busy for as long as the host takes to launch a step."""

    def __init__(self, scheduler: Any) -> None:
        super().__init__(scheduler)
        # By whether the turn launched a stock step, which takes far longer than a burst.
        self.turns: dict[bool, deque[float]] = defaultdict(
            partial(deque, maxlen=_REMEMBERED_TURNS)
        )

    def timed_limits(
        self, step: SchedulerOutput, round_seconds: float, leads: bool
    ) -> dict[str, int]:
        turns = sorted(self.turns[leads]) or [0.0]
        if leads and not self.scheduler.waiting:
            # Any excess delays first tokens, unless requests are queueing anyway.
            rounds = round(median(turns) / round_seconds)
        else:
            turn = turns[int(_COVERED_SHARE * (len(turns) - 1))]
            rounds = math.ceil(turn / round_seconds)
        hidden = {"host is hidden": rounds - leads}
        return hidden | super().timed_limits(step, round_seconds, leads)

    def observe(self, step: SchedulerOutput, output: ModelRunnerOutput) -> None:
        if not self.scheduler.running:  # The next load may be nothing like the last.
            self.turns.clear()
        elif step.num_scheduled_tokens and (turn := get_notes(output).turn):
            self.turns[not get_plan(step).replaces_step].append(turn)


def make_pacer(scheduler: Any) -> Pacer:
    if hides_host(scheduler.vllm_config):
        return GapPacer(scheduler)
    name = getattr(type(current_platform), "pacer", None)
    return (resolve_obj_by_qualname(name) if name else Pacer)(scheduler)
