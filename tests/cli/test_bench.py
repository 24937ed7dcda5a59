import json

import pytest

from vllm_plugin_zero.cli import main
from vllm_plugin_zero.cli.bench import _judge
from vllm_plugin_zero.cli.engine_process import Run
from vllm_plugin_zero.cli.harness import Comparison


def test_a_whole_run_with_flags_for_vllm(llama, tmp_path, capsys):
    results, chart = tmp_path / "out.json", tmp_path / "out.png"
    speculation = {"method": "draft_model", "model": llama, "num_speculative_tokens": 2}
    options = (
        f"--batch-sizes 1 3 --output-len 40 --repeats 2 --json {results} --chart {chart}"
    )
    status = main(
        [
            "bench",
            llama,
            *options.split(),
            "--speculative-config",
            json.dumps(speculation),
        ]
    )
    assert status == 0
    assert "speed-up" in capsys.readouterr().out
    assert chart.read_bytes().startswith(b"\x89PNG")

    document = json.loads(results.read_text())
    assert document["format_version"] == 1
    rows = {(row["workload"], row["mode"]): row for row in document["results"]}
    assert len(rows) == 6
    assert {row["same_tokens"] for row in rows.values()} == {1}
    assert rows["batch 3", "on"]["counters"]["accepted"] > 0
    assert not rows["batch 3", "control"]["counters"].get("bursts")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--output-len", "300"], "add up to 332 tokens"),
        (["--json", "/no/such/folder/out.json"], "cannot write"),
        (["--chart", "out.txt"], "must end in"),
        (["--no-such-flag"], "unrecognized arguments: --no-such-flag"),
    ],
)
def test_bad_arguments(llama, capsys, arguments, cause):
    assert main(["bench", llama, *arguments]) == 2
    assert cause in capsys.readouterr().err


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
