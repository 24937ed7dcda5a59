"""The CPU worker."""

# This replaces torch's streams and events, so it must precede vLLM's runner.
import vllm.v1.worker.cpu.shm  # noqa: F401  # isort: skip

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

import psutil
import torch
from vllm.config import set_current_vllm_config
from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
from vllm.model_executor.model_loader.base_loader import get_bound_model_loader
from vllm.platforms import current_platform
from vllm.utils.mem_utils import format_gib
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.gpu_worker import init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes

from vllm_plugin_zero.config import is_zero_no_thread
from vllm_plugin_zero.cpu import layers, stand_ins
from vllm_plugin_zero.cpu.device import CpuDevice
from vllm_plugin_zero.cpu.heap import keep_activations_on_heap
from vllm_plugin_zero.cpu.kernels.compiler import showing_progress
from vllm_plugin_zero.cpu.kernels.team import team
from vllm_plugin_zero.cpu.kv_budget import kv_cache_bytes, request_bytes
from vllm_plugin_zero.cpu.quantization.schemes import AT_LOAD
from vllm_plugin_zero.cpu.refusals import refusal
from vllm_plugin_zero.cpu.sleep import CpuSleepBackend
from vllm_plugin_zero.cpu.warm_up import warm_up
from vllm_plugin_zero.hijack import install
from vllm_plugin_zero.log import logger
from vllm_plugin_zero.memory import release_freed_memory
from vllm_plugin_zero.worker.runner import ZeroModelRunner
from vllm_plugin_zero.worker.worker import ZeroWorker


def install_patches() -> None:
    install("cpu.patches.triton_interpreter", "cpu.patches.kv_memory")
    stand_ins.install()
    layers.install()


class ZeroCpuWorker(ZeroWorker):
    def init_device(self) -> None:
        self.device = torch.device("cpu")
        # Our kernels have their own threads, and OpenMP would hang in a process
        # forked from one that had used it.
        torch.set_num_threads(1)
        team().size = max(team().size // self.parallel_config.local_world_size, 1)
        install_patches()
        # Each of these imports much of vLLM that other models do without.
        if self.model_config.is_moe:
            import_module("vllm_plugin_zero.cpu.experts").install()
        if self.model_config.is_hybrid:
            import_module("vllm_plugin_zero.cpu.recurrent").install()
        speculation = self.speculative_config
        models = self.model_config, speculation and speculation.draft_model_config
        if any(model and model.quantization for model in models):
            import_module("vllm_plugin_zero.cpu.quantization.checkpoints").install()
            import_module("vllm_plugin_zero.cpu.quantization.at_load").install()
        init_worker_distributed_environment(
            self.vllm_config,
            self.rank,
            self.distributed_init_method,
            self.local_rank,
            current_platform.dist_backend,
        )
        set_random_seed(self.model_config.seed)
        device = CpuDevice(threaded=not is_zero_no_thread())
        self.model_runner = ZeroModelRunner(self.vllm_config, device)

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        with _named_refusal(self.model_config.architecture), showing_progress():
            super().load_model(load_dummy_weights=load_dummy_weights)
        if self.model_config.quantization in AT_LOAD:
            at_load = import_module("vllm_plugin_zero.cpu.quantization.at_load")
            at_load.refuse_direct_loads(self.get_model())

    def determine_available_memory(self) -> int:
        config, layers = self.vllm_config, self.get_kv_cache_layer_configs().values()
        return kv_cache_bytes(config, request_bytes(config, layers))

    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        super().initialize_from_config(kv_cache_config)
        self.use_sleep_backend(
            CpuSleepBackend(self.sleep_parameters(), self.model_runner.kv_caches)
        )
        if self.model_config.sleep_preserve_parameter_names:
            # Refuse a bad pattern now: `sleep` comes after requests have been aborted.
            self.discardable_storage()

    def compile_or_warm_up_model(self) -> CompilationTimes:
        with (
            _named_refusal(self.model_config.architecture),
            set_current_vllm_config(self.vllm_config),
            showing_progress(),
        ):
            warm_up(self)
            self.model_runner.start_executor()
        self.model_runner.finish_start_up()
        release_freed_memory()  # Such as the weights from before quantisation.
        keep_activations_on_heap()
        set_random_seed(self.model_config.seed, self.parallel_config.data_parallel_index)
        return CompilationTimes(language_model=0.0, encoder=0.0)

    def synchronize_device(self) -> None:
        """Only bursts run in the background, and they finish before any such call."""

    def sleep(self, level: int = 1) -> None:
        # vLLM's version fails if the machine's free memory falls meanwhile, which here
        # any other process can cause.
        model, process = self.get_model(), psutil.Process()
        discardable = self.discardable_storage() if level == 2 else set()
        if loader := get_bound_model_loader(model):
            loader.on_sleep(level)
        before = process.memory_info().rss
        if has_kv_transfer_group():
            get_kv_transfer_group().unregister_kv_caches()
        self.sleep_mode_backend.suspend(discardable)
        freed = before - process.memory_info().rss
        logger.info("Sleep mode freed %s GiB of memory.", format_gib(freed))


@contextmanager
def _named_refusal(architecture: str) -> Iterator[None]:
    """Turn the lookup of a C++ kernel that the wheel lacks into a plain refusal."""
    try:
        yield
    except AttributeError as error:
        if "_OpNamespace" not in str(error):
            raise
        feature = f"{architecture}, which needs a compiled kernel of vLLM's ({error}),"
        raise refusal(feature) from error
