"""The tuner, on simulated rounds with known costs and acceptance."""

import random
from collections import Counter

import numpy as np
import pytest

from vllm_plugin_zero.executor.buffers import ACCEPTED, DRAFTED, LOG_WIDTH
from vllm_plugin_zero.scheduler.draft_tuner import DraftTuner
from vllm_plugin_zero.scheduler.round_times import RoundTimes

K = 6


class Simulation:
    def __init__(self, cost_per_draft):
        self.cost_per_draft = cost_per_draft
        self.times = RoundTimes()
        self.tuner = DraftTuner([K, K // 2, 0], self.times, by_matches=False)
        self.rng = random.Random(0)

    def run(self, acceptance, bursts, slowdown=1):
        """Returns tokens per second, where plain rounds make 1, and the choices."""
        tokens, seconds, choices = 0, 0, Counter()
        for _ in range(bursts):
            drafts = self.tuner.choose(1, K, False)
            accepted = 0
            while accepted < drafts and self.rng.random() < acceptance:
                accepted += 1
            log = np.zeros((1, 1, LOG_WIDTH), dtype=np.int32)
            log[..., ACCEPTED], log[..., DRAFTED] = accepted, drafts
            self.tuner.acceptance[False].observe(log, [1])
            cost = 1 + drafts * self.cost_per_draft
            self.times.observe(1, drafts, cost * slowdown)
            tokens, seconds = tokens + accepted + 1, seconds + cost
            choices[drafts] += 1
        return tokens / seconds, choices


@pytest.mark.parametrize(("acceptance", "best"), [(0.0, 0), (0.55, 3), (0.98, 6)])
def test_it_settles_on_the_best_length(acceptance, best):
    _, choices = Simulation(cost_per_draft=0.15).run(acceptance, 2000)
    assert choices.most_common(1)[0][0] == best


@pytest.mark.parametrize("cost_per_draft", [0.02, 0.2, 1.0])
def test_useless_drafts_cost_little(cost_per_draft):
    simulation = Simulation(cost_per_draft)
    simulation.run(0.0, 50)
    rate, choices = simulation.run(0.0, 3000)
    assert rate > 0.98
    assert choices[K // 2] > 0


def test_a_machine_that_slows_down_is_no_reason_to_draft():
    simulation = Simulation(cost_per_draft=0.1)
    simulation.run(0.0, 500)
    rates = [simulation.run(0.0, 20, slowdown)[0] for slowdown in [1, 1.8] * 50]
    assert np.mean(rates) > 0.98


def test_it_comes_back_when_drafts_pay_again():
    simulation = Simulation(cost_per_draft=0.05)
    simulation.run(0.0, 500)
    simulation.run(0.95, 100)
    _, choices = simulation.run(0.95, 100)
    assert choices[K] > 85
