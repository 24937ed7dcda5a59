"""The self-check compares drafts only after equal tokens, and says if it found none."""

from unittest.mock import patch

import pytest
import torch

from tests import faults, models
from tests.engines import Engine
from vllm_plugin_zero.worker.self_check import check

pytestmark = pytest.mark.cpu
NOTHING_COMPARED = "could not compare any drafts"


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    """Unrecorded rounds take a fault at any time, so one engine serves for all."""
    model = models.save_model(tmp_path_factory.mktemp("m"), "llama", num_hidden_layers=1)
    drafter = {"method": "draft_model", "model": model, "num_speculative_tokens": 2}
    with Engine(model, speculative_config=drafter, enforce_eager=True) as engine:
        yield engine.runner


@torch.inference_mode()
def check_with_near_ties(runner, attempts):
    """Returns the requests that were compared. The drafter's first trials diverge."""
    decode, compared, ties = check._decode_both, [], iter(range(attempts))

    def diverging(runner, batch, trials, *args):
        pairs = decode(runner, batch, trials, *args)
        if "drafter 0" in trials and next(ties, None) is not None:
            for our, _ in pairs:
                our.tokens[-1] += 1
        compared.extend(our for our, _ in pairs)
        return pairs

    with patch.object(check, "_decode_both", diverging), runner.pipeline.start_up():
        check.self_check(runner, runner.pipeline.trials())
    return compared


def test_a_fault_is_found_although_the_first_prompts_diverge(runner):
    with faults.wrong_draft_head(), pytest.raises(check.SelfCheckError, match="draft 1"):
        check_with_near_ties(runner, attempts=1)


def test_the_log_says_if_every_prompt_diverges(runner, zero_log):
    check_with_near_ties(runner, attempts=3)
    assert NOTHING_COMPARED in zero_log.text


def test_only_the_drafters_trials_copy_drafts(runner, zero_log):
    copied = [our.request_id for our in check_with_near_ties(runner, 0) if our.drafts]
    assert copied == [f"drafter {n}" for n in range(4)]
    assert NOTHING_COMPARED not in zero_log.text
