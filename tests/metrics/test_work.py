import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode
from vllm.v1.metrics.perf import ModelMetrics

from vllm_plugin_zero.engine.work import Row, step_work


@pytest.fixture(scope="module")
def analytic(stock):
    return ModelMetrics(stock.llm.llm_engine.vllm_config)


def test_flops_against_pytorchs_counter(llama, analytic):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        llama, attn_implementation="eager"
    )
    with torch.no_grad():
        with FlopCounterMode(display=False) as prefill:
            cache = model(
                torch.ones(1, 50, dtype=torch.long), logits_to_keep=1
            ).past_key_values
        with FlopCounterMode(display=False) as decode:
            for _ in range(8):
                model(torch.ones(1, 1, dtype=torch.long), past_key_values=cache)
    for counter, row in (
        (prefill, Row("", True, 0, 50, 1, 1)),
        (decode, Row("", False, 50, 1, 8, 8)),
    ):
        flops = step_work(analytic, [row]).num_flops_per_gpu
        assert flops == pytest.approx(counter.get_total_flops(), rel=0.01)


def test_a_burst_costs_what_its_rounds_would_as_steps(analytic):
    burst = step_work(
        analytic, [Row("", False, 10, 1, 5, 5), Row("", False, 70, 1, 2, 2)]
    )
    steps = [
        step_work(
            analytic,
            [Row("", False, start + i, 1, 1, 1) for start in (10, 70)[: 1 + (i < 2)]],
        )
        for i in range(5)
    ]
    for name in (
        "num_flops_per_gpu",
        "num_read_bytes_per_gpu",
        "num_write_bytes_per_gpu",
    ):
        assert getattr(burst, name) == sum(getattr(step, name) for step in steps)
