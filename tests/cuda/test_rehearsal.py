"""The CUDA device under a real engine, against stock steps on the CPU's kernels."""

import json
import subprocess
import sys

import pytest

from tests.cuda.requests import PLAIN, PROMPTS, REQUESTS, ROUNDS
from tests.engines import Engine
from tests.models import save_model

pytestmark = pytest.mark.cpu


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rehearsal")
    return save_model(folder, "llama", head_dim=32, num_hidden_layers=1)


@pytest.fixture(scope="module")
def results(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("rehearsal") / "results.json"
    command = [sys.executable, "-m", "tests.cuda.rehearsal", model, path]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return json.loads(path.read_text())


@pytest.fixture(scope="module")
def expected(model):
    with Engine(model, on=False) as stock:
        return {
            name: [answer.tokens for answer in stock.generate(PROMPTS, params)]
            for name, params in REQUESTS.items()
        }


def test_attention_is_vllms_triton_backend(results):
    assert results["backend"] == "TRITON_ATTN"


@pytest.mark.parametrize(
    "attempt", [*PLAIN, "ngram", "rerecorded", "one_slot", "steps_on_a_new_thread"]
)
def test_bursts_give_the_stock_tokens(results, expected, attempt):
    result = results[attempt]
    assert result["tokens"] == expected[result["requests"]]
    assert result["bursts"] > 1
    assert result["stock_steps"] == 1
    assert not result["on_default_stream"]


def test_a_burst_is_queued_before_the_last_has_run(results):
    assert results["greedy"]["most_queued_rounds"] == 2 * ROUNDS


def test_drafts_are_verified(results):
    assert results["ngram"]["proposed"] > 0


def test_a_host_read_is_refused(results):
    assert "RecordingError" in results["host_read"]["error"]


@pytest.mark.parametrize(
    "fault",
    [
        "host_branch",
        "stale_address",
        "one_slot_reused_at_once",
        "event_before_the_copy",
        "event_on_the_default_stream",
    ],
)
def test_a_planted_fault_changes_the_tokens(results, expected, fault):
    result = results[fault]
    assert result["tokens"] != expected[result["requests"]]
