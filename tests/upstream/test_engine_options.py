"""An engine option that nobody has listed means stock steps, under its flag."""

import dataclasses
import json
from copy import copy

import pytest
import vllm.config
from pydantic import Field
from vllm.config import CacheConfig, SpeculativeConfig
from vllm.config.utils import config

from vllm_plugin_zero.cli.verdict import judge
from vllm_plugin_zero.upstream.options import listed, unlisted_option
from vllm_plugin_zero.upstream.releases import SUPPORTED, installed_release

NGRAM = {"method": "ngram", "num_speculative_tokens": 2}


def speculating(**options):
    return ["--speculative-config", json.dumps(NGRAM | options)]


@config
class LaterCacheConfig(CacheConfig):
    """As a later vLLM might have it."""

    evict_by_attention: bool = False
    keep_sinks: bool = True
    tiers: list[int] = Field(default_factory=list)
    tier_count: int = dataclasses.field(default=0, init=False)


@pytest.mark.parametrize(
    ("options", "flag"),
    [
        ({}, None),
        ({"evict_by_attention": True}, "--evict-by-attention"),
        ({"keep_sinks": False}, "--no-keep-sinks"),
        ({"tiers": [1]}, "--tiers"),
    ],
)
def test_an_option_of_a_later_vllm(stock, options, flag):
    engine = copy(stock.runner.vllm_config)
    engine.cache_config = LaterCacheConfig(**options)
    engine.cache_config.tier_count = 3  # What vLLM derives is no option.
    assert unlisted_option(engine) == flag


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--enable-trace-replay"], "--enable-trace-replay"),
        (["--pipeline-parallel-size", "2"], "--pipeline-parallel-size"),
        (["--offload-group-size", "2"], "--offload-group-size"),
        (["--enable-lora", "--specialize-active-lora"], "--specialize-active-lora"),
        (
            speculating(rejection_sample_method="fly", fly_window_size=1),
            "--speculative-config.rejection_sample_method fly",
        ),
    ],
)
def test_the_reason_is_the_flag(llama, flags, reason):
    assert judge([llama, *flags])[:2] == ("stock step", reason)


def test_listed_options_burst(llama):
    flags = "--seed 3 --no-enable-prefix-caching --scheduling-policy priority "
    flags += "--enable-lora --max-loras 3 --enable-mfu-metrics --stream-interval 4"
    assert judge([llama, *flags.split(), *speculating()]).outcome == "burst"


@pytest.mark.skipif(installed_release() != SUPPORTED[-1], reason="it lacks newer fields")
def test_the_list_names_only_fields_that_exist():
    assert SpeculativeConfig.__name__ in listed()
    for kind, names in listed().items():
        fields = {field.name for field in dataclasses.fields(getattr(vllm.config, kind))}
        assert set(names) <= fields, kind
