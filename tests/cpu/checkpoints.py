"""Small quantised checkpoints, each with a twin that holds its weights as floats."""

import json
from pathlib import Path

import torch
import transformers
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    fake_quantize,
)
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file

GROUP = 32


def _extremes(weight, arguments):
    rows, columns = weight.shape
    height, width = {
        "tensor": (rows, columns),
        "channel": (1, columns),
        "group": (1, arguments.group_size),
        "block": arguments.block_structure,
    }[arguments.strategy]
    tiles = weight.view(rows // height, height, columns // width, width)
    return tiles.amin((1, 3)), tiles.amax((1, 3))


def save_compressed(base, folder, weights, activations=None):
    """With the compressed-tensors library. Returns the checkpoint and its twin."""
    model, twin = (transformers.AutoModelForCausalLM.from_pretrained(base) for _ in "ab")
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    config = QuantizationConfig(config_groups={"all": group}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    for name, layer in model.named_modules():
        if scheme := getattr(layer, "quantization_scheme", None):
            weight, arguments = layer.weight.data, scheme.weights
            scale, zero = calculate_qparams(*_extremes(weight, arguments), arguments)
            for field, value in {
                "weight_scale": scale,
                "weight_zero_point": zero,
            }.items():
                if hasattr(layer, field):
                    getattr(layer, field).data.view(-1).copy_(value.view(-1))
            kept = fake_quantize(
                weight, layer.weight_scale, zero.view_as(layer.weight_scale), arguments
            )
            twin.get_submodule(name).weight.data = kept
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder / "packed")
    compressor.update_config(folder / "packed")
    twin.save_pretrained(folder / "twin")
    return str(folder / "packed"), str(folder / "twin")


def _words(codes, bits, order=None):
    """Pack the last dimension into int32, from the lowest bits up."""
    codes = codes.long().unflatten(-1, (-1, 32 // bits))
    codes = codes[..., order] if order else codes
    return (codes << torch.arange(0, 32, bits)).sum(-1).int()


def save_grouped(base, folder, method, bits, group=GROUP):
    """GPTQ is symmetric, and packs along the inputs. AWQ is neither."""
    source, packed, kept = load_file(f"{base}/model.safetensors"), {}, {}
    top = (1 << bits) - 1
    for key, weight in source.items():
        if not key.endswith("_proj.weight"):
            packed[key] = kept[key] = weight
            continue
        groups = weight.T.unflatten(0, (-1, group))
        low, high = groups.amin(1, True), groups.amax(1, True)
        if method == "gptq":
            low, high = torch.minimum(low, -high), torch.maximum(high, -low)
        scales = ((high - low) / top).half()
        zeros = (-low / scales).round().clamp(0, top)
        if method == "gptq":
            zeros.fill_(1 << bits - 1)
        codes = ((groups / scales).round() + zeros).clamp(0, top)
        kept[key] = ((codes - zeros) * scales).flatten(0, 1).T
        codes, zeros, name = codes.flatten(0, 1), zeros[:, 0], key.removesuffix("weight")
        if method == "gptq":
            words = _words(codes.T, bits).T, _words(zeros - 1, bits)
            packed[f"{name}g_idx"] = torch.arange(len(codes)).int() // group
        else:
            words = (_words(x, bits, [0, 2, 4, 6, 1, 3, 5, 7]) for x in (codes, zeros))
        packed[f"{name}qweight"], packed[f"{name}qzeros"] = words
        packed[f"{name}scales"] = scales[:, 0]
    options = {"gptq": {"sym": True, "desc_act": False}, "awq": {"zero_point": True}}
    scheme = {"quant_method": method, "bits": bits, "group_size": group} | options[method]
    return (
        _save(base, folder / "packed", packed, quantization_config=scheme),
        _save(base, folder / "twin", kept),
    )


def save_fp8(base, folder):
    """vLLM's own FP8 format, with a scale for each matrix."""
    packed = load_file(f"{base}/model.safetensors")
    kept = dict(packed)
    for key in (key for key in kept if key.endswith("_proj.weight")):
        packed[f"{key}_scale"] = scale = kept[key].abs().max() / 448
        packed[key] = (kept[key] / scale).to(torch.float8_e4m3fn)
        kept[key] = packed[key].float() * scale
    scheme = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    return (
        _save(base, folder / "packed", packed, quantization_config=scheme),
        _save(base, folder / "twin", kept),
    )


def _save(base, folder, weights, **config):
    folder.mkdir()
    save_file(
        {k: w.contiguous() for k, w in weights.items()}, folder / "model.safetensors"
    )
    config = json.loads(Path(base, "config.json").read_text()) | config
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)
