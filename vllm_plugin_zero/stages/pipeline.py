"""The order of a round's stages, and the sets of them that are recorded ahead."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from vllm.sampling_params import SamplingType
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.core.sched.output import NewRequestData

from vllm_plugin_zero.executor.recordings import Supersets
from vllm_plugin_zero.executor.round import Round
from vllm_plugin_zero.executor.stage import Workspace
from vllm_plugin_zero.stages.core.adapters import Adapters
from vllm_plugin_zero.stages.core.base import Trial, VllmStage
from vllm_plugin_zero.stages.core.commit import Commit
from vllm_plugin_zero.stages.core.forward import Forward, MRope, Prepare
from vllm_plugin_zero.stages.core.kv_blocks import KvBlocks
from vllm_plugin_zero.stages.core.parts import EngineParts
from vllm_plugin_zero.stages.core.qwen4_exp import NgramContext
from vllm_plugin_zero.stages.core.recurrent_state import KeptState, RecurrentState
from vllm_plugin_zero.stages.core.sample import Sample
from vllm_plugin_zero.stages.drafters.base import Drafter
from vllm_plugin_zero.stages.drafters.draft_head import SEEDED
from vllm_plugin_zero.stages.drafters.registry import registration
from vllm_plugin_zero.stages.drafters.text import TextDrafts
from vllm_plugin_zero.stages.grammar.stage import Grammar
from vllm_plugin_zero.stages.options.distribution import MinP, Temperature, Truncation
from vllm_plugin_zero.stages.options.logprobs import Logprobs
from vllm_plugin_zero.stages.options.processors import (
    BadWords,
    Bias,
    Penalties,
    ThinkingBudget,
)
from vllm_plugin_zero.stages.options.rollout_outputs import RoutedExperts, SamplingMasks

Stages = Sequence[type[VllmStage]]

SCORING: Stages
SCORING = Prepare, MRope, Adapters, KvBlocks, RecurrentState, NgramContext, Forward
# In the order of vLLM's sampler: biases add and penalties scale, so they do not commute.
FINISHING: Stages = (
    *(Grammar, Bias, Penalties, BadWords, ThinkingBudget),
    *(Temperature, MinP, Truncation, Sample),
    *(Logprobs, RoutedExperts, SamplingMasks, Commit, KeptState, TextDrafts),
)
STAGES: Stages = (*SCORING, *FINISHING)


def _names(*stages: type[VllmStage]) -> frozenset[str]:
    return frozenset(stage.name for stage in stages)


_NONE, _ALL = _names(), _names(*(stage for stage in STAGES if stage.optional))
# A stage that no request uses still launches its kernels, so common settings get
# recordings with few such stages.
_SUPERSETS = (
    _NONE,
    _names(Temperature, Truncation),  # As most models' generation configs ask.
    _names(Logprobs),
    _names(Penalties, Temperature, Truncation, Logprobs),
    _ALL,
)


def supersets(lora: bool, draft_head: bool) -> Supersets:
    """The sets of options for a device that records only at start-up."""
    passes = [_NONE, _names(Adapters)] if lora else [_NONE]
    seconds = [*_SUPERSETS, _ALL | {SEEDED}] if draft_head else _SUPERSETS
    return [[first | second for second in seconds] for first in passes]


class Pipeline:
    """One engine's stages."""

    def __init__(self, engine: EngineParts, workspace: Workspace) -> None:
        scoring, finishing = (
            [stage(engine, workspace) for stage in half if stage.applies(engine)]
            for half in (SCORING, FINISHING)
        )
        self._stages = {stage.name: stage for stage in (*scoring, *finishing)}
        self.grammar = next((s for s in finishing if isinstance(s, Grammar)), None)
        self._has_draft_head = engine.draft_head is not None
        self.drafter: Drafter | None = None
        if name := registration(engine.config).drafter:
            kind = resolve_obj_by_qualname(f"{__package__}.drafters.{name}")
            self.drafter = drafter = kind(engine, workspace)
            finishing.append(drafter)
        self.round = Round(workspace, scoring, finishing)

    def options(self, request: NewRequestData) -> frozenset[str]:
        """The stages that a request asks for."""
        params = request.sampling_params
        names = [name for name, stage in self._stages.items() if stage.wanted(params)]
        for name in names:  # The list grows by the stages that each stage needs.
            names += self._stages[name].needs
        if request.lora_request is not None:
            names.append(Adapters.name)
        if self._has_draft_head and params.sampling_type == SamplingType.RANDOM_SEED:
            names.append(SEEDED)
        return frozenset(names)

    @contextmanager
    def start_up(self) -> Iterator[None]:
        with ExitStack() as stack:
            for stage in self._stages.values():
                stack.enter_context(stage.start_up())
            yield

    def trials(self) -> dict[str, Trial]:
        own = {n: t for n, stage in self._stages.items() if (t := stage.prepare_trial())}
        return own | {"logprob_token_ids": Trial({"logprob_token_ids": [1, 0]})}
