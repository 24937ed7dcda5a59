"""What scheduler and worker add to the objects that vLLM passes between them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput

from vllm_plugin_zero.engine.record import StepRecord
from vllm_plugin_zero.executor.burst import Choice

# The key under which the scheduler's counts travel in vLLM's statistics.
STATS_KEY = "vllm_plugin_zero"
# Why a request takes stock steps until a worker says that no such processor wants it.
PROCESSED = "custom logits processor"
# What the front end said about a reasoning section, as arguments of `Request`.
Reasoning = dict[str, Any]


@dataclass
class StepPlan:
    """A burst of `rounds` rounds, or only a stock step if that is 0."""

    rounds: int = 0
    drafts: int = 0
    # If set, the worker chooses up to `drafts` for each round.
    choice: Choice | None = None
    guided: bool = False  # Whether some running request has a grammar.
    limit: str = ""  # What kept the burst from being longer.
    # The requests that burst ahead of a stock step. Empty if rounds do the whole step.
    leaders: Sequence[str] = ()
    fallback: str | None = None  # Why a step that only decodes needs a stock step.
    # Tokens booked for each request beyond those scheduled; async scheduling only.
    booked: dict[str, int] = field(default_factory=dict)
    # For the structured requests that this step admits.
    reasoning: dict[str, Reasoning] = field(default_factory=dict)
    # For the admitted requests that have a `cache_salt`.
    salts: dict[str, str] = field(default_factory=dict)

    @property
    def tokens(self) -> int:
        """The most that one request can gain in the rounds."""
        return self.rounds * (self.drafts + 1)

    @property
    def replaces_step(self) -> bool:
        """Whether the first round does the work that vLLM has scheduled."""
        return self.rounds > 0 and not self.leaders


def set_plan(step: SchedulerOutput, plan: StepPlan) -> None:
    step.zero_plan = plan


def get_plan(step: SchedulerOutput) -> StepPlan:
    """Steps that our scheduler did not make are stock steps."""
    return getattr(step, "zero_plan", None) or StepPlan()


class Notes(NamedTuple):
    """What a worker tells the scheduler beside the tokens of a step."""

    has_recordings: bool = False  # Whether the worker can run rounds.
    own_drafts: bool = False  # Whether it can run rounds with drafts of their own.
    rows: int = 0  # The requests that its executor holds.
    # Requests that the scheduler has held back, and whose stages are now ready.
    prepared: Sequence[str] = ()
    # Requests that must take stock steps from now on, each with its reason.
    declined: Mapping[str, str] = {}
    # New requests that every custom logits processor has declined.
    unprocessed: Sequence[str] = ()
    # Requests whose results in this step must be discarded, each with the cause.
    failed: Mapping[str, str] = {}


@dataclass(slots=True)
class ZeroOutput(ModelRunnerOutput):
    notes: Notes = field(default_factory=Notes)
    record: StepRecord = field(default_factory=StepRecord)
    # Of a burst, if vLLM's connector has not taken them, as during the self-check.
    routed_experts: np.ndarray | None = None


def get_notes(output: ModelRunnerOutput) -> Notes:
    return output.notes if isinstance(output, ZeroOutput) else Notes()


def get_record(output: ModelRunnerOutput) -> StepRecord:
    return output.record if isinstance(output, ZeroOutput) else StepRecord()
