"""Products with packed weights, against float64 arithmetic on the same weights."""

import pytest
import torch

from vllm_plugin_zero.cpu.kernels.quantized.layout import pack
from vllm_plugin_zero.cpu.kernels.quantized.linear import packed_embed, packed_linear
from vllm_plugin_zero.cpu.kernels.quantized.rounding import quantize


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def error(ours, exact):
    return float((ours - exact).norm() / exact.norm())


def whole_numbers(rows, depth):
    """Activations that 8 bits hold exactly, with the extremes that could overflow."""
    x = torch.randint(-127, 128, (rows, depth)).float()
    x[:, ::32], x[0], x[-1] = 127, 127, -127
    return x


@pytest.mark.slow
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    ("columns", "depth", "groups", "asymmetric"),
    [(150, 256, 2, False), (16, 192, 2, False), (7, 100, 1, False), (80, 64, 2, True)],
)
def test_products_are_exact(bits, columns, depth, groups, asymmetric):
    codes = torch.randint(1 << bits, (columns, depth), dtype=torch.uint8)
    codes[0] = (1 << bits) - 1
    scales, bias = torch.randn(columns, groups), torch.randn(columns)
    zeros = torch.randint(1 << bits, (columns, groups), dtype=torch.uint8)
    weight = pack(codes, bits, scales, zeros if asymmetric else None)
    levels = codes.double().view(columns, groups, -1)
    levels -= zeros[..., None] if asymmetric else 1 << bits - 1
    exact = (levels * scales[..., None]).flatten(1)

    x = whole_numbers(71, depth)
    together = packed_linear(x, weight, bias)
    assert error(together, x.double() @ exact.T + bias) < 1e-6
    for rows in (1, 2, 3, 4, 5, 6):  # A row's result does not depend on its neighbours.
        assert torch.equal(packed_linear(x[-rows:], weight, bias), together[-rows:])


@pytest.mark.parametrize(("bits", "most"), [(4, 0.085), (8, 0.005)])
def test_rounding_beats_the_plain_rule(bits, most):
    """Scaling each block by its largest weight leaves errors of 0.086 and 0.0054."""
    weight = torch.randn(90, 500).bfloat16()
    weight[3], weight[4, :32] = 0, 0
    packed = quantize(weight, bits)
    kept = packed_embed(torch.arange(90), packed, torch.float32)
    assert error(kept, weight.float()) < most
    assert not kept[3].any()

    x = torch.randn(9, 500).bfloat16()
    x[:, 7] = 300  # An outlier, as real models have.
    assert error(packed_linear(x, packed).float(), x.float() @ kept.T) < 0.004


def test_an_input_with_small_weights_and_large_activations_keeps_its_precision():
    """With one step for a whole block, the error would be larger than the result."""
    weight, x = torch.randn(2, 48, 96), torch.randn(9, 96)
    weight[..., 7], x[:, 7], weight[..., 9] = weight[..., 7] / 500, x[:, 7] * 500, 0
    assert error(packed_linear(x, quantize(weight[0], 4)), x @ weight[0].T) < 0.1
    # Experts share their activations, and so their input scales.
    assert quantize(weight, 4).input_scales.shape == (96,)


def test_one_part_of_a_fused_layer_may_all_but_ignore_a_large_input():
    """Sized by all the outputs together, the values' error would be 0.25."""
    weight, x = torch.randn(192, 256), torch.randn(9, 256)
    weight[128:, 7], x[:, 7] = 0, 50
    packed = quantize(weight, 4)
    assert error(packed_linear(x, packed)[:, 128:], x @ weight[128:].T) < 0.13
    assert error(packed_embed(torch.arange(192), packed, torch.float32), weight) < 0.1


def test_a_nan_reaches_its_own_row_alone():
    x = torch.randn(3, 64).bfloat16()
    x[1, 40], x[2] = torch.nan, 0
    out = packed_linear(x, quantize(torch.randn(32, 64).bfloat16(), 8))
    assert out.isnan().all(1).tolist() == [False, True, False]
    assert not out[2].any()
