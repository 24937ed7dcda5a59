"""However a weight changes, the next burst uses the new one."""

import pytest
import torch

from tests import models
from tests.engines import Answer, Engine, greedy

PROMPTS = models.random_prompts([4, 9])


@pytest.fixture(scope="module")
def pair(llama):
    with Engine(llama) as zero, Engine(llama, on=False) as stock:
        yield zero, stock


def last(model, suffix):
    return [module for name, module in model.named_modules() if name.endswith(suffix)][-1]


def in_place(model):
    last(model, "down_proj").weight.data.mul_(-1)


def new_data(model):
    for weight in model.parameters():
        weight.data = weight.data * 0.9


def new_storage(model):
    weight = last(model, "down_proj").weight
    weight.set_(-weight)


def new_parameter(model):
    layer = last(model, "down_proj")
    layer.weight = torch.nn.Parameter(-layer.weight, requires_grad=False)


def behind_the_modules_back(model):
    layer = last(model, "o_proj")
    layer._parameters["weight"] = torch.nn.Parameter(-layer.weight, requires_grad=False)


def a_bias_where_there_was_none(model):
    layer = last(model, "o_proj")
    layer.bias = torch.nn.Parameter(layer.weight[:, 0] * 20, requires_grad=False)


def new_buffer(model):
    rotary = last(model, "self_attn").rotary_emb
    # vLLM shares this module between engines, so each must end with the same values.
    cache = rotary.cos_sin_cache
    rotary.cos_sin_cache = cache.clone()
    cache.zero_()


def new_module(model):
    first, second = model.model.layers
    first.mlp, second.mlp = second.mlp, first.mlp


@pytest.mark.cpu  # With the switch off, a GPU's graphs keep the old weights.
@pytest.mark.parametrize(
    "change",
    [
        in_place,
        new_data,
        new_storage,
        new_parameter,
        behind_the_modules_back,
        a_bias_where_there_was_none,
        new_buffer,
        new_module,
    ],
)
def test_a_change_between_calls(pair, zero_log, change):
    zero, stock = pair
    before = zero.generate(PROMPTS, greedy(30))
    for engine in pair:
        with torch.no_grad():
            engine.llm.apply_model(change)
        engine.llm.reset_prefix_cache()
    after = zero.generate(PROMPTS, greedy(30))
    assert after == stock.generate(PROMPTS, greedy(30))
    assert after != before or change is new_buffer
    assert zero.stats["burst_tokens"] == 58
    assert zero_log.text.count("The weights have moved") == (change is not in_place)


@pytest.mark.cpu
def test_a_change_between_two_bursts(pair):
    def answer(engine):
        front = engine.llm.llm_engine
        front.add_request("id", {"prompt_token_ids": PROMPTS[0]}, greedy(20))
        for _ in range(5):
            front.step()
        engine.llm.collective_rpc("zero_stats")  # Waits for the steps in flight.
        new_parameter(engine.runner.model)
        outputs = []
        while front.has_unfinished_requests():
            outputs += front.step()
        return Answer.of(outputs[-1].outputs[0])

    zero, stock = pair
    with zero.bursts_of(1), zero.counting():
        for engine in pair:
            engine.drain()
        assert answer(zero) == answer(stock)
    assert zero.stats["burst_tokens"] == 19


def test_a_reload_keeps_the_recordings(llama, stock, tmp_path, zero_log):
    with Engine(models.save_model(tmp_path, "llama", seed=1)) as engine:
        before = engine.generate(PROMPTS, greedy(30))
        engine.llm.collective_rpc("reload_weights", kwargs={"weights_path": llama})
        engine.llm.reset_prefix_cache()
        after = engine.generate(PROMPTS, greedy(30))
        assert before != after == stock.generate(PROMPTS, greedy(30))
        assert engine.stats["burst_tokens"] == 58
    assert "The weights have moved" not in zero_log.text
