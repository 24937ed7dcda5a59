import json
import sys

import pytest

from benchmarks.gpu_check import __main__ as gpu_check
from benchmarks.gpu_check.summary import summarise


@pytest.mark.slow
def test_a_stage_that_fails_or_hangs_does_not_stop_the_next(tmp_path, monkeypatch):
    bodies = {"fails": "1 / 0", "hangs": "__import__('time').sleep(600)", "works": "pass"}
    for name, body in bodies.items():
        (path := tmp_path / f"test_{name}.py").write_text(f"def test(): {body}")
        monkeypatch.setitem(gpu_check.TESTS, name, [str(path)])
    result = tmp_path / "result.json"
    flags = ["--only", *bodies, "--seconds", "20", "--json", str(result)]
    monkeypatch.setattr(sys, "argv", ["gpu-check", *flags])
    monkeypatch.setattr(gpu_check, "ENVIRONMENT", {})
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    assert gpu_check.main() == 1
    stages = json.loads(result.read_text())["stages"]
    assert [s["status"] for s in stages.values()] == ["failed", "out of time", "passed"]
    assert "ZeroDivisionError" in "".join(stages["fails"]["summary"])


def test_the_baseline_is_the_faster_stock_mode():
    common = {"workload": "batch 64", "speedup": 1.0, "same_tokens": 1.0}
    counters = {"bursts": 9, "busy_microseconds": 990, "idle_microseconds": 10}
    times = {"off": 3.0, "control": 2.0, "deep queue": 2.4, "on": 2.0}
    facts = {"device": "card", "device_bytes": 0, "start_up_seconds": 30}
    document = {
        "results": [
            common | {"mode": mode, "ms_per_token": ms, "counters": counters}
            for mode, ms in times.items()
        ],
        "modes": {"deep queue": facts, "on": facts | {"device_bytes": 3e8}},
    }
    speed, cost = summarise("Qwen3-0.6B", document, {"batch 64": 1.5})
    assert "deep queue" in speed
    assert "1.20x (MISSED 1.5)" in speed
    assert "idle 1.0%; the model of an H100 is off by -25%" in speed
    assert cost == "card: +300 MB, +0.0 s of start-up"
