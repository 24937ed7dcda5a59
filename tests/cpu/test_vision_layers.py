"""Layers of vision encoders that vLLM would leave to torch, on one thread."""

import pytest
import torch
from torch.nn import functional
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.activation import get_act_fn
from vllm.model_executor.layers.conv import Conv2dLayer, Conv3dLayer

from vllm_plugin_zero.cpu.kernels import launch

pytestmark = pytest.mark.cpu


@pytest.fixture(autouse=True)
def as_in_an_engine(stock):
    with set_current_vllm_config(stock.llm.llm_engine.vllm_config), torch.no_grad():
        yield


def assert_a_kernel_gives(layer, x, expected):
    torch.testing.assert_close(layer(x), expected, atol=1e-4, rtol=1e-4)
    calls = []
    token = launch.recorder.set(lambda *call: calls.append(call))
    try:
        layer(x)
    finally:
        launch.recorder.reset(token)
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("kind", "reference"),
    [(Conv2dLayer, functional.conv2d), (Conv3dLayer, functional.conv3d)],
)
def test_patch_embedding(kind, reference):
    torch.manual_seed(0)
    layer, x = kind(3, 20, 4, stride=4), torch.randn(2, 3, *[8] * kind.num_dim)
    for parameter in layer.parameters():
        parameter.normal_()
    assert_a_kernel_gives(layer, x, reference(x, layer.weight, layer.bias, stride=4))


def test_tanh_gelu():
    x = torch.linspace(-6, 6, 400).view(2, 5, 40)
    expected = functional.gelu(x, approximate="tanh")
    assert_a_kernel_gives(get_act_fn("gelu_pytorch_tanh"), x, expected)
