import pytest

from vllm_plugin_zero.stop_sequences import OPTION, match, stop_sequences, validate


@pytest.mark.parametrize("value", [[[1, 2], [3]], "[[1, 2], [3]]", ((1, 2), (3,))])
def test_lists_tuples_and_json_mean_the_same(value):
    validate({OPTION: value}, vocab_size=10)
    sequences = stop_sequences({OPTION: value})
    assert list(match([0, 1, 2], sequences)) == [1, 2]
    assert list(match([3], sequences)) == [3]
    assert match([2], sequences) is None
    assert match([1, 2, 0], sequences) is None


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
    with pytest.raises(ValueError, match=cause):
        validate({OPTION: value}, vocab_size=10)
