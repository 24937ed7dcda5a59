"""vLLM's CUDA platform, with our worker and scheduler."""

from typing import TYPE_CHECKING

from vllm.platforms.cuda import CudaPlatform

from vllm_plugin_zero.engine.setup import install_engine

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class ZeroCudaPlatform(CudaPlatform):
    # The inherited `_enum` stays CUDA: vLLM picks its kernels by `is_cuda()`.

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        if not vllm_config.is_mm_encoder_only:  # Such an engine never decodes.
            install_engine(vllm_config, "vllm_plugin_zero.cuda.worker.ZeroCudaWorker")
        super().check_and_update_config(vllm_config)
