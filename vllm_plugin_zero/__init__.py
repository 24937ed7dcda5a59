"""A vLLM platform plugin that takes the host out of the decode loop.

vLLM imports this module while it is itself half imported, so the entry points
import what they need only when they are called.
"""


def register_platform() -> str | None:
    """The `vllm.platform_plugins` entry point: our platform's name, or None."""
    from vllm_plugin_zero.startup import choose_platform

    return choose_platform()


def register_general() -> None:
    """The `vllm.general_plugins` entry point, run once in each vLLM process."""
    from vllm_plugin_zero.startup import activate

    activate()
