"""`--quantization zero_int8` and `zero_int4`: which layers get how many bits."""

from typing import Any, ClassVar

import torch
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import (
    QuantizationConfig,
    QuantizeMethodBase,
)
from vllm.platforms import current_platform

from vllm_plugin_zero.cpu.platform import ZeroCpuPlatform


class _AtLoadConfig(QuantizationConfig):
    bits: ClassVar[int]

    def __init__(self) -> None:
        super().__init__()
        if not isinstance(current_platform, ZeroCpuPlatform):
            raise ValueError(
                f"{self.get_name()} quantization runs only on vllm-plugin-zero's CPU "
                "platform. Choose one of vLLM's own methods, such as fp8."
            )

    @classmethod
    def get_name(cls) -> Any:
        return f"zero_int{cls.bits}"

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "_AtLoadConfig":
        return cls()

    def get_quant_method(
        self, layer: torch.nn.Module, prefix: str
    ) -> QuantizeMethodBase | None:
        # Only a worker needs the layers and the kernels.
        from vllm_plugin_zero.cpu.quantization.at_load import method_for

        return method_for(layer, prefix, self.bits)


class Int8Config(_AtLoadConfig):
    bits = 8


class Int4Config(_AtLoadConfig):
    bits = 4


def register() -> None:
    for config in (Int8Config, Int4Config):
        register_quantization_config(config.get_name())(config)
