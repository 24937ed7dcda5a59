import json
import subprocess
from types import SimpleNamespace

import pytest

from tests.cli.forked import ForkedHost
from tests.forks import CONTEXT
from vllm_plugin_zero.cli import bench, engine_process, main
from vllm_plugin_zero.cli.bench import _judge
from vllm_plugin_zero.cli.chart import draw
from vllm_plugin_zero.cli.engine_flags import engine_args
from vllm_plugin_zero.cli.engine_process import Run
from vllm_plugin_zero.cli.harness import Comparison


@pytest.fixture(autouse=True)
def from_the_fork_server(monkeypatch):
    monkeypatch.setattr(bench, "get_context", lambda method: CONTEXT)
    forked = SimpleNamespace(**vars(subprocess) | {"Popen": ForkedHost})
    monkeypatch.setattr(engine_process, "subprocess", forked)


@pytest.mark.slow
def test_a_whole_run_with_flags_for_vllm(custom_code, tmp_path, capsys):
    results, chart = tmp_path / "out.json", tmp_path / "out.png"
    options = (
        f"--batch-sizes 1 3 --output-len 40 --repeats 2 --json {results} --chart {chart}"
    )
    flags = "--max-num-seqs", "2", "--trust-remote-code"
    assert main(["bench", custom_code, *options.split(), *flags]) == 0
    table = capsys.readouterr().out
    assert "speed-up" in table and "control: the switch off again" in table
    assert chart.read_bytes().startswith(b"\x89PNG")

    document = json.loads(results.read_text())
    assert document["format_version"] == 1
    rows = {(row["workload"], row["mode"]): row for row in document["results"]}
    assert len(rows) == 6
    assert {row["same_tokens"] for row in rows.values()} == {1}
    assert rows["batch 3", "on"]["counters"]["rounds"] >= 2 * 38  # Two at a time.
    assert not rows["batch 3", "control"]["counters"].get("bursts")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--output-len", "300"], "add up to 332 tokens"),
        (["--json", "/no/such/folder/out.json"], "cannot write"),
        (["--chart", "out.txt"], "must end in"),
        (["--batchsizes", "1"], "--batchsizes 1. Did you mean --batch-sizes?"),
        (["--gpu-memory-utilization", "7"], "less than or equal to 1"),
        (["--speculative-config", '{"method": "ngram"}'], "num_speculative_tokens"),
        (["--max-model-len", "99"], "160 tokens, but --max-model-len is 99"),
    ],
)
def test_bad_arguments(llama, capsys, arguments, cause):
    assert main(["bench", llama, *arguments]) == 2
    printed = capsys.readouterr().err
    assert cause in printed and "Starting" not in printed


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--dytpe=half", "--repeat", "2"], r"Did you mean --dtype and --repeats\?"),
        (["stray"], "unrecognized arguments: stray$"),
        (["--dtype", "float99"], "--dtype: invalid choice: 'float99'"),
        (["--speculative-config.method"], "expected one argument"),
    ],
)
def test_flags_that_vllm_cannot_parse(flags, cause):
    with pytest.raises(ValueError, match=cause):
        engine_args(flags, {}, ["--repeats"])


def test_the_chart_explains_control_and_puts_labels_on_their_bars():
    seconds = {"off": (4, 4, 4), "control": (1, 4, 8), "on": (1, 2, 2)}
    modes = {m: [Run(s, 0, [[0, 0]], {}) for s in runs] for m, runs in seconds.items()}
    figure = draw(Comparison({"batch 1": modes}), "model")
    [axes], [legend] = figure.axes, figure.legends
    assert [label.get_text() for label in axes.texts] == ["1.00x", "1.00x", "2.00x"]
    for label, bar in zip(axes.texts, axes.patches, strict=True):
        assert label.xy == pytest.approx((bar.get_center()[0], bar.get_height()))
    assert legend.texts[1].get_text().startswith("control: the switch off again")


@pytest.mark.parametrize(("control", "on", "status"), [(1, 1, 0), (1, 2, 1), (3, 2, 0)])
def test_ratios_and_the_check_of_tokens(control, on, status):
    def runs(token, *seconds):
        return [Run(1 + s, 1, [[0, 0, token]], {"bursts": 1}) for s in seconds]

    modes = {
        "off": runs(1, 4, 6, 8),
        "control": runs(control, 4, 6, 8),
        "on": runs(on, 2, 2, 2),
    }
    comparison = Comparison({"work": modes})
    row = comparison.results()[-1]
    assert (row["ms_per_token"], row["speedup"], row["speedup_range"]) == (
        1000,
        3,
        [2, 4],
    )
    assert _judge(comparison) == status
