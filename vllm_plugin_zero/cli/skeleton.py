"""A model that vLLM has built on the meta device: its classes, and no weights."""

from typing import NamedTuple

import torch
from vllm.config import VllmConfig, get_layers_from_vllm_config, set_current_vllm_config
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs
from vllm.v1.worker.gpu.model_states import resolve_model_state_cls

from vllm_plugin_zero.cuda.backends import noting_demands, way_round
from vllm_plugin_zero.engine.models import ATTENTION, Attention, described, model_blocker
from vllm_plugin_zero.upstream.driverless import first_rank_alone, without_memory


class Skeleton(NamedTuple):
    """The first rank's part of the model."""

    model: torch.nn.Module
    attention: list[Attention]  # For each layer.
    blocker: str | None  # Why it cannot burst, and any way round that.


def build_skeleton(config: VllmConfig) -> Skeleton:
    """Raises whatever the model's own code does, if that needs a device or more files."""
    with (
        first_rank_alone(config.parallel_config.tensor_parallel_size),
        set_current_vllm_config(config),
    ):
        with (
            noting_demands() as demands,
            set_default_torch_dtype(config.model_config.dtype),
            without_memory(),
        ):
            model = initialize_model(config)
        current_platform.update_block_size_for_backend(config)
        layers = get_layers_from_vllm_config(config, AttentionLayerBase)
        attention = [
            described(layers[name].get_attn_backend(), cache.spec)
            for name, cache in get_kv_cache_layer_configs(config).items()
        ]
        state = resolve_model_state_cls(config, model)
        blocker = model_blocker(config, model, state, attention)
        if blocker is not None and blocker.startswith(ATTENTION):
            blocker += way_round(config, attention, demands)
    return Skeleton(model, attention, blocker)
