"""Which platform is chosen, and what start-up says."""

import os
import re
import subprocess
import sys

import pytest
import vllm
from vllm import platforms

from tests.engines import Engine, greedy
from vllm_plugin_zero import register_general, register_platform
from vllm_plugin_zero.config import SWITCH_VARIABLES
from vllm_plugin_zero.startup import CPU_PLATFORM, CUDA_PLATFORM
from vllm_plugin_zero.upstream.releases import SUPPORTED


@pytest.fixture
def hardware(monkeypatch):
    """Sets which of vLLM's hardware probes succeed."""
    for variable in ("TRITON_INTERPRET", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.setenv(variable, os.environ.get(variable, "0"))

    def plug_in(present):
        for name in platforms.builtin_platform_plugins:
            found = f"vllm.platforms.{name}" if name == present else None
            monkeypatch.setitem(
                platforms.builtin_platform_plugins, name, lambda f=found: f
            )

    return plug_in


def install_rival(folder, platform):
    """A real distribution with a platform plugin, importable from `folder`."""
    (folder / "rival.py").write_text(f"def detect():\n    return {platform!r}\n")
    (info := folder / "rival-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: rival\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[vllm.platform_plugins]\nrival = rival:detect\n"
    )


def run_python(code, **env):
    return subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
    )


@pytest.mark.parametrize(
    ("present", "off", "on"),
    [
        ("cuda", None, CUDA_PLATFORM),
        (None, CPU_PLATFORM, CPU_PLATFORM),
        ("rocm", None, None),
        ("cpu", None, None),
    ],
)
def test_the_platform_table(hardware, monkeypatch, present, off, on):
    hardware(present)
    for switch, expected in (("0", off), ("1", on)):
        monkeypatch.setenv("VLLM_ZERO_OVERHEAD", switch)
        assert register_platform() == expected


@pytest.mark.slow
def test_stepping_aside_for_another_plugin(tmp_path):
    install_rival(tmp_path, "vllm.platforms.interface.UnspecifiedPlatform")
    result = run_python(
        "import os\n"
        "from vllm_plugin_zero import register_general\n"
        "from vllm_plugin_zero.hijack import list_hijacks\n"
        "for os.environ['VLLM_ZERO_OVERHEAD'] in '01':\n"
        "    register_general()\n"
        "from vllm_plugin_zero.metrics import llm, worker_trace\n"
        # The metrics are there on every platform, and nothing else is.
        "assert {hijack.target for hijack in list_hijacks()} == {\n"
        "    llm.LLM, worker_trace.WorkerWrapperBase}\n",
        PYTHONPATH=str(tmp_path),
    )
    assert result.returncode == 0, result.stdout
    assert result.stdout.count("VLLM_ZERO_OVERHEAD has no effect") == 1
    assert "UnspecifiedPlatform is active" in result.stdout


ON_VLLMS_OWN_PLATFORM = """
import pytest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.exceptions import VLLMValidationError
from vllm.plugins import load_general_plugins
from vllm_plugin_zero.hijack import list_hijacks

load_general_plugins()
for hijack in list_hijacks():
    print("patched by", getattr(hijack.patch, "fget", hijack.patch).__module__)
# A handler calls this before it starts a stream.
arguments = {"stop_token_sequences": "[[oops"}
request = CompletionRequest(prompt="a", stream=True, vllm_xargs=arguments)
with pytest.raises(VLLMValidationError, match="stop_token_sequences is not valid JSON"):
    request.to_sampling_params(1)
"""


@pytest.mark.gpu
def test_with_the_switch_off_a_gpu_gets_only_the_metrics_and_stop_sequences():
    result = run_python(ON_VLLMS_OWN_PLATFORM, VLLM_ZERO_OVERHEAD="0")
    assert result.returncode == 0, result.stdout
    assert set(re.findall(r"patched by vllm_plugin_zero\.(.*)", result.stdout)) == {
        "metrics.llm",
        "metrics.worker_trace",
        "serving.stop_sequences",
        "serving.stock_admission",
    }


def test_an_inactive_rival_changes_nothing(hardware, monkeypatch, tmp_path):
    install_rival(tmp_path, None)
    monkeypatch.syspath_prepend(tmp_path)
    hardware("cuda")
    assert register_platform() == CUDA_PLATFORM


def test_an_unsupported_vllm(monkeypatch, zero_log):
    monkeypatch.setattr(vllm, "__version__", "0.99.1")
    assert register_platform() is None
    with pytest.raises(RuntimeError, match=rf"to {SUPPORTED[-1]}\.x, but vLLM 0\.99\.1"):
        register_general()
    monkeypatch.setenv("VLLM_ZERO_OVERHEAD", "0")
    register_general()
    assert "the plugin is inactive" in zero_log.text


@pytest.mark.slow
def test_a_malformed_switch_stops_start_up():
    result = run_python("from vllm import LLM; LLM('x')", VLLM_ZERO_OVERHEAD="enabled")
    assert result.returncode != 0
    assert "ValueError: VLLM_ZERO_OVERHEAD='enabled' is not valid" in result.stdout


def test_vllm_knows_our_variables(monkeypatch):
    register_general()
    for variable in SWITCH_VARIABLES:
        monkeypatch.setenv(variable, "1")
    platforms.current_platform.validate_environ(hard_fail=True)
    monkeypatch.setenv("VLLM_ZERO_TYPO", "1")
    with pytest.raises(ValueError, match="VLLM_ZERO_TYPO"):
        platforms.current_platform.validate_environ(hard_fail=True)


@pytest.mark.parametrize(
    ("on", "line"),
    [(True, "bursts of up to 16 recorded rounds"), (False, "VLLM_ZERO_OVERHEAD is off")],
)
@pytest.mark.usefixtures("stock")  # A first engine in the process drops the handler.
def test_one_line_says_what_is_active(llama, zero_log, on, line):
    with Engine(llama, on=on) as engine:
        engine.generate([[5]], greedy(4))
    assert zero_log.text.count(line) == 1
    assert (engine.stats["bursts"] > 0) == on


@pytest.mark.cpu
def test_falling_to_the_cpu_is_announced(zero_log):
    register_general()
    assert "runs vLLM on the CPU" in zero_log.text


@pytest.mark.slow
def test_importing_is_light_and_patches_nothing():
    result = run_python(
        "import sys, vllm_plugin_zero\n"
        "assert not {'torch', 'vllm'} & set(sys.modules)\n"
        "import vllm_plugin_zero.executor\n"
        "assert 'vllm' not in sys.modules\n"
        "import importlib, pkgutil\n"
        "from vllm_plugin_zero import hijack\n"
        # On a CPU the worker must come before all that imports vLLM's runner.
        "from vllm.platforms import current_platform as platform\n"
        "importlib.import_module(f'vllm_plugin_zero.{platform.device_type}.worker')\n"
        "root = vllm_plugin_zero\n"
        "for module in pkgutil.walk_packages(root.__path__, 'vllm_plugin_zero.'):\n"
        # The doctor's stand-in for a card is a platform too, which vLLM imports by name.
        "    other = '.cuda.' if platform.is_cpu() else '.cpu.', '.described_card.'\n"
        "    if not any(part in module.name + '.' for part in other):\n"
        "        importlib.import_module(module.name)\n"
        "assert 'vllm_plugin_zero.serving.admission' in sys.modules\n"
        "assert not hijack.list_hijacks()\n"
    )
    assert result.returncode == 0, result.stdout
