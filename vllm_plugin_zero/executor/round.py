"""One whole decode step, as the stages that the state machine calls for."""

from collections.abc import Iterable, Sequence
from copy import copy

from vllm_plugin_zero.executor.stage import (
    GuidingStage,
    RoundShape,
    RoundState,
    Stage,
    Workspace,
)
from vllm_plugin_zero.executor.state_machine import SpecStepKind


class Round:
    """A round has two halves: up to the logits, and from there on.

    The first half does not depend on sampling options, so one recording serves all
    options. And the host can prepare the second half while the device runs the first.
    """

    def __init__(
        self, workspace: Workspace, scoring: Sequence[Stage], finishing: Sequence[Stage]
    ) -> None:
        self.workspace, self.stages = workspace, [*scoring, *finishing]
        self._scoring, self._finishing = scoring, finishing
        self._num_proposals = finishing[-1].num_proposals  # Any drafter comes last.
        self.guide = next((s for s in finishing if isinstance(s, GuidingStage)), None)
        self.kinds: dict[int, Sequence[SpecStepKind]] = {}  # By the number of drafts.

    def plan(self, shape: RoundShape) -> None:
        for stage in self.stages:
            stage.plan(shape)

    def score(self, shape: RoundShape) -> RoundState:
        context = copy(self.workspace.context)
        context.follow_prefill()
        size = shape.batch_size, shape.tokens
        batch, inputs = self.workspace.batch.cut(*size), self.workspace.inputs.cut(*size)
        state = RoundState(shape, context, batch, inputs)
        _step(state, context.next_kind(self._num_proposals(shape)), self._scoring)
        return state

    def finish(self, state: RoundState) -> None:
        proposals = self._num_proposals(state.shape)
        _run(state, self._finishing)
        while (kind := state.context.next_kind(proposals)) != SpecStepKind.SCORE_DECODE:
            _step(state, kind, self._finishing)
        self.kinds[state.shape.drafts] = state.kinds


def _step(state: RoundState, kind: SpecStepKind, stages: Iterable[Stage]) -> None:
    state.context.advance(kind)
    state.kinds += (kind,)
    _run(state, stages)


def _run(state: RoundState, stages: Iterable[Stage]) -> None:
    for stage in stages:
        included = not stage.optional or stage.name in state.shape.options
        if included and state.context.step_kind in stage.kinds:
            stage.run(state)
