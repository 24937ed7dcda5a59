import json
import os
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from benchmarks.common import byte_tokenizer
from tests.cli.forked import ForkedHost
from tests.forks import CONTEXT
from tests.models import save_model
from vllm_plugin_zero.cli import bench, engine_process, main
from vllm_plugin_zero.cli.bench import _judge
from vllm_plugin_zero.cli.chart import draw
from vllm_plugin_zero.cli.engine_flags import engine_args
from vllm_plugin_zero.cli.engine_process import Run
from vllm_plugin_zero.cli.harness import Comparison, off_and_on
from vllm_plugin_zero.cli.prompts import Chat, own_chats, read_chats


@pytest.fixture(autouse=True)
def from_the_fork_server(monkeypatch):
    monkeypatch.setattr(bench, "get_context", lambda method: CONTEXT)
    forked = SimpleNamespace(**vars(subprocess) | {"Popen": ForkedHost})
    monkeypatch.setattr(engine_process, "subprocess", forked)


HELLO = [{"role": "user", "content": "Grüße\u2028"}]
LINE = json.dumps(HELLO, ensure_ascii=False)


@pytest.mark.slow
def test_a_whole_run_with_flags_for_vllm(custom_code, tmp_path, capsys):
    results, chart = tmp_path / "out.json", tmp_path / "out.png"
    chats = [[{"role": "user", "content": text}] for text in ("one two " * 9, "three")]
    (prompts := tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    options = f"--batch-sizes 1 3 --repeats 2 --json {results} --chart {chart}"
    flags = f"--prompts {prompts} --max-num-seqs 2 --trust-remote-code"
    assert main(["bench", custom_code, *options.split(), *flags.split()]) == 0
    table = capsys.readouterr().out
    for words in (
        "first ms",
        "tokens/pass",
        "control: the switch off",
        "no chat template",
    ):
        assert words in table
    assert chart.read_bytes().startswith(b"\x89PNG")

    document = json.loads(results.read_text())
    assert document["format_version"] == 1
    rows = {(row["workload"], row["mode"]): row for row in document["results"]}
    assert len(rows) == 6
    assert {row["same_tokens"] for row in rows.values()} == {1}
    assert min(row["first_token_ms"] for row in rows.values()) > 0
    counters = rows["batch 3", "on"]["counters"]
    assert counters["rounds"] < counters["request_rounds"] <= 2 * counters["rounds"]
    assert rows["batch 1", "on"]["counters"]["proposed"] > 0
    assert rows["batch 1", "off"]["tokens_per_pass"] == 1
    assert not rows["batch 3", "control"]["counters"].get("bursts")


def plan(model, *flags, chats=None, **own):
    options = {
        "batch_sizes": [8, 1],
        "input_len": None,
        "output_len": 16,
        "prompts": None,
    }
    args = SimpleNamespace(model=str(model), own_flags=[], **options | own)
    with patch.dict(os.environ):
        return bench._plan(args, list(flags), chats or own_chats())


def test_own_prompts_go_through_the_chat_template(tmp_path):
    model = save_model(tmp_path, "llama", max_position_embeddings=2048)
    (tmp_path / "chat_template.jinja").write_text(
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
        "{{ tools[0].name if tools }}{{ '<reply>' if add_generation_prompt }}"
    )
    made = plan(model)
    assert (made.llm_kwargs, made.drafts, made.notes) == ({"model": model}, True, [])
    *lone, mixed = made.workloads
    kinds = "chat", "documents", "edits", "agent"
    assert [workload.name for workload in lone] == [f"{kind}, batch 1" for kind in kinds]
    assert mixed.prompts[:4] == [workload.prompts[0] for workload in lone]
    assert (mixed.name, mixed.batch_size, len(mixed.prompts)) == ("batch 8", 8, 16)
    assert "ignore_eos" not in mixed.sampling

    chats = {"": [Chat("line 1", HELLO, [{"name": "wave"}])]}
    [prompt] = plan(model, chats=chats).workloads[0].prompts
    assert byte_tokenizer().decode(prompt) == "<user>Grüße\u2028wave<reply>"


def test_random_prompts_turn_default_drafts_off(llama, tmp_path):
    for name in ("config.json", "model.safetensors"):
        shutil.copy(Path(llama, name), tmp_path)
    bare = plan(tmp_path)
    assert bare.llm_kwargs["skip_tokenizer_init"] and "no tokenizer" in bare.notes[0]
    for made in (bare, plan(llama, input_len=32)):
        assert not made.drafts and "default drafts are off" in made.notes[-1]
        assert [len(prompt) for prompt in made.workloads[1].prompts] == [32] * 8
    with pytest.raises(ValueError, match="--prompts needs a tokenizer"):
        plan(tmp_path, prompts="chats.jsonl")


def test_a_drafter_keeps_its_cheap_head_where_default_drafts_are_off():
    def stock_drafts(*args, **kwargs):
        return "VLLM_ZERO_STOCK_DRAFTS" in off_and_on(*args, **kwargs)[-1].env

    assert stock_drafts({}) and not stock_drafts({}, drafts=True)
    assert not stock_drafts({"speculative_config": {"method": "mtp"}})


@pytest.mark.parametrize(
    "data",
    [
        f'{LINE}\n{{"messages": {LINE}, "id": 7}}'.encode(),
        f"\r\n{LINE}\r\n \r\n{LINE}\r\n".encode("utf-8-sig"),
        f"{LINE}\r{LINE}\r".encode("utf-16"),
    ],
)
def test_a_file_of_prompts_as_users_save_it(tmp_path, data):
    (path := tmp_path / "chats.jsonl").write_bytes(data)
    assert [chat.messages for chat in read_chats(path)] == [HELLO, HELLO]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"Hello", "column 1: not JSON"),
        (b'{"prompt": "Hello"}', "no list of messages"),
        (b'["Hello"]', 'message 1 has no "role"'),
        (b'[{"role": "user", "text": "Hello"}]', 'message 1 has no "content"'),
        (b'[{"role": "user", "content": [{"type": "image_url"}]}]', "is not text"),
        (b'[{"role": "user", "content": "Gr\xfc\xdfe"}]', "UTF-8"),
    ],
)
def test_a_bad_line_of_prompts(tmp_path, capsys, line, cause):
    (path := tmp_path / "chats.jsonl").write_bytes(f"{LINE}\n\n".encode() + line)
    assert main(["bench", "model", "--prompts", str(path)]) == 2
    printed = capsys.readouterr().err
    assert "line 3" in printed and cause in printed


@pytest.mark.parametrize(("seconds", "warns"), [(1.5, True), (3, False)])
def test_a_warning_where_prefill_drowns_the_decoding(capsys, seconds, warns):
    runs = [Run(seconds, 1, [[0, 0]], {"bursts": 1})]
    _judge(Comparison({"work": dict.fromkeys(("off", "control", "on"), runs)}))
    assert ("prefill took longer" in capsys.readouterr().out) == warns


def test_figures_of_batches_that_follow_each_other():
    counters = {"burst_tokens": 12, "request_rounds": 8}
    run = Run(5, 2, [[0] * length for length in (3, 5, 2, 6)], counters, batches=2)
    [row] = Comparison({"work": {"on": [run]}}).results()
    names = "first_token_ms", "ms_per_token", "tokens_per_second", "tokens_per_pass"
    assert [row[name] for name in names] == [1000, 500, 4, 1.5]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--input-len", "32", "--output-len", "300"], "add up to 332 tokens"),
        (["--json", "/no/such/folder/out.json"], "cannot write"),
        (["--chart", "out.txt"], "must end in"),
        (["--batchsizes", "1"], "--batchsizes 1. Did you mean --batch-sizes?"),
        (["--gpu-memory-utilization", "7"], "less than or equal to 1"),
        (["--speculative-config", '{"method": "ngram"}'], "num_speculative_tokens"),
        (["--max-model-len", "99"], "chat prompt 1 and --output-len add up to"),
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
