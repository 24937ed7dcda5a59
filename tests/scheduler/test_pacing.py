import math
import random
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput

from vllm_plugin_zero.config import Switches, engine_switches
from vllm_plugin_zero.executor.device import Timing
from vllm_plugin_zero.executor.shapes import sparse
from vllm_plugin_zero.executor.timeline import Timeline
from vllm_plugin_zero.scheduler.pacing import GapPacer, Pacer
from vllm_plugin_zero.scheduler.round_times import RoundTimes
from vllm_plugin_zero.worker.turns import Turns

CONFIG = VllmConfig()


def rounds_for(budget_ms, round_ms, turns_ms, leads=False, batch_size=8, waiting=()):
    """Rounds have been timed at batch 8. Without turns, the host cannot be hidden."""
    pacer = (Pacer if turns_ms is None else GapPacer)(
        CONFIG, SimpleNamespace(waiting=waiting)
    )
    pacer.switches = Switches(burst_ms=budget_ms)
    pacer.round_times.observe(8, 0, round_ms / 1e3)
    for turn in turns_ms or ():
        pacer.turns[leads].append(turn / 1e3)
        pacer.turns[not leads].append(1)  # The other kind of step does not count.
    return min(pacer.round_limits(None, batch_size, 0, leads).values())


@pytest.mark.parametrize(
    ("budget_ms", "round_ms", "turns_ms", "whole_step", "leading"),
    [
        (10, 0.7, [1.5], 3, 1),
        (10, 6, [1.5], 1, 0),  # The device sets the pace.
        (10, 0.7, [], 1, 0),  # The host has not been timed yet.
        (10, 1.5, [30], 6, 5),  # The budget bounds it,
        (100, 0.7, [30], 16, 15),  # and so does the most rounds.
        (10, 25, [30], 1, 0),
        (100, 1, [0.5] * 10 + [80], 1, 0),  # One pause says little about the next turn.
        (100, 1, [2.2, 2.2, 4.5] * 5, 5, 1),  # A prefill waits only for a typical turn.
        (10, 0.7, None, 14, 13),  # A host that cannot be hidden gets the whole budget.
        (0, 6, [1.5], 16, 15),  # No budget, and no clock.
    ],
)
def test_the_rounds_in_a_step(budget_ms, round_ms, turns_ms, whole_step, leading):
    assert rounds_for(budget_ms, round_ms, turns_ms) == whole_step
    assert rounds_for(budget_ms, round_ms, turns_ms, leads=True) == leading


def test_behind_a_queue_the_rounds_cover_slow_turns_too():
    assert rounds_for(100, 1, [2.2, 2.2, 4.5] * 5, leads=True, waiting=["one"]) == 4


def test_a_batch_size_is_timed_only_where_there_may_be_a_gap():
    assert rounds_for(100, 1, [5], leads=True, batch_size=800) == 1
    assert rounds_for(100, 9, [5], leads=True, batch_size=800) == 0


@pytest.mark.parametrize(("text", "budget_ms"), [("", 40), ("10", 10), ("0", 0)])
def test_the_cpu_has_a_default_budget_of_its_own(monkeypatch, text, budget_ms):
    monkeypatch.setenv("VLLM_ZERO_BURST_MS", text)
    assert engine_switches(VllmConfig()).burst_ms == budget_ms


@pytest.mark.parametrize(
    ("env", "rounds"),
    [({}, 64), ({"VLLM_ZERO_MAX_ROUNDS": "16"}, 16), ({"VLLM_ZERO_BURST_MS": "0"}, 16)],
)
def test_a_gpu_gets_longer_bursts_unless_the_user_set_a_limit(monkeypatch, env, rounds):
    monkeypatch.setattr("vllm_plugin_zero.config.steps_block_host", bool)
    monkeypatch.setattr("vllm_plugin_zero.config.hides_host", lambda config: True)
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    assert engine_switches(VllmConfig()).max_rounds == rounds


def test_a_turn_leaves_out_the_waits_for_the_device():
    step, turns = SchedulerOutput.make_empty(), Turns(queue_depth=2)

    def at(now, action, *args):
        with patch("vllm_plugin_zero.worker.turns.perf_counter", return_value=now):
            return action(*args)

    def launch(begin, end):
        at(begin, turns.begin, step)
        return at(end, turns.end)

    first = launch(100, 103)  # The engine was idle before.
    step.scheduled_cached_reqs.req_ids = ["running"]
    second = launch(104, 105)
    at(120, first.note_ready)
    third = launch(122, 124)
    at(123, second.note_ready)  # The host is behind now.
    at(126, turns.begin, step)
    at(140, third.note_ready)
    turns.skip_wait_for_output(since=127)  # As for a grammar.
    fourth = at(141, turns.end)
    assert [t.launched - t.began for t in (first, second, third, fourth)] == [3, 2, 4, 4]


@pytest.mark.parametrize(
    ("launched", "gap", "waited"),
    [
        (4, 0, 0),  # It was queued 6 s before the first burst ended.
        (13, 3, 3),  # The device ran dry.
        (9, 5, 0),  # A prefill took the device 5 s, which also cover the host.
    ],
)
def test_whether_the_device_waited(launched, gap, waited):
    timeline = Timeline()
    with patch("time.perf_counter", lambda: now):
        now = 10
        timeline.place(0, Timing(busy=10, gap=0))
        now = 10 + gap + 10
        assert timeline.place(launched, Timing(10, gap)) == (10, gap, waited)


def test_a_late_launch_shows_though_every_end_is_noticed_late():
    timeline = Timeline()
    for launched in (0, 9, 18):
        with patch("time.perf_counter", return_value=launched + 1 + 5):
            timing = timeline.place(launched, Timing(busy=1, gap=8, begun_by=launched))
    assert timing == (1, 8, 8)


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
    assert times.estimate(8, 0) == pytest.approx(4.0, rel=1e-3)


def test_the_cost_of_drafts_is_known_while_the_machines_speed_drifts():
    times, rng, errors = RoundTimes(), random.Random(0), []
    for turn in range(600):
        speed = (1 + 0.3 * math.sin(turn / 10)) * rng.lognormvariate(0, 0.05)
        drafts = rng.choice([0, 0, 0, 3])
        times.observe(1, drafts, (1 + drafts / 20) * speed)
        if turn > 100:
            errors.append(times.measured(1, 3) / times.measured(1, 0) - 1.15)
    assert max(map(abs, errors)) < 0.05
