"""Which kinds of quantisation the CPU platform lacks, told from the configuration."""

import re
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vllm.config import ModelConfig

AT_LOAD = "zero_int8", "zero_int4"
_CHECKPOINTS = "compressed-tensors", "fp8", "gptq", "auto_gptq", "awq", "auto_awq"
# Of compressed-tensors: the weights' type and bits, and the activations'.
_SCHEMES = {
    ("int4", None),
    ("int8", None),
    ("int8", "int8"),
    ("float8", "float8"),
}


def unsupported_scheme(model: "ModelConfig") -> str | None:
    if model.quantization in (None, *AT_LOAD):
        return None
    name, stored = (
        f"{model.quantization} quantization",
        model.model_arch_config.quantization_config,
    )
    if model.quantization not in _CHECKPOINTS or not stored:
        return name
    if model.is_moe and not _spares_experts(stored):
        return f"{name} of experts"
    for option in ("kv_cache_scheme", "transform_config"):
        if stored.get(option):
            return f"{name} with a {option}"
    for group in stored.get("config_groups", {}).values():
        weights, inputs = (
            _number(group.get(k)) for k in ("weights", "input_activations")
        )
        if (weights, inputs) not in _SCHEMES or group.get("output_activations"):
            return f"{name} with {weights} weights and {inputs or '16-bit'} activations"
    return None


def _spares_experts(stored: dict[str, Any]) -> bool:
    """Whether compressed-tensors leaves out experts. The worker checks each layer."""
    if not (groups := stored.get("config_groups")):
        return False
    targets = [target for group in groups.values() for target in group["targets"]]
    targeted = any(t in ("Linear", "RoutedExperts") or _names_experts(t) for t in targets)
    return not targeted or any(map(_names_experts, stored.get("ignore") or ()))


def _names_experts(pattern: str) -> bool:
    typical = "model.layers.1.mlp.experts.0.down_proj"
    matches = pattern.startswith("re:") and re.match(pattern[3:], typical)
    return bool(matches or re.search(r"(?<!shared_)experts", pattern))


def _number(arguments: dict[str, Any] | None) -> str | None:
    return f"{arguments['type']}{arguments['num_bits']}" if arguments else None
