"""vLLM's CUDA platform for a GPU that this machine may lack.

It can configure an engine and build a model on the meta device, so vLLM's own code
chooses the backends as it would on that card. It can run nothing.
"""

from types import SimpleNamespace
from typing import Any

from vllm.platforms.interface import DeviceCapability

from vllm_plugin_zero import startup
from vllm_plugin_zero.metrics.cards import CARDS
from vllm_plugin_zero.upstream.driverless import do_without_driver

_CARD = CARDS[str(startup.described_card)]
do_without_driver(
    SimpleNamespace(
        name=_CARD.name,
        major=_CARD.capability[0],
        minor=_CARD.capability[1],
        total_memory=_CARD.gibibytes << 30,
        # These two only size scratch buffers.
        multi_processor_count=132,
        shared_memory_per_block_optin=1 << 16,
    )
)

from vllm_plugin_zero.cuda.platform import ZeroCudaPlatform  # noqa: E402


class DescribedCard(ZeroCudaPlatform):
    device_type = "meta"

    @classmethod
    def get_device_capability(cls, device_id: int = 0) -> Any:
        return DeviceCapability(*_CARD.capability)

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return _CARD.name

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return _CARD.gibibytes << 30

    @classmethod
    def current_device(cls) -> str:
        return "meta"

    @classmethod
    def device_count(cls) -> int:
        return 1024  # As many as any command asks for.

    @classmethod
    def is_confidential_compute(cls) -> bool:
        return False
