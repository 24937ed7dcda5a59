import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode
from vllm.v1.metrics.perf import ModelMetrics

from benchmarks.common import byte_tokenizer
from tests import models
from tests.engines import Engine, greedy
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


def reported_work(engine, column, peak):
    """The FLOPs or bytes behind a column of the report on a prefill."""
    report = engine.llm.get_mlu_metrics()
    seconds = report.average["context latency device(ms)"] / 1e3
    return report.average[column] / 100 * report.environment["peaks"][peak] * seconds


@pytest.fixture
def debug(monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_LATENCY_DEBUG", "1")
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))


def test_an_encoder_has_no_gate_and_no_head(tmp_path, debug):
    shape = models.SHAPE | {"num_attention_heads": 2, "vocab_size": 4096}
    del shape["head_dim"], shape["num_key_value_heads"]
    config = transformers.BertConfig(**shape)
    byte_tokenizer().save_pretrained(tmp_path)
    folder = models.save_randomised(tmp_path, transformers.BertModel, config)
    model = transformers.BertModel.from_pretrained(folder, attn_implementation="eager")
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(torch.ones(1, 50, dtype=torch.long))
    with Engine(folder, bursts=False) as engine:
        engine.llm.embed([{"prompt_token_ids": [5] * 50}], use_tqdm=False)
        flops = reported_work(engine, "context HFU(%)", "flops")
    assert flops == pytest.approx(counter.get_total_flops(), rel=0.01)


@pytest.mark.cpu
def test_a_quantised_decoder_with_no_gate_and_its_own_width(tmp_path, debug):
    folder = models.save_model(tmp_path, "gpt2", n_inner=1024)
    model = transformers.GPT2LMHeadModel.from_pretrained(
        folder, attn_implementation="eager"
    )
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(torch.ones(1, 1, dtype=torch.long))
    with Engine(folder, quantization="zero_int8") as engine:
        engine.generate([[5]], greedy(1))
        flops = reported_work(engine, "context HFU(%)", "flops")
        moved = reported_work(engine, "context IO efficiency(%)", "bytes")
    assert flops == pytest.approx(counter.get_total_flops(), rel=0.01)
    assert 1 < moved / (flops / 2) < 1.5  # A byte for each weight, and its scales.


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
