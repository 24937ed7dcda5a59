import math
import random
from statistics import mean, median
from types import SimpleNamespace

import pytest
from vllm.config import VllmConfig

from vllm_plugin_zero.config import Switches, engine_switches
from vllm_plugin_zero.engine.batch_sizes import sparse
from vllm_plugin_zero.engine.record import StockStep
from vllm_plugin_zero.executor.burst import Span
from vllm_plugin_zero.executor.device import Timing
from vllm_plugin_zero.scheduler.pacing import GapPacer, Pacer
from vllm_plugin_zero.scheduler.round_times import RoundTimes

CONFIG, ROUND = VllmConfig(), 1e-3
STEP = SimpleNamespace(
    total_num_scheduled_tokens=16,
    scheduled_cached_reqs=SimpleNamespace(req_ids=["a"]),
    scheduled_new_reqs=[],
)


def make(kind, budget_ms=250, round_seconds=ROUND):
    """Rounds have been timed at batch 8."""
    pacer = kind(CONFIG, SimpleNamespace(waiting=[]))
    pacer.switches = Switches(burst_ms=budget_ms, max_rounds=64)
    pacer.round_times.observe(8, 0, round_seconds)
    return pacer


def play(pacer, turns, leads, synchronises=False):
    """Each step's rounds, as a host with these turns, in rounds, would get them.

    It launches the rounds, the forward pass half a turn later, and then plans the next
    step before it sees this one's output.
    """
    counts, queued, waited, may_have_waited = [], None, 0, False
    for turn in turns:
        counts.append(n := min(pacer.round_limits(STEP, 8, 0, leads).values()))
        if queued:
            pacer.observe(STEP, queued)
        timing, spans = Timing(n * ROUND, waited * ROUND), [Span(0, n, n * ROUND)]
        rounds = SimpleNamespace(timing=timing, number=n, spans=spans, members="8" * 8)
        forward = n + turn / 2 if synchronises else turn / 2
        # Without rounds, the wait before the step is part of the forward pass's time.
        paced = (forward - n + waited * (not n)) * ROUND * (forward > n + 1)
        queued = SimpleNamespace(
            rounds=rounds if n else None,
            stock=StockStep(True, None, n > forward, paced) if leads else None,
            host_may_have_waited=may_have_waited,
        )
        end = max(forward, n + 1) if leads else n
        waited = max(forward + turn / 2 - end, 0)
        may_have_waited = synchronises and not leads and n > turn / 2
        if synchronises and not leads:
            waited = max(turn - n, turn / 2)
    return counts


def noisy(turn, count):
    rng = random.Random(0)
    return [turn * rng.lognormvariate(0, 0.15) for _ in range(count)]


@pytest.mark.parametrize("leads", [False, True])
@pytest.mark.parametrize("turn", [4, 12, 30])
def test_the_rounds_soon_cover_the_hosts_turn_and_little_more(leads, turn):
    counts = play(make(GapPacer), noisy(turn, 200), leads)
    assert mean(counts[10:15]) + leads > 0.7 * turn
    assert 0.85 * turn < median(counts) + leads < 1.35 * turn


@pytest.mark.parametrize(("leads", "rounds"), [(False, 1), (True, 0)])
def test_a_device_that_sets_the_pace_gets_stocks_steps(leads, rounds):
    assert set(play(make(GapPacer), noisy(0.6, 50), leads)) == {rounds}


@pytest.mark.parametrize("leads", [False, True])
def test_one_pause_of_the_host_lengthens_no_step(leads):
    assert max(play(make(GapPacer), [4] * 30 + [80] + [4] * 30, leads)) <= 5


@pytest.mark.parametrize("leads", [False, True])
def test_the_rounds_follow_a_host_that_has_less_to_do(leads):
    assert max(play(make(GapPacer), [12] * 30 + [4] * 120, leads)[-30:]) <= 4


def test_no_rounds_stand_before_a_prefill_that_would_wait_for_them():
    counts = play(make(GapPacer), noisy(12, 400), leads=True, synchronises=True)
    assert 0 < max(counts) <= 15
    assert sum(map(bool, counts[40:])) <= 5
    # They return once the host no longer waits.
    play(pacer := make(GapPacer), noisy(12, 400), leads=True, synchronises=True)
    assert min(play(pacer, noisy(12, 420), leads=True)[-10:]) > 7


@pytest.mark.parametrize(
    ("turn", "waiting", "budget_ms", "holds"),
    [
        (6, [], 250, True),
        (6, ["b"], 250, False),
        (0.6, [], 250, False),
        (6, [], 0, False),
    ],
)
def test_a_slow_host_hands_out_a_first_token_before_it_launches_more(
    turn, waiting, budget_ms, holds
):
    play(pacer := make(GapPacer), [turn] * 30, leads=False)
    pacer.switches = Switches(burst_ms=budget_ms)
    pacer.queues = SimpleNamespace(waiting=waiting)
    pacer.scheduled(step := SimpleNamespace(**vars(STEP) | {"scheduled_new_reqs": ["a"]}))
    assert pacer.may_schedule(True) != holds
    stock = StockStep(True, None)
    pacer.observe(step, SimpleNamespace(rounds=None, stock=stock, host_may_have_waited=0))
    assert pacer.may_schedule(True)


@pytest.mark.parametrize("synchronises", [False, True])
def test_behind_a_queue_a_first_token_goes_first_only_if_that_costs_no_rounds(
    synchronises,
):
    play(pacer := make(GapPacer), [12] * 30, leads=False)
    play(pacer, [12] * 30, leads=True, synchronises=synchronises)
    pacer.queues.waiting.append("b")
    pacer.scheduled(SimpleNamespace(scheduled_new_reqs=["a"]))
    assert pacer.may_schedule(True) != synchronises


@pytest.mark.parametrize(("waited", "leads"), [(0, False), (3, True)])
def test_rounds_fill_the_wait_before_a_pass_that_outlasts_its_launch(waited, leads):
    pacer, stock = make(GapPacer), StockStep(True, None, waited=waited * ROUND)
    record = SimpleNamespace(rounds=None, stock=stock, host_may_have_waited=False)
    for _ in range(10):
        pacer.observe(STEP, record)
    assert pacer.may_lead() == leads
    assert min(pacer.round_limits(STEP, 8, 0, True).values()) == waited


def test_a_short_wait_after_the_leading_rounds_does_not_feed_their_number():
    """With LoRA, a fast host waits for the rounds and then soon launches the pass."""
    pacer, counts = make(GapPacer), []
    pacer.lengths[True] = 3 * ROUND
    stock = StockStep(True, None, waited=0.45 * ROUND)
    for _ in range(40):
        counts.append(n := min(pacer.round_limits(STEP, 8, 0, True).values()))
        timing, spans = Timing(n * ROUND, 0), [Span(0, n, n * ROUND)]
        rounds = SimpleNamespace(timing=timing, number=n, spans=spans, members="8" * 8)
        record = {"rounds": rounds if n else None, "host_may_have_waited": False}
        pacer.observe(STEP, SimpleNamespace(stock=stock, **record))
    assert max(counts) == counts[0] == 2


def test_a_wait_before_each_burst_does_not_feed_its_length():
    assert max(play(make(GapPacer), [6] * 400, leads=False, synchronises=True)) <= 6


@pytest.mark.parametrize(
    ("budget_ms", "round_ms", "whole_step", "leading"),
    [(10, 0.7, 14, 13), (10, 25, 1, 0), (0, 6, 64, 63)],
)
def test_a_host_that_cannot_be_hidden_gets_the_whole_budget(
    budget_ms, round_ms, whole_step, leading
):
    pacer = make(Pacer, budget_ms, round_ms / 1e3)
    limits = (pacer.round_limits(STEP, 8, 0, leads) for leads in (False, True))
    assert [min(each.values()) for each in limits] == [whole_step, leading]


def test_the_budget_bounds_the_rounds_that_hide_a_host():
    assert max(play(make(GapPacer, budget_ms=10.5), [30] * 20, leads=False)) == 10


@pytest.mark.parametrize(("turn", "rounds"), [(8, 1), (0.6, 0)])
def test_a_batch_size_is_timed_only_where_there_may_be_a_gap(turn, rounds):
    play(pacer := make(GapPacer), [turn] * 20, leads=True)
    assert min(pacer.round_limits(STEP, 800, 0, True).values()) == rounds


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
