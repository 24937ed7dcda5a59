"""Two ranks agree on a failure, wherever it strikes."""

from concurrent.futures import ProcessPoolExecutor
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from tests.forks import CONTEXT
from vllm_plugin_zero.worker import ranks

ONE = "RankFailure('rank 1 failed with KeyError(1)')"
# Each rank's error, and what each then raises.
CASES = [
    ((None, None), "None"),
    ((None, 1), ONE),
    ((1, 1), "KeyError(1)"),
    ((0, 1), "RankFailure('rank 0 failed with KeyError(0)')"),
]


def fail(key):
    if key is not None:
        raise KeyError(key)


def in_an_attempt(key):
    ranks.attempt(fail, key)
    ranks.on_any(False)


def with_a_failing_clean_up(key):
    try:
        in_an_attempt(key)
    except Exception as error:
        raise type(error)(*error.args)  # noqa: B904


def between_gathers(key):
    fail(key)
    ranks.on_any(False)


def outcomes(store, rank):
    torch.distributed.init_process_group(
        "gloo", f"file://{store}", rank=rank, world_size=2
    )
    group, found = SimpleNamespace(world_size=2, cpu_group=None), []
    with patch.object(ranks, "get_tp_group", lambda: group):
        for action in (in_an_attempt, with_a_failing_clean_up, between_gathers):
            for keys, _ in CASES:
                raised = None
                try:
                    ranks.attempt(action, keys[rank])
                except Exception as error:
                    raised = error
                found.append(repr(raised))
                assert ranks.gather(rank) == [0, 1]  # They are still in step.
    return found


@pytest.mark.timeout(120)
def test_both_ranks_raise_the_same_error(tmp_path):
    with ProcessPoolExecutor(2, CONTEXT) as pool:
        found = [*pool.map(partial(outcomes, tmp_path / "store"), range(2))]
    assert found == [[raised for _, raised in CASES] * 3] * 2
