"""The platform that runs vLLM's GPU model runner on a CPU, from the PyPI wheel."""

import logging
from typing import TYPE_CHECKING, Any

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import Platform

from vllm_plugin_zero.cpu import refusals
from vllm_plugin_zero.hijack import install

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.attention.selector import AttentionSelectorConfig

# vLLM loads this module in the middle of its own imports, so the rest come late.


class ZeroCpuPlatform(CpuPlatform):
    # For the helpers that vLLM always compiles. Inductor would need a C++ compiler.
    simple_compile_backend = "eager"
    steps_block_host = True
    pacer = "vllm_plugin_zero.cpu.pacing.SharedCoresPacer"

    @staticmethod
    def activate() -> None:
        from vllm import ModelRegistry

        # By default vLLM runs Llama through transformers, and leaves it to torch.compile
        # to fuse the rotary embedding and the residual norm. Its own class fuses them.
        ModelRegistry.register_model(
            "LlamaForCausalLM", "vllm.model_executor.models.llama:LlamaForCausalLM"
        )
        # vLLM would blame the user's settings for this platform's lack of Inductor.
        logging.getLogger("vllm.config.vllm").addFilter(
            lambda record: "Inductor compilation was disabled" not in str(record.msg)
        )

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        install("cpu.patches.prefill_budget")
        refusals.refuse_gguf()

    @staticmethod
    def linear_kernel() -> tuple[Any, int]:
        """With its number of threads, for measuring the processor's peak rates."""
        from vllm_plugin_zero.cpu.kernels.linear import linear
        from vllm_plugin_zero.cpu.kernels.team import team

        return linear, team().size

    def is_sleep_mode_available(self) -> bool:
        return True

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode, CUDAGraphMode

        compilation = vllm_config.compilation_config
        if compilation.mode:  # Unset and 0 are both false.
            raise refusals.refusal("torch.compile", "Leave the compilation mode at 0.")
        compilation.mode = CompilationMode.NONE
        compilation.cudagraph_mode = CUDAGraphMode.NONE
        compilation.ir_enable_torch_wrap = False
        vllm_config.kernel_config.enable_jit_warmup = False

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        # The parent's version sets up vLLM's C++ CPU build, which is not there.
        from vllm_plugin_zero.engine.setup import install_engine

        model, attention = vllm_config.model_config, vllm_config.attention_config
        if model is not None and model.hf_text_config.model_type.startswith("gemma4"):
            # vLLM chose Triton's backend for Gemma 4's head sizes, which ours serves too.
            attention.backend = None
        refusals.check(vllm_config)
        vllm_config.parallel_config.disable_custom_all_reduce = True
        vllm_config.profiler_config.torch_profiler_dump_cuda_time_total = False
        install_engine(vllm_config, "vllm_plugin_zero.cpu.worker.ZeroCpuWorker")

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: "VllmConfig") -> None:
        # The parent prefers blocks of 128, for kernels that are not ours.
        Platform.update_block_size_for_backend.__func__(cls, vllm_config)

    @classmethod
    def get_attn_backend_cls(
        cls,
        selected_backend: Any,
        attn_selector_config: "AttentionSelectorConfig",
        num_heads: int | None = None,
    ) -> str:
        from vllm_plugin_zero.cpu.attention import CpuAttentionBackend as backend

        if selected_backend is not None and selected_backend.name != backend.get_name():
            raise refusals.refusal(f"the attention backend {selected_backend.name}")
        if problems := backend.validate_configuration(
            device_capability=None, **attn_selector_config._asdict()
        ):
            raise refusals.refusal(f"this model's attention ({', '.join(problems)})")
        return f"{backend.__module__}.{backend.__name__}"

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "vllm_plugin_zero.cpu.communicator.GlooCommunicator"

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return "vllm_plugin_zero.cpu.lora.CpuPunicaWrapper"

    @classmethod
    def discover_numa_topology(cls) -> list[list[int]]:
        # NIXL would pin the worker, and so every kernel's threads, to these cores.
        return []

    @classmethod
    def opaque_attention_op(cls) -> bool:
        return False

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return False

    @classmethod
    def import_kernels(cls) -> None:
        pass

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        pass  # The worker does this, once vLLM's CPU shims are in place.
