import pytest
from vllm.config import VllmConfig

from vllm_plugin_zero.config import Switches
from vllm_plugin_zero.engine.pacing import (
    HostTimes,
    RoundTimes,
    engine_switches,
    round_limits,
)
from vllm_plugin_zero.executor.shapes import sparse


@pytest.mark.parametrize(
    ("budget_ms", "round_ms", "host_ms", "rounds"),
    [
        (10, 0.7, 1.5, 3),  # The fewest that outlast the host.
        (10, 6, 1.5, 1),
        (10, 0.7, 0, 1),  # The host has not been timed yet.
        (10, 1.5, 30, 6),  # The budget bounds it,
        (100, 0.7, 30, 16),  # and so does the most rounds.
        (10, 25, 30, 1),
        (10, 0.7, None, 14),  # A host that cannot be hidden gets the whole budget.
        (0, 6, 1.5, 16),  # No budget, and no clock.
    ],
)
def test_the_length_of_a_burst(budget_ms, round_ms, host_ms, rounds):
    host = None if host_ms is None else host_ms / 1e3
    limits = round_limits(Switches(burst_ms=budget_ms), round_ms / 1e3, host)
    assert min(limits.values()) == rounds


@pytest.mark.parametrize(("text", "budget_ms"), [("", 40), ("10", 10), ("0", 0)])
def test_the_cpu_has_a_default_budget_of_its_own(monkeypatch, text, budget_ms):
    monkeypatch.setenv("VLLM_ZERO_BURST_MS", text)
    assert engine_switches(VllmConfig()).burst_ms == budget_ms


@pytest.mark.parametrize(
    ("env", "rounds"),
    [({}, 64), ({"VLLM_ZERO_MAX_ROUNDS": "16"}, 16), ({"VLLM_ZERO_BURST_MS": "0"}, 16)],
)
def test_a_gpu_gets_longer_bursts_unless_the_user_set_a_limit(monkeypatch, env, rounds):
    monkeypatch.setattr("vllm_plugin_zero.engine.pacing.hides_host", lambda config: True)
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    assert engine_switches(VllmConfig()).max_rounds == rounds


def settled(samples):
    host = HostTimes()
    for seconds in samples:
        host.observe(8, seconds)
    return host.to_hide(8)


def test_a_burst_outlasts_a_scattered_host_but_not_one_long_pause():
    assert 1 < settled([1] * 50) < 1.5
    assert 1.5 < settled([0.5, 1.5] * 50) < 4
    assert settled([1] * 50 + [1000]) < 2
    assert settled([9] * 50 + [1] * 3) < settled([9] * 50)
    assert settled([1] * 50 + [10] * 30) > 10


def test_a_large_batch_does_not_lengthen_the_bursts_of_a_small_one():
    host = HostTimes()
    host.observe(2, 1.0)
    small = host.to_hide(2)
    assert host.to_hide(200) == small
    for _ in range(30):
        host.observe(200, 10.0)
    assert host.to_hide(200) > 5 * host.to_hide(3) == 5 * small
    assert host.to_hide(1) == 0


def test_sparse_sizes_keep_the_largest_and_bound_the_padding():
    sizes = [1, 2, 4, *range(8, 257, 8)]
    kept = sparse(sizes)
    assert kept[-1] == 256
    assert len(kept) < len(sizes) / 2
    for size in sizes:
        assert min(k for k in kept if k >= size) <= 1.5 * size


def test_a_batch_size_that_has_not_run_for_long_is_measured_afresh():
    times = RoundTimes()
    times.observe(8, 0, 1.0)
    for _ in range(300):
        times.observe(16, 0, 5.0)
    assert times.estimate(8, 0) == 5.0
    times.observe(8, 0, 4.0)
    assert times.estimate(8, 0) == 4.0
