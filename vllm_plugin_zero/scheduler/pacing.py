"""How long a step should last, by the clock."""

import math
from collections import deque
from collections.abc import Collection
from statistics import median
from typing import NamedTuple, Protocol

from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from vllm_plugin_zero.config import engine_switches, hides_host
from vllm_plugin_zero.engine.record import StepRecord
from vllm_plugin_zero.scheduler.round_times import RoundTimes

# What remains of a step's length after each step, by whether it has a stock step.
_SHRINK = {False: 0.985, True: 0.97}
# Idle time of up to this share of a round is no reason to add one. The second is for a
# step in which a round too many delays a first token.
_TOLERATED, _TOLERATED_FOR_FIRST_TOKEN = 1 / 8, 1 / 3
# After rounds have hidden nothing, so many stock steps go without: first, and at most.
_FIRST_REST, _LONGEST_REST = 6, 384
_STEPS_UNTIL_REPORT = 3
# A host whose step takes so many rounds hands out first tokens before it launches more.
_SLOW_HOST = 1.5
# A prefill takes a GPU about one round longer for so many tokens.
_TOKENS_IN_A_ROUND = 512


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

    def may_lead(self) -> bool:
        """False if no rounds can fit ahead of a stock step, which spares their plan."""
        return True

    def token_budget(self, limit: int) -> int:
        """Called before each step. `limit` is vLLM's own budget."""
        return limit

    def scheduled(self, step: SchedulerOutput) -> None:
        """Called once vLLM has counted the step's tokens as computed."""

    def observe(self, step: SchedulerOutput, record: StepRecord) -> None:
        """Called with each step's output."""
        if (rounds := record.rounds) is not None:
            for drafts, number, seconds in rounds.spans:
                self.round_times.observe(len(rounds.members), drafts, seconds / number)


class _Report(NamedTuple):
    """The device's seconds for one step."""

    one_round: float
    rounds: float
    tolerated: float
    stock: float = 0.0  # An estimate of its work.
    idle: float = 0.0
    overlapped: bool = False
    held: bool = False  # Whether the next step waited for this one's output.


class GapPacer(Pacer):
    """Gives a step the fewest rounds that keep the device from waiting for the host.

    Steps shrink until the device reports idle time, and then grow by it. Idle time that
    may follow a wait of the host does not count: more rounds would only prolong that.
    """

    def __init__(self, config: VllmConfig, queues: Queues) -> None:
        super().__init__(config, queues)
        # By whether the step has a stock step: its seconds, and those that the last
        # three would have needed if they were too short.
        self.lengths = {False: 0.0, True: 0.0}
        self._needed = {leads: deque([0.0] * 3, maxlen=3) for leads in self.lengths}
        self._last: _Report | None = None
        self._rest = self._last_rest = 0
        self._admitting: SchedulerOutput | None = None  # The latest, if it has newcomers.
        self._held = False

    def may_schedule(self, bursts: bool) -> bool:
        is_slow = self._last and self.lengths[False] > _SLOW_HOST * self._last.one_round
        # Behind a queue, the wait would cost rounds, unless stock steps get none anyway.
        is_cheap = not self.queues.waiting or self._rest > 0
        self._held |= bool(self._admitting and is_slow and is_cheap)
        return not self._held

    def scheduled(self, step: SchedulerOutput) -> None:
        admits = step.scheduled_new_reqs and self.switches.burst_ms
        self._admitting = step if admits else None

    def may_lead(self) -> bool:
        has_gap = self.lengths[True] > self.round_times.shortest()
        return has_gap or not self.switches.burst_ms

    def timed_limits(
        self, step: SchedulerOutput, round_seconds: float, leads: bool
    ) -> dict[str, int]:
        own = self.stock_seconds(step, round_seconds) if leads else 0
        fitting = (self.lengths[leads] - own) / round_seconds
        rounds = math.ceil(fitting - self._tolerated(step))
        if leads and self._rest > 0:
            rounds = 0
        elif leads and rounds > 0 and self._last_rest:  # Try one step at a time.
            self._rest = _STEPS_UNTIL_REPORT
        hidden = {"host is hidden": rounds}
        return hidden | super().timed_limits(step, round_seconds, leads)

    def stock_seconds(self, step: SchedulerOutput, round_seconds: float) -> float:
        rounds = step.total_num_scheduled_tokens / _TOKENS_IN_A_ROUND
        return round_seconds + rounds * self.round_times.shortest()

    def observe(self, step: SchedulerOutput, record: StepRecord) -> None:
        super().observe(step, record)
        rounds, stock, last = record.rounds, record.stock, self._last
        busy, waited = rounds.timing if rounds else (0.0, 0.0)
        # A wait before rounds is the last step's fault. Without rounds, none is timed.
        if last and (rounds or last.stock):
            self._learn(last, waited * (not last.held), not record.host_may_have_waited)
        held = self._held and step is self._admitting
        if step is self._admitting:
            self._held, self._admitting = False, None
        one = busy / max(rounds.number, 1) if rounds else self._round_seconds(step)
        self._last = _Report(one := max(one, 1e-6), busy, one * self._tolerated(step))
        if not step.scheduled_cached_reqs.req_ids:  # The engine may have been idle.
            self._last = None
        elif stock:
            self._rest -= 1
            own = self.stock_seconds(step, one)
            idle = stock.waited + max(stock.paced_seconds - own, 0)
            self._last = _Report(*self._last[:3], own, idle, stock.overlapped, held)

    def _round_seconds(self, step: SchedulerOutput) -> float:
        size = len(step.scheduled_cached_reqs.req_ids)
        return self.round_times.estimate(size, 0) or self.round_times.shortest()

    def _tolerated(self, step: SchedulerOutput) -> float:
        # Behind a queue, first tokens come sooner the less the device idles.
        is_urgent = step.scheduled_new_reqs and not self.queues.waiting
        return _TOLERATED_FOR_FIRST_TOKEN if is_urgent else _TOLERATED

    def _learn(self, report: _Report, waited: float, counts: bool) -> None:
        leads, busy = report.stock > 0, report.rounds + report.stock
        length, needed = self.lengths[leads], self._needed[leads]
        idle = report.idle + waited * counts
        if leads and report.rounds:
            unhidden = 0 if report.overlapped else report.idle + waited
            if unhidden < max(report.rounds / 4, report.one_round / 2):
                self._rest = self._last_rest = 0
            elif busy > length * 3 / 4 and self._rest <= _STEPS_UNTIL_REPORT:
                # The host waited for the rounds, since no limit had cut them short.
                longer = min(8 * self._last_rest, _LONGEST_REST)
                self._rest = self._last_rest = longer or _FIRST_REST
            if unhidden > report.one_round / 2:
                return
            idle *= report.overlapped  # Otherwise any number of rounds might leave it.
        needed.append(busy + idle if idle > report.tolerated else 0)
        self.lengths[leads] = max(median(needed), length * _SHRINK[leads])


def make_pacer(config: VllmConfig, queues: Queues) -> Pacer:
    if hides_host(config):
        return GapPacer(config, queues)
    name = getattr(type(current_platform), "pacer", None)
    return (resolve_obj_by_qualname(name) if name else Pacer)(config, queues)
