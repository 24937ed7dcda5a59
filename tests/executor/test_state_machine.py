import pytest
import torch

from vllm_plugin_zero.executor import SpecStepKind, ZeroOverheadSpecContext

KINDS = dict(zip("DPFOS", SpecStepKind, strict=True))


def walk(drafts, steps):
    context = ZeroOverheadSpecContext(torch.zeros(2, drafts, dtype=torch.int64))
    for step in steps:
        context.advance(KINDS[step])
    return context


def test_values():
    assert {kind.name: kind.value for kind in SpecStepKind} == {
        "KIND_DEFAULT": 0,
        "PREFILL": 1,
        "FIRST_PROPOSAL": 2,
        "OTHER_PROPOSAL": 3,
        "SCORE_DECODE": 4,
    }


@pytest.mark.parametrize(
    ("drafts", "steps"), [(0, "PPSSPS"), (1, "PFSFPF"), (3, "PFOOSFOOSFSFOP")]
)
def test_legal_walks(drafts, steps):
    context = walk(drafts, steps)
    assert (context.last_step_kind, context.step_kind) == tuple(
        map(KINDS.get, steps[-2:])
    )


@pytest.mark.parametrize(
    ("drafts", "steps"),
    [(0, "S"), (0, "PF"), (0, "PSD"), (2, "PS"), (2, "PO"), (2, "PFF"), (2, "PFOO")],
)
def test_an_illegal_step_raises_and_changes_nothing(drafts, steps):
    context = walk(drafts, steps[:-1])
    before = context.step_kind
    with pytest.raises(RuntimeError, match=f"{KINDS[steps[-1]].name} cannot follow"):
        context.advance(KINDS[steps[-1]])
    assert context.step_kind == before
