"""How long a step should last, by the clock."""

import math
from collections import defaultdict, deque
from collections.abc import Collection
from functools import partial
from statistics import median
from typing import Protocol

from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from vllm_plugin_zero.config import engine_switches, hides_host
from vllm_plugin_zero.engine.messages import get_plan
from vllm_plugin_zero.engine.record import Rounds
from vllm_plugin_zero.scheduler.round_times import RoundTimes

# A step that only decodes lasts this percentile of the host's recent turns.
_COVERED_SHARE, _REMEMBERED_TURNS = 0.75, 16


class Queues(Protocol):
    """The scheduler's requests."""

    running: list[Request]
    waiting: Collection[Request]


class Pacer:
    """Fills the time budget. For a host that cannot work while the device does."""

    def __init__(self, config: VllmConfig, queues: Queues) -> None:
        self.switches, self.queues = engine_switches(config), queues
        self.round_times = RoundTimes()

    def round_limits(
        self, step: SchedulerOutput, batch_size: int, drafts: int, leads: bool
    ) -> dict[str, int]:
        """Bounds on a burst's rounds, each under the name that the statistics give it.

        A burst that `leads` runs ahead of a stock step, and may have no rounds.
        """
        switches, times = self.switches, self.round_times
        limits = {"VLLM_ZERO_MAX_ROUNDS": switches.max_rounds - leads}
        if not switches.burst_ms:
            return limits

        def fitting(round_seconds: float) -> dict[str, int]:
            counts = self.timed_limits(step, round_seconds, leads)
            return {name: max(n, int(not leads)) for name, n in counts.items()}

        seconds = times.estimate(batch_size, drafts)
        timed = fitting(seconds) if seconds else {"first measurement": 0}
        if not min(timed.values()) and not times.measured(batch_size, drafts):
            # An unmeasured batch size is overestimated, so run one round to time it.
            hopeful = min(fitting(times.shortest() or 1e-6).values())
            timed = {"first measurement": min(hopeful, 1)}
        return limits | timed

    def timed_limits(
        self, step: SchedulerOutput, round_seconds: float, leads: bool
    ) -> dict[str, int]:
        own = self.stock_seconds(step, round_seconds) if leads else 0
        left = max(self.switches.burst_ms / 1e3 - own, 0)
        return {"VLLM_ZERO_BURST_MS": int(left / round_seconds)}

    def stock_seconds(self, step: SchedulerOutput, round_seconds: float) -> float:
        """The expected time of the stock step that the rounds run ahead of."""
        return round_seconds

    def may_schedule(self, bursts: bool) -> bool:
        return True

    def token_budget(self, limit: int) -> int:
        """Called before each step. `limit` is vLLM's own budget."""
        return limit

    def scheduled(self, step: SchedulerOutput) -> None:
        """Called once vLLM has counted the step's tokens as computed."""

    def observe(self, step: SchedulerOutput, rounds: Rounds | None, turn: float) -> None:
        """Called with each step's output. `turn` is the host's time for the step."""
        if rounds is not None:
            for drafts, number, seconds in rounds.spans:
                self.round_times.observe(len(rounds.members), drafts, seconds / number)


class GapPacer(Pacer):
    """Keeps the device busy for as long as the host takes to launch a step."""

    def __init__(self, config: VllmConfig, queues: Queues) -> None:
        super().__init__(config, queues)
        # By whether the turn launched a stock step, which takes far longer than a burst.
        self.turns: dict[bool, deque[float]] = defaultdict(
            partial(deque, maxlen=_REMEMBERED_TURNS)
        )

    def timed_limits(
        self, step: SchedulerOutput, round_seconds: float, leads: bool
    ) -> dict[str, int]:
        turns = sorted(self.turns[leads]) or [0.0]
        if leads and not self.queues.waiting:
            # Any excess delays first tokens, unless requests are queueing anyway.
            rounds = round(median(turns) / round_seconds)
        else:
            turn = turns[int(_COVERED_SHARE * (len(turns) - 1))]
            rounds = math.ceil(turn / round_seconds)
        hidden = {"host is hidden": rounds - leads}
        return hidden | super().timed_limits(step, round_seconds, leads)

    def observe(self, step: SchedulerOutput, rounds: Rounds | None, turn: float) -> None:
        super().observe(step, rounds, turn)
        if not self.queues.running:  # The next load may be nothing like the last.
            self.turns.clear()
        elif step.num_scheduled_tokens:
            self.turns[not get_plan(step).replaces_step].append(turn)


def make_pacer(config: VllmConfig, queues: Queues) -> Pacer:
    if hides_host(config):
        return GapPacer(config, queues)
    name = getattr(type(current_platform), "pacer", None)
    return (resolve_obj_by_qualname(name) if name else Pacer)(config, queues)
