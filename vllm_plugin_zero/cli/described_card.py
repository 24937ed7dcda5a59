"""A platform that only configures an engine, as for a GPU that this machine may lack.

vLLM's CUDA platform cannot be imported without a driver. So this is the CPU's, without
its limits, and `verdict.py` applies those of the card.
"""

from typing import TYPE_CHECKING, ClassVar

from vllm_plugin_zero.cpu.platform import ZeroCpuPlatform

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class DescribedCard(ZeroCpuPlatform):
    steps_block_host = False
    supported_quantization: ClassVar[list[str]] = []  # Any.

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        pass

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        from vllm_plugin_zero.engine.setup import install_engine

        install_engine(vllm_config, "vllm_plugin_zero.cuda.worker.ZeroCudaWorker")
