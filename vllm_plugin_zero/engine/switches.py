"""The engine's view of the switches, which `config.py` defines."""

from vllm_plugin_zero.config import engine_switches, hides_host

__all__ = ["engine_switches", "hides_host"]
