"""Which stages a request gets, and what happens to an option that none serves."""

import msgspec
import pytest
from vllm import SamplingParams

from tests.engines import greedy
from tests.models import random_prompts
from vllm_plugin_zero.stages.allowlist import OUTSIDE_ROUNDS, unclaimed_fields
from vllm_plugin_zero.stages.pipeline import STAGES, supersets
from vllm_plugin_zero.upstream.names import DERIVED_FIELDS

PROMPTS = random_prompts([4, 9])


class LaterParams(SamplingParams):
    """As a later vLLM might have them."""

    top_a: float = 0.0
    banned: list[int] = msgspec.field(default_factory=list)


def test_each_field_of_sampling_params_has_one_owner():
    claimed = [*OUTSIDE_ROUNDS, *(name for stage in STAGES for name in stage.fields)]
    claimed += DERIVED_FIELDS
    unclaimed = ["trace_decode_token_ids"]
    assert sorted(claimed + unclaimed) == sorted(SamplingParams.__struct_fields__)
    assert list(unclaimed_fields(SamplingParams)) == unclaimed


@pytest.mark.parametrize("options", [{}, {"top_a": 0.5}, {"banned": [7]}])
def test_an_unknown_option_means_stock_steps_under_its_name(zero, stock, options):
    params = LaterParams(temperature=0, max_tokens=6, ignore_eos=True, **options)
    assert zero.generate(PROMPTS, params) == stock.generate(PROMPTS, greedy(6))
    assert zero.stats["fallbacks"] == dict.fromkeys(options, 5)
    assert zero.stats["burst_tokens"] == (0 if options else 10)


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("options", "stages"),
    [
        ({"temperature": 0.7}, set()),
        ({"repetition_penalty": 1.1}, {"penalties"}),
        ({"logprobs": 1}, {"logprobs"}),
        ({"temperature": 1, "top_p": 0.9}, {"temperature", "truncation"}),
        ({"logprob_token_ids": [5]}, {"logprobs"}),
    ],
)
def test_a_batch_runs_only_the_stages_that_it_asks_for(zero, options, stages):
    recordings = zero.runner.executor.recordings
    with zero.bursts_of(8):
        zero.drain()
        recordings.discard()
        zero.generate(PROMPTS, [greedy(9), greedy(9, **options)])
    assert zero.stats["burst_tokens"] == 16
    assert [shape.options for shape in recordings.by_shape] == [stages]


def test_a_recording_made_ahead_serves_every_mix():
    [[first, *_, last]] = supersets(False, False)
    assert (first, last) == (set(), {stage.name for stage in STAGES if stage.optional})
