"""The Rust frontend runs none of our Python, so the engine itself refuses a request."""

import ast
import inspect
import json
import shutil
import textwrap
from urllib.error import HTTPError

import pytest
from vllm.v1.engine.core import EngineCoreProc

from benchmarks.server import FRONTENDS
from benchmarks.soak.oracle import save_adapter
from tests import models
from tests.forks import serve

# On a GPU with the switch off, the platform and its limits are vLLM's own.
pytestmark = pytest.mark.cpu
VOCAB = 1100
PLAIN = {"prompt": [5, 6, 7], "max_tokens": 6, "top_k": 5, "seed": 0, "ignore_eos": True}


def ids(count):
    return list(range(10, 10 + count))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """With the switch off, a second end-of-sequence id and two adapters."""
    folder = tmp_path_factory.mktemp("rust")
    model = models.save_model(folder, "llama", vocab_size=VOCAB, eos_token_id=[2, 3])
    flags = f"--dtype float32 --max-num-seqs 2 --max-logprobs {2 * VOCAB} "
    flags += "--return-sampling-mask --logprobs-mode processed_logprobs "
    flags += "--enable-lora --max-loras 1 --lora-modules"
    for seed, name in enumerate(("deleted", "kept")):
        (folder / name).mkdir()
        save_adapter(folder / name, model, seed)
        flags += f" {name}={folder / name}"
    env = FRONTENDS["rust"] | {"VLLM_ZERO_OVERHEAD": "0"}
    with serve(model, folder, *flags.split(), **env) as running:
        yield running


def complete(server, **options):
    body = json.dumps(PLAIN | {"return_token_ids": True} | options).encode()
    return json.loads(server.fetch("/v1/completions", body))["choices"][0]


def refusal(server, **options):
    """The message, once the next request has shown that the server lives."""
    with pytest.raises(HTTPError, match="400") as error:
        complete(server, **options)
    assert len(complete(server)["token_ids"]) == PLAIN["max_tokens"]
    return json.load(error.value)["error"]["message"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"vllm_xargs": {"stop_token_sequences": "[[oops"}}, "is not valid JSON"),
        ({"vllm_xargs": {"stop_token_sequences": "[[1100]]"}}, "from 0 to 1099"),
        ({"vllm_xargs": {"kv_transfer_params": 5}}, "kv_transfer_params must be a JSON"),
        (
            {"vllm_xargs": {"ec_transfer_params": "x"}},
            "ec_transfer_params must be a JSON",
        ),
        ({"allowed_token_ids": ids(1025)}, "allowed_token_ids takes at most 1024"),
        ({"logit_bias": dict.fromkeys(ids(1025), 1)}, "logit_bias takes at most 1024"),
        ({"stop_token_ids": ids(127), "min_tokens": 1}, "when min_tokens is set"),
        ({"logprobs": VOCAB + 1}, f"logprobs must be from -1 to {VOCAB}"),
        ({"prompt_logprobs": VOCAB + 1}, f"prompt_logprobs must be from -1 to {VOCAB}"),
        ({"repetition_penalty": 1e-40}, "repetition_penalty must be from 1.17"),
        ({"top_k": 0}, "above 0 with --return-sampling-mask"),
        ({"temperature": 0}, "above 0 with --return-sampling-mask"),
        # The engine cannot decode these two.
        ({"stop_token_ids": ids(129)}, "Too many stop_token_ids: 129"),
        (
            {"stop_token_ids": ids(128), "ignore_eos": False},
            "Too many stop_token_ids: 129",
        ),
    ],
)
def test_a_request_beyond_a_limit_ends_alone(server, options, cause):
    assert cause in refusal(server, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"allowed_token_ids": [*ids(1023), 9]},
        {"stop_token_ids": ids(126), "min_tokens": 1},
        {"stop_token_ids": ids(128), "logprobs": VOCAB},
    ],
)
def test_a_request_at_a_limit_runs(server, options):
    assert complete(server, logit_bias={9: 100}, **options)["token_ids"] == [9] * 6


def test_a_stop_sequence_ends_the_answer(server):
    option = {"stop_token_sequences": "[[9, 9, 9]]"}
    choice = complete(server, logit_bias={9: 100}, vllm_xargs=option)
    assert (choice["token_ids"], choice["stop_reason"]) == ([9, 9, 9], "[9, 9, 9]")


def test_an_adapter_that_cannot_be_loaded_ends_its_request_alone(server):
    expected = complete(server, model="kept")["token_ids"]  # Evicts the other adapter.
    shutil.rmtree(f"{server.model}/deleted")
    assert "The adapter deleted cannot be loaded" in refusal(server, model="deleted")
    assert complete(server, model="kept")["token_ids"] == expected


def test_vllm_still_decodes_a_request_unguarded():
    """Once this fails on every release, `refuse_undecodable` can go."""
    source = textwrap.dedent(inspect.getsource(EngineCoreProc.process_input_sockets))
    guarded = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Try)]
    assert "add_request_decoder.decode(" in source
    assert not any("add_request_decoder" in ast.unparse(node) for node in guarded)
