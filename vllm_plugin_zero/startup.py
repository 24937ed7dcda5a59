"""Decides whether the plugin takes part in this process, and on which platform."""

import multiprocessing
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import entry_points

from vllm_plugin_zero.config import SWITCH_VARIABLES, Switches
from vllm_plugin_zero.hijack import install
from vllm_plugin_zero.log import logger
from vllm_plugin_zero.upstream.releases import version_problem

CUDA_PLATFORM = "vllm_plugin_zero.cuda.platform.ZeroCudaPlatform"
CPU_PLATFORM = "vllm_plugin_zero.cpu.platform.ZeroCpuPlatform"
_DESCRIBED_PLATFORM = "vllm_plugin_zero.cli.described_card.DescribedCard"
_ON_OUR_PLATFORMS = (
    *("upstream.patches.cache_reset", "upstream.patches.positions"),
    *("upstream.patches.recurrent_prefills", "upstream.patches.stop_ids"),
    *("serving.start", "serving.stop_sequences", "serving.admission"),
    *("serving.failed_requests", "metrics.prometheus"),
)
# The doctor sets this before it imports vLLM, to judge for another machine's GPU.
described_card: str | None = None


def choose_platform() -> str | None:
    """Name our platform for this machine, or return None to step aside.

    vLLM swallows errors raised here, so `activate` is the one to report them.
    """
    platform, _ = platform_and_reason()
    if platform in (CPU_PLATFORM, _DESCRIBED_PLATFORM):
        # vLLM's runner needs Triton, which it keeps without a driver only when
        # no GPU is meant to be visible. Both are read as vLLM imports Triton.
        os.environ["TRITON_INTERPRET"] = "1"
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        # vLLM would pin each worker to a NUMA node of its own, for OpenMP.
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    return platform


def platform_and_reason() -> tuple[str | None, str]:
    if (problem := version_problem()) is not None:
        return None, problem
    if described_card is not None:
        return _DESCRIBED_PLATFORM, f"--device is {described_card}"
    from vllm.platforms import builtin_platform_plugins

    if rivals := [name for name, claims in rival_plugins().items() if claims]:
        return None, f"the plugin {rivals[0]} claims this machine"
    detected = [name for name, f in builtin_platform_plugins.items() if _detects(f)]
    if not detected:
        return CPU_PLATFORM, "vLLM found no device that this build of it supports"
    if detected != ["cuda"]:
        return None, f"vLLM found {' and '.join(detected)}, which the plugin leaves alone"
    with suppress(ValueError):
        if Switches.from_env().overhead:
            return CUDA_PLATFORM, "vLLM found an NVIDIA GPU, and VLLM_ZERO_OVERHEAD is on"
    return None, "VLLM_ZERO_OVERHEAD is off"


def activate() -> None:
    """Check the switches and vLLM's version, then apply the shared patches."""
    switches = Switches.from_env()
    if (problem := version_problem()) is not None:
        if switches.overhead:
            raise RuntimeError(
                f"{problem}. Install a matching vLLM or unset VLLM_ZERO_OVERHEAD."
            )
        _warn_once("%s; the plugin is inactive.", problem)
        return

    from vllm import envs
    from vllm.platforms import current_platform

    from vllm_plugin_zero.cpu.quantization import config as quantization

    # vLLM hashes these getters' values into its torch.compile cache key, and
    # no switch changes the compiled model.
    envs.environment_variables.update(dict.fromkeys(SWITCH_VARIABLES, lambda: None))

    platform = f"{type(current_platform).__module__}.{type(current_platform).__name__}"
    ours = platform in (CUDA_PLATFORM, CPU_PLATFORM, _DESCRIBED_PLATFORM)
    if platform == CPU_PLATFORM:
        _warn_once(
            "No accelerator was found, so vllm-plugin-zero runs vLLM on the CPU. "
            "If this machine has a GPU, check its driver with nvidia-smi."
        )
        current_platform.activate()
    elif switches.overhead and not ours:
        _warn_once("VLLM_ZERO_OVERHEAD has no effect: %s is active.", platform)

    if envs.VLLM_USE_RUST_FRONTEND is None:  # That is, `auto`.
        install("serving.frontend_choice")
    if ours:
        from vllm_plugin_zero.upstream.patches import open_streams

        install(*_ON_OUR_PLATFORMS)
        if open_streams.is_needed():
            install("upstream.patches.open_streams")
    elif platform.startswith("vllm.platforms.cuda."):
        install("serving.stop_sequences", "serving.stock_admission")
    install("metrics.worker_trace")
    # vLLM's own child processes have no use for `LLM`, and need not import it.
    if _is_main_process() or "vllm.entrypoints.llm" in sys.modules:
        from vllm import LLM

        if not hasattr(LLM, "get_mlu_metrics"):  # Cambricon's own plugin adds it too.
            install("metrics.llm")
    quantization.register()  # Everywhere, so that other platforms say why they refuse it.


def rival_plugins() -> dict[str, bool]:
    """The other platform plugins that vLLM loads, and whether each claims the machine."""
    from vllm import envs

    allowed, rivals = envs.VLLM_PLUGINS, {}
    for entry in entry_points(group="vllm.platform_plugins"):
        if entry.name != "zero" and (allowed is None or entry.name in allowed):
            with suppress(Exception):  # vLLM has logged it already.
                rivals[entry.name] = _detects(entry.load())
    return rivals


def _detects(detect: Callable[[], str | None]) -> bool:
    try:
        return detect() is not None
    except Exception:  # As in vLLM, a failed probe means "not this platform".
        return False


def _is_main_process() -> bool:
    return multiprocessing.parent_process() is None


def _warn_once(message: str, *args: object) -> None:
    """Warn in the process that the user started, not again in vLLM's children."""
    if _is_main_process():
        # Before vLLM sets up its logging, Python prints a bare message.
        level = "" if logger.hasHandlers() else "WARNING "
        logger.warning(level + message, *args)
