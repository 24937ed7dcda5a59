"""The plugin changes nothing about a server's start that it need not."""

from argparse import Namespace
from unittest.mock import patch

import pytest
from vllm.config import SchedulerConfig, scheduler
from vllm.plugins import load_general_plugins

from vllm_plugin_zero import register_general
from vllm_plugin_zero.engine.setup import SCHEDULER


@pytest.mark.parametrize(
    ("name", "warnings"), [(SCHEDULER, 0), ("collections.OrderedDict", 1)]
)
def test_only_another_scheduler_is_warned_of(name, warnings):
    load_general_plugins()
    config = SchedulerConfig.default_factory(scheduler_cls=name)
    with patch.object(scheduler.logger, "warning_once") as warn:
        assert config.get_scheduler_cls().__name__ == name.rpartition(".")[2]
    assert warn.call_count == warnings


def test_the_plugin_does_not_keep_auto_from_choosing_rust(monkeypatch):
    selection = pytest.importorskip("vllm.entrypoints.launchers.frontend_selection")
    monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", "auto")
    register_general()
    facts = selection.ModelFacts("generate", False, False, False)
    ours = selection._third_party_plugins("vllm.general_plugins")
    assert "zero" in [plugin.name for plugin in ours]
    assert selection.outside_rollout_scope(Namespace(api_server_count=1), facts) is None
