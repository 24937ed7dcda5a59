"""The arithmetic, on examples worked by hand."""

import pytest
from vllm.v1.metrics.perf import PerfStats

from vllm_plugin_zero.engine.work import Row
from vllm_plugin_zero.metrics.iteration import Setting, summarize
from vllm_plugin_zero.metrics.steps import Call, Step, sequence_id


def step(launched, done, device, *rows, blocks=1, replayed=True):
    """Times in milliseconds; `device` is (start, duration)."""
    start, busy = (ms / 1e3 for ms in device) if device else (None, None)
    host = launched / 1e3, 1e-4, done / 1e3
    return Step(*host, start, busy, None, blocks, replayed, list(rows))


def test_chunked_prefill_uneven_lengths_and_a_surplus_step():
    call = Call(0.0, 0.2, {"0/0": (30, 7), "1/0": (10, 3)})
    steps = [
        step(2, 20, (2, 16), Row("0-a", True, 0, 24)),
        step(
            20,
            50,
            (20, 24),
            Row("0-a", True, 24, 6, tokens=1),
            Row("1-b", True, 0, 10, tokens=1),
        ),
        step(
            45,
            130,
            (50, 60),
            Row("0-a", False, 0, 1, 4, 4),
            Row("1-b", False, 0, 1, 2, 2),
            blocks=4,
        ),
        step(120, 170, (130, 30), Row("0-a", False, 0, 1, 2, 2)),
        step(
            160, 190, (170, 15), Row("0-a", False, 0, 1, 1, 1)
        ),  # Past the request's end.
        step(190, 195, (190, 5), Row("9-c", True, 0, 5, tokens=1)),  # Of another call.
    ]
    setting = Setting(
        kv_blocks=100,
        cache_bytes=2**29,
        profile_bytes=2**31,
        work=lambda rows: PerfStats(
            sum(r.width * r.rounds for r in rows),
            10 * max(r.rounds for r in rows),
        ),
        peak_flops=2000,
        peak_bytes=1000,
    )
    iteration = summarize(3, call, steps, setting)
    assert iteration.columns == pytest.approx(
        {
            "batch size": 2,
            "input len": 20,
            "output len": 5,
            "context latency(ms)": 50,
            "context latency device(ms)": 40,
            "e2e latency(ms)": 200,
            "e2e throughput(tokens/s)": 50,
            "prefill steps": 2,
            "cached input share": 0,
            "context HFU(%)": 100 * 40 / 0.04 / 2000,
            "context IO efficiency(%)": 100 * 20 / 0.04 / 1000,
            "per token latency(ms)": 120 / 6,
            "per token latency device(ms)": 90 / 6,
            "decoder throughput(tokens/s)": 8 / 0.12,
            "decode times": 6,
            "tokens per pass": 1,
            "decoder HFU(%)": 100 * 8 / 0.09 / 2000,
            "decoder IO efficiency(%)": 100 * 60 / 0.09 / 1000,
            "PREFILL time device(ms)": 40,
            "SCORE_DECODE time device(ms)": 90,
            "host wait(%)": 100 * 28 / 158,
            "profile memory(GB)": 2,
            "total cache memory(GB)": 0.5,
            "KV blocks": 100,
            "peak KV blocks": 4,
            "host wait is lower bound": 0,
        }
    )
    assert iteration.requests[1] == pytest.approx(
        {
            "iteration": 3,
            "request": "1/0",
            "input len": 10,
            "cached input len": 0,
            "output len": 3,
            "prefill time(ms)": 30,
            "prefill rate(tokens/s)": 10 / 0.03,
            "decode time(ms)": 80,
            "decode rate(tokens/s)": 2 / 0.08,
        }
    )


@pytest.mark.parametrize(
    ("setting", "own_columns"),
    [
        (
            Setting(num_speculative_tokens=3),
            {"per step latency(ms)": 20, "per step latency device(ms)": 18, "K": 3},
        ),
        (Setting(may_draft=True), {"SCORE_DECODE time device(ms)": 72}),
    ],
    ids=["vLLM's", "default drafts"],
)
def test_speculation(setting, own_columns):
    call = Call(0.0, 0.1, {"0/0": (4, 13), "1/0": (4, 5)})
    steps = [
        step(
            0, 10, (0, 9), Row("0", True, 0, 4, tokens=1), Row("1", True, 0, 4, tokens=1)
        ),
        step(
            10,
            90,
            (10, 72),
            Row("0", False, 0, 4, 4, 12, 12, 8),
            Row("1", False, 0, 4, 4, 4, 12, 0),
        ),
    ]
    columns = summarize(0, call, steps, setting).columns
    expected = own_columns | {
        "decode times": 4,
        "tokens per pass": 2,
        "per token latency(ms)": 10,
        "acceptance rate": 1 / 3,
    }
    assert {name: columns[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize(("last_replayed", "bound"), [(True, 0), (False, 1)])
def test_one_stock_decode_makes_host_wait_a_lower_bound(last_replayed, bound):
    decode = Row("0", False, 0, 1, tokens=1)
    steps = [
        step(0, 10, (0, 10), Row("0", True, 0, 4, tokens=1), replayed=False),
        step(10, 20, (10, 5), decode),
        step(20, 40, (20, 20), decode, replayed=last_replayed),
    ]
    columns = summarize(0, Call(0.0, 0.1, {"0/0": (4, 3)}), steps, Setting()).columns
    assert columns["host wait(%)"] == pytest.approx(12.5)
    assert columns["host wait is lower bound"] == bound


def test_what_was_not_measured_is_absent_and_never_zero():
    call = Call(0.0, 0.1, {"0/0": (4, 1)})
    steps = [step(0, 10, None, Row("0", True, 0, 4, tokens=1))]
    columns = summarize(0, call, steps, Setting(multimodal=True)).columns
    zeros = [name for name, value in columns.items() if value == 0]
    assert zeros == ["cached input share", "decode times"]
    unmeasured = ("device", "per token", "decoder", "%", "memory", "bound")
    assert {v for name, v in columns.items() if any(w in name for w in unmeasured)} == {
        None
    }


@pytest.mark.parametrize(
    ("engine_id", "name"), [("7", "7/0"), ("7-0af1", "7/0"), ("2_17-0af1", "17/2")]
)
def test_sequence_ids(engine_id, name):
    assert sequence_id(engine_id) == name
