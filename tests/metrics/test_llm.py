"""`get_mlu_metrics` on real engines."""

import csv
import json
import os
import subprocess
import sys
import time
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from tqdm import tqdm
from vllm import envs

from tests import models
from tests.engines import Engine, greedy
from tests.models import random_prompts
from tests.stages.test_grammar import compiling
from tests.structures import structured
from vllm_plugin_zero.cpu.kernels.team import team
from vllm_plugin_zero.metrics import hardware, recorder

PROMPTS = random_prompts([10, 30])
RELEASED = Path(__file__).with_name("released")


@pytest.fixture(autouse=True)
def debug(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("VLLM_LATENCY_DEBUG", "1")
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture(scope="module", params=[True, False], ids=["on", "off"])
def shared(request, llama):
    """Without drafts, so that the tests can count its rounds."""
    options = {"enable_prefix_caching": False, "max_num_batched_tokens": 32}
    env = {"VLLM_ZERO_STOCK_DRAFTS": "1"}
    with Engine(llama, on=request.param, env=env, **options) as e:
        yield e


@pytest.fixture
def engine(shared):
    shared.llm.metric.reset_metric()
    return shared


def test_columns_come_from_what_ran(engine):
    [(tokens, _, _)] = engine.generate(PROMPTS[:1], greedy(20))
    stop = next(i for i in range(5, 20) if tokens[i] not in tokens[:i])
    engine.generate(PROMPTS, [greedy(20, stop_token_ids=[tokens[stop]]), greedy(4)])
    report = engine.llm.get_mlu_metrics().to_dict()
    first, second = report["iterations"]
    assert (first["batch size"], first["decode times"], first["prefill steps"]) == (
        1,
        19,
        1,
    )
    # In stock steps the second prompt's last chunk rides along with the first one's
    # second token. In bursts the first answer has ended by then.
    decodes = stop + 3 if engine.runner.executor else stop - 1
    assert (second["batch size"], second["input len"], second["prefill steps"]) == (
        2,
        20,
        2,
    )
    assert (second["output len"], second["decode times"]) == ((stop + 5) / 2, decodes)
    assert report["average"]["batch size"] == 1.5
    may_be_zero = "cached input share", "host wait is lower bound"
    assert first.pop("acceptance rate", None) is None and first["tokens per pass"] == 1
    assert all(value > 0 for name, value in first.items() if name not in may_be_zero)
    assert first["per token latency device(ms)"] <= first["per token latency(ms)"] * 1.2
    assert first["total cache memory(GB)"] == pytest.approx(2**23 / 2**30, rel=0.01)
    assert 2 <= first["peak KV blocks"] <= 3 < first["KV blocks"]
    assert [request["output len"] for request in report["requests"]] == [20, stop + 1, 4]
    assert set(report["request_percentiles"]) == {"p50", "p90", "p99"}
    assert report["environment"]["peaks"]["source"]
    assert json.loads(json.dumps(report)) == report


def test_what_is_printed_and_saved_tells_on_from_off(engine, tmp_path, capsys):
    engine.generate(PROMPTS[:1], greedy(20))
    on, report = engine.stats["bursts"] > 0, engine.llm.get_mlu_metrics()
    [line] = [x for x in capsys.readouterr().out.splitlines() if "host wait" in x]
    assert line.count(">=") == (0 if on else 2)
    assert isinstance(report.to_dict()["average"]["host wait(%)"], float)

    engine.llm.metric.to_csv(tmp_path / "rows.csv")
    [row] = csv.DictReader((tmp_path / "rows.csv").read_text().splitlines())
    assert list(row.items())[-4:] == [
        ("host wait is lower bound", "0" if on else "1"),
        ("zero_overhead", "on" if on else "off"),
        ("device", report.environment["device"]),
        ("plugin version", version("vllm-plugin-zero")),
    ]
    report.save_trace(trace := tmp_path / "new" / "folders" / "trace.json")
    assert json.loads(trace.read_text())["traceEvents"]


@pytest.mark.cpu
def test_the_best_measurement_of_each_peak_is_kept(tmp_path):
    key = f"{hardware.device_name(cpu := torch.device('cpu'))}, {team().size} threads"
    key += ", torch.float32"
    (cache := tmp_path / "zero" / "peaks.json").parent.mkdir()
    cache.write_text(json.dumps({key: [1e15, 1.0], "another device": [2.0, 3.0]}))
    with patch.object(envs, "VLLM_CACHE_ROOT", str(tmp_path)):
        peaks = hardware.peaks.__wrapped__(cpu, torch.float32)
    assert peaks["flops"] == 1e15 and peaks["bytes"] > 1e6
    kept = {key: [1e15, peaks["bytes"]], "another device": [2, 3]}
    assert json.loads(cache.read_text()) == kept


@pytest.fixture(scope="module")
def report_of_a_repeated_prompt(llama):
    """With peaks that any run beats."""
    peaks = {"flops": 1.0, "bytes": 1.0, "source": "measured on nothing"}
    with (
        patch.dict(os.environ, VLLM_LATENCY_DEBUG="1"),
        patch.object(hardware, "peaks", lambda *args: peaks),
        Engine(llama) as engine,
    ):
        for _ in range(2):
            engine.generate(random_prompts([64]), greedy(2))
        return engine.llm.get_mlu_metrics()


def test_a_run_that_beats_a_peak_shows_it(report_of_a_repeated_prompt):
    assert report_of_a_repeated_prompt.environment["peaks"]["flops"] == 1
    assert report_of_a_repeated_prompt.average["context HFU(%)"] > 100


def test_cached_tokens_are_not_prefilled(report_of_a_repeated_prompt):
    report = report_of_a_repeated_prompt
    prefilled = [
        request["prefill rate(tokens/s)"] * request["prefill time(ms)"] / 1e3
        for request in report.requests
    ]
    assert prefilled == pytest.approx([64, 16])
    assert [request["cached input len"] for request in report.requests] == [0, 48]
    assert [row["cached input share"] for row in report.iterations] == [0, 0.75]


def test_against_a_stopwatch(engine):
    prompts = [{"prompt_token_ids": prompt} for prompt in random_prompts([8] * 4)]
    errors = []
    for _ in range(7):
        start = time.perf_counter()
        engine.llm.generate(prompts, greedy(110), use_tqdm=False)
        stopwatch = 1e3 * (time.perf_counter() - start)
        row = engine.llm.get_mlu_metrics().iterations[-1]
        parts = row["context latency(ms)"] + 109 * row["per token latency(ms)"]
        errors.append(
            (1 - row["e2e latency(ms)"] / stopwatch, abs(1 - parts / stopwatch))
        )
    # The median, because an interruption may fall between the two clocks.
    e2e, parts = (sorted(column)[3] for column in zip(*errors, strict=True))
    assert 0 <= e2e < 0.05
    assert parts < 0.1


def test_arguments(engine, capsys, zero_log):
    for _ in range(12):
        engine.generate(PROMPTS[:1], greedy(5, n=2, temperature=1.0))
    report = engine.llm.get_mlu_metrics(
        2, False, 10, 5, 1, None, False, False, {"size": "2x2"}, 1, 0, 4
    )
    assert "was given" not in zero_log.text
    assert len(report.iterations) == 10
    assert (report.average["batch size"], report.average["size"]) == (8, "2x2")
    alone = engine.llm.get_mlu_metrics(2).average["e2e throughput(tokens/s)"]
    assert report.average["e2e throughput(tokens/s)"] == pytest.approx(4 * alone)
    table = capsys.readouterr().out
    assert max(map(len, table.splitlines())) <= 100
    assert "iter 2 " in table and "iter 1 " not in table and "average" in table

    engine.llm.get_mlu_metrics(only_average=True)
    assert "iter" not in capsys.readouterr().out
    engine.llm.get_mlu_metrics(show_per_iter=True)
    table = capsys.readouterr().out
    assert table.count("iter ") == table.count("iter 11") == 1 and "average" not in table

    wrong = {"input_len": 9, "output_len": 6, "tp_nums": 2, "quantization": "awq"}
    wrong |= {
        "is_embedding_task": True,
        "total_prefill_steps": 3,
        "num_speculative_tokens": 2,
    }
    assert engine.llm.get_mlu_metrics(**wrong).average["input len"] == 10
    assert all(f"was given {name}=" in zero_log.text for name in wrong)


def test_errors(engine):
    with pytest.raises(ValueError, match="no iteration yet"):
        engine.llm.get_mlu_metrics()
    with pytest.raises(ValueError, match="call get_mlu_metrics"):
        engine.llm.metric.to_csv("unwritten.csv")
    engine.generate(PROMPTS, greedy(2))
    for bad, cause in (
        ({"metrics_idx_start": 1}, "metrics_idx_start=1 .* 0 to 0"),
        ({"metrics_idx_start": -1}, "out of range"),
        ({"dp_size": 0}, "dp_size=0"),
        ({"mm_kwargs": {"batch size": 1}}, "cannot replace"),
    ):
        with pytest.raises(ValueError, match=cause):
            engine.llm.get_mlu_metrics(**bad)


def test_a_call_that_raises_records_nothing(engine):
    class Interrupted(tqdm):
        def update(self, n=1):
            raise KeyboardInterrupt

    prompt = {"prompt_token_ids": [5]}
    with pytest.raises(Exception, match="maximum"):
        engine.llm.generate([prompt, {"prompt_token_ids": [5] * 500}], greedy(2))
    with pytest.raises(KeyboardInterrupt):
        engine.llm._add_completion_requests(prompt, greedy(2), use_tqdm=False)
        engine.llm.wait_for_completion(use_tqdm=Interrupted)
    time.sleep(0.5)
    start = time.perf_counter()
    engine.llm.chat([{"role": "user", "content": "hi"}], greedy(3), chat_template="abc")
    stopwatch = 1e3 * (time.perf_counter() - start)
    [only] = engine.llm.get_mlu_metrics().iterations
    assert (only["input len"], only["output len"]) == (3, 3)
    assert only["e2e latency(ms)"] < stopwatch


def test_without_the_variable(engine, monkeypatch, zero_log):
    monkeypatch.delenv("VLLM_LATENCY_DEBUG")
    engine.generate(PROMPTS, greedy(2))
    assert engine.llm.get_mlu_metrics() is None
    assert "VLLM_LATENCY_DEBUG=1" in zero_log.text


def test_host_only_and_each_llm_on_its_own(engine, llama, monkeypatch):
    engine.generate(PROMPTS, greedy(2))
    monkeypatch.delenv("VLLM_LATENCY_DEBUG")
    monkeypatch.setenv("VLLM_LATENCY_DEBUG_NO_DEVICE", "1")
    with Engine(llama) as other:
        other.generate(PROMPTS, greedy(9))
        [columns] = other.llm.get_mlu_metrics().iterations
    assert columns["per token latency(ms)"] > 0
    assert {v for name, v in columns.items() if "device" in name or "%" in name} == {None}
    assert engine.llm.get_mlu_metrics().average["output len"] == 2


def test_memory_is_bounded(llama, zero_log):
    with (
        patch.object(recorder, "MAX_ITERATIONS", 40),
        patch.object(recorder, "_MAX_DETAILS", 30),
        patch.object(recorder, "_FETCH_AFTER_CALLS", 8),
        Engine(llama) as engine,
    ):
        wrapper = engine.core.model_executor.driver_worker
        assert "_zero_tracer" not in vars(wrapper)  # As on a server.
        for _ in range(100):
            engine.generate([[5]], greedy(3))
        tracer = wrapper._zero_tracer
        assert len(tracer._steps) < 20 and len(tracer._blocks) <= 1
        report = engine.llm.get_mlu_metrics().to_dict()
    assert (report["first_iteration"], len(report["iterations"])) == (60, 40)
    assert len(report["requests"]) == 11
    assert "Only the last 40 iterations are kept" in zero_log.text


@pytest.mark.parametrize("on", [True, False])
def test_a_draft_whose_acceptance_is_known(llama, tmp_path, on):
    unrelated = models.save_model(tmp_path, "llama", seed=1)
    for draft, rate, rounds in ((llama, 1, 10), (unrelated, 0, 40)):
        config = {"method": "draft_model", "model": draft, "num_speculative_tokens": 3}
        with Engine(llama, on=on, speculative_config=config) as engine:
            # A seed keeps the speculation length fixed, and top-k 1 the answer greedy.
            engine.generate(PROMPTS[:1], greedy(41, temperature=1.0, top_k=1, seed=0))
            columns = engine.llm.get_mlu_metrics().average
        assert (columns["K"], columns["acceptance rate"]) == (3, rate)
        assert columns["decode times"] == rounds
        assert columns["tokens per pass"] == 40 / rounds
        per_token = columns["per token latency(ms)"]
        assert columns["per step latency(ms)"] == pytest.approx(per_token * 40 / rounds)


def test_default_drafts_show(llama):
    with Engine(llama) as engine, engine.drafts_costing(1 / 20):
        engine.generate(PROMPTS[:1], greedy(81, allowed_token_ids=[5, 6]))
        columns, stats = engine.llm.get_mlu_metrics().average, engine.stats
    assert columns["decode times"] == stats["request_rounds"] < 80
    assert columns["tokens per pass"] == 80 / stats["request_rounds"]
    assert 0 < columns["acceptance rate"] < 1
    assert columns["per token latency device(ms)"] == pytest.approx(
        columns["SCORE_DECODE time device(ms)"] / 80
    )


def test_embedding_has_no_decode_columns(llama):
    with Engine(llama, bursts=False, runner="pooling", convert="embed") as engine:
        engine.llm.embed(["some text", "more"], use_tqdm=False)
        columns = engine.llm.get_mlu_metrics(is_embedding_task=True).average
    assert (columns["batch size"], columns["input len"]) == (2, 6.5)
    assert columns["context latency device(ms)"] > 0
    assert not [name for name in columns if "decode" in name or "per token" in name]


def test_the_multimodal_encoder_is_timed(tmp_path):
    with Engine(models.save_vision_model(tmp_path)) as engine:
        engine.llm.generate(models.image_prompt(), greedy(3), use_tqdm=False)
        columns = engine.llm.get_mlu_metrics().average
    encoder = columns["multimodal encoder latency device(ms)"]
    assert 0 < encoder < columns["context latency device(ms)"]


@pytest.mark.slow
def test_the_example_with_the_engine_in_its_own_process(llama, tmp_path):
    (tmp_path / "latency.csv").write_bytes(old := (RELEASED / "1.csv").read_bytes())
    script = Path(__file__).parents[2] / "examples" / "latency.py"
    env = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    result = subprocess.run(
        [sys.executable, script, llama],
        env=env,
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "per token latency device(ms)" in result.stdout

    lines = (tmp_path / "latency.csv").read_bytes().splitlines()
    for before, after in zip(old.splitlines(), lines[:-1], strict=True):
        assert after.startswith(before + b",")
    with (tmp_path / "latency.csv").open() as file:
        *_, row = csv.DictReader(file)
    leading = [
        "datetime",
        "model",
        "weight dtype",
        "batch size",
        "input len",
        "output len",
        "tp",
    ]
    assert list(row)[:7] == leading
    assert (row["model"], row["batch size"], row["output len"]) == (llama, "2", "32")

    events = json.loads((tmp_path / "latency.trace.json").read_text())["traceEvents"]
    tracks = {
        event["args"]["name"]: event["tid"] for event in events if event["ph"] == "M"
    }
    spans = {
        n: [e for e in events if e["ph"] == "X" and e["tid"] == t]
        for n, t in tracks.items()
    }
    assert len(spans["calls"]) == 3
    assert sum(event["args"]["tokens"] for event in spans["device"]) == 3 * 2 * 32
    for track in spans.values():  # Perfetto drops slices that overlap.
        assert all(a["ts"] + a["dur"] <= b["ts"] + 1 for a, b in pairwise(track))


def test_speculation_beside_a_grammar_that_is_still_compiling(llama):
    ngram = {"method": "ngram", "num_speculative_tokens": 2}
    params = [greedy(40), greedy(40, **structured("json"))]
    with Engine(llama, speculative_config=ngram) as engine, engine.bursts_of(2, 2):
        engine.llm.metric.reset_metric()
        with compiling(lambda: time.sleep(0.05)):
            answers = engine.generate(PROMPTS, params)
        assert engine.stats["burst_tokens"] > 60
        assert [len(answer.tokens) for answer in answers] == [40, 40]
        assert engine.llm.get_mlu_metrics().to_dict()["format_version"] == 1
