"""What scheduler and worker add to the objects that vLLM passes between them."""

from dataclasses import dataclass, field

import numpy as np
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput


@dataclass
class BurstPlan:
    rounds: int
    drafts: int
    # Tokens booked for each request beyond those scheduled; async scheduling only.
    booked: dict[str, int] = field(default_factory=dict)

    @property
    def tokens(self) -> int:
        """The most that one request can gain."""
        return self.rounds * (self.drafts + 1)


def set_plan(step: SchedulerOutput, plan: BurstPlan | str) -> None:
    """Attach a plan to a decode step, or the reason why it has none."""
    step.zero_plan = plan


def get_plan(step: SchedulerOutput) -> BurstPlan | str | None:
    return getattr(step, "zero_plan", None)


@dataclass(slots=True)
class BurstOutput(ModelRunnerOutput):
    rounds: list[int] = field(default_factory=list)  # For each request.
    rounds_run: int = 0
    host_seconds: float | None = None
    seconds: float = 0.0
    idle_seconds: float = 0.0
    log: np.ndarray | None = None  # As in BurstResult.
