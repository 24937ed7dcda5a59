"""The switches, with the defaults that suit an engine's device and scheduling."""

import os
from dataclasses import replace
from typing import Any

from vllm.config import VllmConfig
from vllm.platforms import current_platform

from vllm_plugin_zero.config import SWITCH_VARIABLES, Switches

# Where bursts last only as long as the host's turn, the limits are mere safeguards.
_GAP_FILLING_DEFAULTS = {"burst_ms": 250.0, "max_rounds": 64}
# On a CPU the host's work for a burst, about 2 ms, takes the cores from the model.
# Whole rounds fill at least half of this budget, which keeps that work under a tenth.
_SHARED_CORES_BURST_MS = 40.0


def steps_block_host() -> bool:
    """A platform's trait: whether the engine's own thread computes a stock step."""
    return getattr(type(current_platform), "steps_block_host", False)


def hides_host(config: VllmConfig) -> bool:
    """Whether the host can work on one step while the device runs another."""
    return not steps_block_host() and bool(config.scheduler_config.async_scheduling)


def engine_switches(config: VllmConfig) -> Switches:
    switches = Switches.from_env()
    if config.parallel_config.distributed_executor_backend == "external_launcher":
        # Each rank has its own scheduler, and their clocks would choose differently.
        return replace(switches, burst_ms=0)
    defaults: dict[str, Any] = {}
    if steps_block_host():
        defaults = {"burst_ms": _SHARED_CORES_BURST_MS}
    elif hides_host(config) and switches.burst_ms:
        defaults = _GAP_FILLING_DEFAULTS
    unset = {
        name: defaults[name]
        for variable, name in SWITCH_VARIABLES.items()
        if name in defaults and not os.environ.get(variable, "").strip()
    }
    return replace(switches, **unset)
