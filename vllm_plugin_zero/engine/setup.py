"""Points a vLLM configuration at our worker and scheduler."""

from typing import TYPE_CHECKING

from vllm.utils.import_utils import resolve_obj_by_qualname

from vllm_plugin_zero.config import Switches
from vllm_plugin_zero.log import logger

if TYPE_CHECKING:
    from vllm.config import VllmConfig

SCHEDULER = "vllm_plugin_zero.scheduler.scheduler.ZeroScheduler"


def install_engine(config: "VllmConfig", worker: str) -> None:
    """Classes that the user or the model chose stay. vLLM calls this repeatedly."""
    parallel, scheduling = config.parallel_config, config.scheduler_config
    if parallel.worker_cls == "auto":
        parallel.worker_cls = worker
    if not Switches.from_env().overhead:
        return
    if parallel.worker_cls != worker:
        logger.warning(
            "vllm-plugin-zero: stock steps only (custom worker %s)", parallel.worker_cls
        )
    elif scheduling.scheduler_cls is None and config.diffusion_config is None:
        scheduling.scheduler_cls = SCHEDULER


def has_our_scheduler(config: "VllmConfig") -> bool:
    """Whether the engine's scheduler is ours, or a subclass of it."""
    chosen = config.scheduler_config.scheduler_cls
    if chosen in (None, SCHEDULER):  # Spares the front end an import of the scheduler.
        return chosen is not None
    ours = resolve_obj_by_qualname(SCHEDULER)
    return issubclass(config.scheduler_config.get_scheduler_cls(), ours)
