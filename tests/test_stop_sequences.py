import json

import pytest
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.v1.request import Request

from vllm_plugin_zero.serving.stop_sequences import _check_stop, check_params
from vllm_plugin_zero.stop_sequences import OPTION, stop_sequences


def validate(extra_args, vocab_size):
    check_params(SamplingParams(extra_args=extra_args), vocab_size)


def match(output, value):
    request = Request("a", [1], SamplingParams(extra_args={OPTION: value}), None)
    request.append_output_token_ids(output)
    stopped = _check_stop(lambda *args: False, request, 99)
    return json.loads(request.stop_reason) if stopped else None


@pytest.mark.parametrize("value", [[[1, 2], [3]], "[[1, 2], [3]]", ((1, 2), (3,))])
def test_lists_tuples_and_json_mean_the_same(value):
    validate({OPTION: value}, vocab_size=10)
    assert match([0, 1, 2], value) == [1, 2]
    assert match([3], value) == [3]
    assert match([2], value) is None
    assert match([1, 2, 0], value) is None


@pytest.mark.parametrize(
    "extra_args", [None, {}, {"other": 1}, {OPTION: None}, {OPTION: []}]
)
def test_no_sequences(extra_args):
    validate(extra_args, vocab_size=10)
    assert not stop_sequences(extra_args)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("[[1, 2]", "not valid JSON"),
        ("", "not valid JSON"),
        pytest.param("[" * 100_000, "not valid JSON", id="deep"),
        ("null", "list of lists"),
        (5, "list of lists"),
        ([1, 2], "list of lists"),
        (["12"], "list of lists"),
        ([[1]] * 17, "at most 16 sequences, not 17"),
        ([[1], []], r"\[1\] must have 1 to 16 tokens, not 0"),
        ([[1] * 17], "1 to 16 tokens, not 17"),
        *(([[t]], "not a token id from 0 to 9") for t in (-1, 10, 1.0, True, "1", [1])),
    ],
)
def test_a_malformed_value_names_its_cause(value, cause):
    with pytest.raises(VLLMValidationError, match=cause):
        validate({OPTION: value}, vocab_size=10)
