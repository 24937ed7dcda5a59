"""How a run is set up and shared out. fixtures.py has what needs vLLM."""

import gc
import os
from collections import Counter

import pytest

os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    # Engines in this process share one import of vLLM, and tests can look inside.
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_ZERO_OVERHEAD="1",
)
# Imports and compilers make millions of objects, and little garbage.
gc.set_threshold(100_000)

# Workers take these first, so that no long file is left to run alone at the end.
LONGEST = (
    "families/test_newest.py",
    "e2e/test_drafters.py",
    "families/test_families.py",
    "stages/test_grammar.py",
    "cpu/test_instruction_sets.py",
    "e2e/test_serve.py",
    "cpu/test_quantization.py",
    "cuda/test_server.py",
    "e2e/test_default_pacing.py",
    "stages/test_own_drafts.py",
    "e2e/test_speculation.py",
    "cuda/test_engines.py",
    "cuda/test_batch_invariance.py",
    "stages/test_cheap_drafts.py",
)


def pytest_configure(config):
    """The process that hands tests to workers need not import vLLM before them."""
    if hasattr(config, "workerinput") or not config.getoption("numprocesses", None):
        config.pluginmanager.import_plugin("tests.fixtures")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        ranks = {f"tests/{name}": rank for rank, name in enumerate(LONGEST)}
        items.sort(key=lambda item: ranks.get(file_of(item), len(ranks)))


def pytest_terminal_summary(terminalreporter, config):
    if count := config.getoption("durations"):
        seconds = Counter()
        for reports in terminalreporter.stats.values():
            for report in reports:
                if isinstance(report, pytest.TestReport):
                    seconds[file_of(report)] += report.duration
        terminalreporter.section(f"slowest files, of {seconds.total():.0f}s in all")
        for name, total in seconds.most_common(count):
            terminalreporter.line(f"{total:7.1f}s {name}")


def file_of(test):
    return test.nodeid.partition("::")[0]
