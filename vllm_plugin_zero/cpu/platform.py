"""The platform that runs vLLM's GPU model runner on a CPU, from the PyPI wheel."""

from typing import TYPE_CHECKING, Any

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import Platform

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.attention.selector import AttentionSelectorConfig

# vLLM loads this module in the middle of its own imports, so the rest come late.


class ZeroCpuPlatform(CpuPlatform):
    # For the helpers that vLLM always compiles. Inductor would need a C++ compiler.
    simple_compile_backend = "eager"
    steps_block_host = True

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        from vllm_plugin_zero.cpu.patches import prefill_budget

        prefill_budget.apply()

    def is_sleep_mode_available(self) -> bool:
        return True

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode, CUDAGraphMode

        compilation = vllm_config.compilation_config
        if compilation.mode not in (None, CompilationMode.NONE):
            raise _refusal("torch.compile (a compilation mode other than 0)")
        compilation.mode = CompilationMode.NONE
        compilation.cudagraph_mode = CUDAGraphMode.NONE
        compilation.ir_enable_torch_wrap = False
        vllm_config.kernel_config.enable_jit_warmup = False

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        # The parent's version sets up vLLM's C++ CPU build, which is not there.
        from vllm_plugin_zero.engine.setup import install_engine

        if (feature := _unsupported_feature(vllm_config)) is not None:
            raise _refusal(feature)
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
            raise _refusal(f"the attention backend {selected_backend.name}")
        if problems := backend.validate_configuration(
            device_capability=None, **attn_selector_config._asdict()
        ):
            raise _refusal(f"this model's attention ({', '.join(problems)})")
        return f"{backend.__module__}.{backend.__name__}"

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "vllm_plugin_zero.cpu.communicator.GlooCommunicator"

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


def _unsupported_feature(config: "VllmConfig") -> str | None:
    if (model := config.model_config) is None:
        return None
    parallel, name = config.parallel_config, model.architecture
    features = {
        f"{model.quantization} quantization": model.quantization is not None,
        f"{name}, a mixture of experts,": model.is_moe,
        f"{name}, which has state-space layers,": (
            model.is_hybrid or model.is_attention_free
        ),
        f"{name}, an encoder-decoder model,": model.is_encoder_decoder,
        f"the KV cache dtype {config.cache_config.cache_dtype}": (
            config.cache_config.cache_dtype not in ("auto", "bfloat16", "float16")
        ),
        f"the sleep mode backend {model.sleep_mode_backend}": (
            model.sleep_mode_backend != "cumem"  # The default, which ours stands in for.
        ),
        "suspending NCCL communicators": model.enable_nccl_comm_suspend,
        "adaptive verification": (
            config.speculative_config is not None
            and config.speculative_config.enable_adaptive_verification
        ),
        "the Ray executor": parallel.distributed_executor_backend == "ray",
        "context parallelism": (
            parallel.decode_context_parallel_size > 1
            or parallel.prefill_context_parallel_size > 1
        ),
    }
    return next((feature for feature, used in features.items() if used), None)


def _refusal(feature: str) -> ValueError:
    return ValueError(f"{feature} cannot run on vllm-plugin-zero's CPU platform")
