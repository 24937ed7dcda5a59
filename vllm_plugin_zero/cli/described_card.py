"""A platform that configures an engine for a GPU which this machine may lack."""

import sys
from types import ModuleType
from typing import Any

from vllm_plugin_zero import startup
from vllm_plugin_zero.cli.cards import CARDS
from vllm_plugin_zero.upstream.names import CUDA_KERNELS

# vLLM's CUDA platform imports its kernels, which need a driver. None will be called.
sys.modules.setdefault(CUDA_KERNELS, ModuleType(CUDA_KERNELS))

from vllm.platforms.interface import DeviceCapability  # noqa: E402

from vllm_plugin_zero.cuda.platform import ZeroCudaPlatform  # noqa: E402


class DescribedCard(ZeroCudaPlatform):
    card = CARDS[startup.described_card or ""]

    @classmethod
    def get_device_capability(cls, device_id: int = 0) -> DeviceCapability:
        return DeviceCapability(*cls.card.capability)

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return cls.card.name

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return cls.card.gigabytes << 30

    @classmethod
    def device_count(cls) -> int:
        return 8  # One node.

    @classmethod
    def is_fully_connected(cls, physical_device_ids: Any) -> bool:
        return True
