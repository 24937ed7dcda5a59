"""A patch release that changes what we rely on never costs a wrong token."""

import json
import re
import tomllib
from contextlib import contextmanager
from pathlib import Path
from typing import get_args
from unittest.mock import patch

import pytest
from transformers import CONFIG_MAPPING

from tests.e2e.test_fallbacks import PROMPTS, assert_runs_stock_steps
from tests.engines import Engine, greedy
from vllm_plugin_zero.cli.verdict import judge
from vllm_plugin_zero.stages.allowlist import unclaimed_fields
from vllm_plugin_zero.stages.pipeline import STAGES
from vllm_plugin_zero.upstream import contract, source
from vllm_plugin_zero.upstream.patches import open_streams
from vllm_plugin_zero.upstream.releases import SUPPORTED, installed_release

ROOT = Path(__file__).parents[2]
NGRAM = {"method": "ngram", "num_speculative_tokens": 2}
MODULE = '''
@triton.jit
def _helper(x):
    return x + 1


@triton.jit(debug=True)
def _kernel(x):
    return _helper(x)


class Owner:
    def method(
        self, a, b
    ) -> int:
        """Says nothing."""
        if a:  # A remark.
            a = call(a, "#")
        b += 1
        return b

    def other(self):
        self.count += 2
        return 1
'''
WRAPPED_CALL = """call(
                a,
                "#",
            )"""


def forget():
    for cached in (source._read, contract.changed, unclaimed_fields):
        cached.cache_clear()


@contextmanager
def patch_release(folder, module, old, new):
    """The contract reads a copy of vLLM's files, with one of them edited."""
    for name in {entry.module for entry in contract.entries()}:
        path = source.ROOT.joinpath(*name.split("."))
        path = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
        text = path.read_text() if path.exists() else ""  # An older vLLM lacks some.
        if name == module:
            assert old in text
            text = text.replace(old, new)
        (copy := folder / path.relative_to(source.ROOT)).parent.mkdir(0o777, True, True)
        copy.write_text(text)
    forget()
    try:
        with patch.object(source, "ROOT", folder):
            yield
    finally:
        forget()


def test_it_holds_for_the_installed_release():
    assert not any(map(contract.changed, get_args(contract.Part)))


def test_each_supported_release_has_each_digest():
    recorded, names = json.loads(contract.DIGESTS.read_text()), contract.entries()
    assert tuple(recorded) == SUPPORTED
    assert all(digests.keys() == set(map(str, names)) for digests in recorded.values())


def test_the_package_and_the_makefile_name_the_same_releases():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    after = f"0.{int(SUPPORTED[-1].split('.')[1]) + 1}"
    assert f"vllm>={SUPPORTED[0]},<{after}" in project["dependencies"]
    [releases] = re.findall(r"^RELEASES := (.*)", (ROOT / "Makefile").read_text(), re.M)
    assert tuple(releases.split()) == SUPPORTED


def test_each_entry_names_a_feature_that_can_be_switched_off(stock):
    engine = contract._features(stock.runner.vllm_config).keys()
    stages = {stage.name for stage in STAGES if stage.optional} | {*CONFIG_MAPPING.keys()}
    for entry in contract.entries():
        if entry.part != "review":
            assert entry.feature in (
                engine | stages if entry.part == "rounds" else engine
            )


@pytest.mark.parametrize(
    ("name", "old", "new", "differs"),
    [
        ("Owner.method", "Says nothing", "Says more", False),
        ("Owner.method", "A remark", "Another", False),
        ("Owner.method", 'call(a, "#")', WRAPPED_CALL, False),
        ("Owner.method", "return 1", "return 2", False),
        ("Owner", "return 1", "return 2", True),
        ("Owner.method", '"#"', '"#!"', True),
        ("Owner.method", "a, b", "a, b, c=0", True),
        ("Owner.method", "b += 1", "    b += 1", True),
        ("Owner.method", "def method", "def renamed", True),
        ("Owner.count", "return 1", "return 2", False),
        ("Owner.count", "+= 2", "+= 3", True),
        ("Owner.count", "self.count", "self.counter", True),
        ("_kernel", "x + 1", "x + 2", True),
    ],
)
def test_only_a_change_of_code_counts(tmp_path, name, old, new, differs):
    (tmp_path / "before.py").write_text(MODULE)
    (tmp_path / "after.py").write_text(MODULE.replace(old, new))
    with patch.object(source, "ROOT", tmp_path):
        before, after = source.digest("before", name), source.digest("after", name)
    forget()
    assert before is not None
    assert (before != after) == differs


def test_a_change_under_every_round_means_stock_steps(llama, stock, tmp_path, zero_log):
    edit = "v1.core.sched.utils", "num_output_tokens", "num_visible_tokens"
    with patch_release(tmp_path, *edit), Engine(llama, bursts=False) as engine:
        reason = "this vLLM has changed vllm.v1.core.sched.utils.check_stop"
        assert_runs_stock_steps(zero_log, stock, engine, reason)


def test_a_change_under_a_stage_costs_only_its_requests(llama, stock, tmp_path, zero_log):
    edit = "v1.worker.gpu.sample.bad_words", "ctx.input_ids", "ctx.other_ids"
    with patch_release(tmp_path, *edit), Engine(llama) as engine:
        assert "BadWordsState.apply, so requests with bad_words take" in zero_log.text
        for options in ({}, {"bad_words": ["a"]}):
            params = greedy(6, **options)
            assert engine.generate(PROMPTS, params) == stock.generate(PROMPTS, params)
            assert engine.stats["fallbacks"] == dict.fromkeys(options, 5)
            assert engine.stats["burst_tokens"] == (0 if options else 10)


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("edit", "outcome", "entry"),
    [
        (
            ("v1.worker.gpu.spec_decode.rejection_sampler", "use_fp64=", "use_fp32="),
            "stock step",
            "RejectionSampler._verify",
        ),
        (
            ("v1.worker.gpu.spec_decode.ngram.speculator", "K_PO2", "WIDTH"),
            "refused",
            "_ngram_finalize_kernel, ngram drafts cannot run",
        ),
    ],
)
def test_a_change_under_a_feature_costs_only_its_engines(
    llama, tmp_path, edit, outcome, entry
):
    with patch_release(tmp_path, *edit):
        assert judge([llama]).outcome == "burst"
        verdict = judge([llama, "--speculative-config", json.dumps(NGRAM)])
    assert verdict.outcome == outcome
    assert entry in verdict.reason


def test_the_workarounds_are_still_needed(stock):
    """Once 0.35 is dropped, delete each of these, and `added` in cpu/stand_ins."""
    assert "0.35" in SUPPORTED
    old = installed_release() == "0.35"
    assert open_streams.is_needed() == old
    assert hasattr(stock.runner.sampler.sampling_states, "draft_temperature") != old
