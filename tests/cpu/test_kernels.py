"""The model's kernels against PyTorch, on sizes that leave every kind of remainder."""

from itertools import pairwise
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

from vllm_plugin_zero.cpu.kernels import pointwise
from vllm_plugin_zero.cpu.kernels.attention import attend, write_cache
from vllm_plugin_zero.cpu.kernels.launch import kernel
from vllm_plugin_zero.cpu.kernels.linear import linear
from vllm_plugin_zero.cpu.kernels.pointers import load
from vllm_plugin_zero.cpu.kernels.simd import exp
from vllm_plugin_zero.cpu.kernels.tall import multiply_tall
from vllm_plugin_zero.cpu.kernels.vectors import HAS_BFLOAT16_PAIRS

pytestmark = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str
)


@pytest.fixture
def random(dtype):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(dtype)


def assert_rounded(actual, exact, atol=1e-4):
    """`actual` is the float64 result, but for float32 sums and one last rounding."""
    rtol = max(torch.finfo(actual.dtype).eps, 1e-5)
    torch.testing.assert_close(actual.double(), exact, rtol=rtol, atol=atol)


@pytest.mark.parametrize(
    ("rows", "columns", "depth"),
    [(1, 1, 1), (2, 25, 7), (3, 50, 77), (7, 23, 64), (130, 301, 200)],
)
def test_linear(random, rows, columns, depth):
    x, weight, bias = (
        random(rows, 2 * depth)[:, :depth],
        random(columns, depth),
        random(columns),
    )
    assert_rounded(
        linear(x, weight, bias), F.linear(x.double(), weight.double(), bias.double())
    )
    assert_rounded(linear(x[None], weight), F.linear(x[None].double(), weight.double()))


def test_a_row_does_not_depend_on_its_batch(random):
    x, weight = random(11, 203), random(999, 203)
    together = linear(x, weight)
    for rows in range(1, 11):
        assert torch.equal(linear(x[:rows], weight), together[:rows])


@pytest.mark.parametrize(
    ("rows", "columns", "depth"),
    [(1, 1, 16), (21, 50, 48), (136, 96, 80), (530, 301, 208)],
)
@patch("vllm_plugin_zero.cpu.kernels.tall._CHUNK_VALUES", 1)  # 530 rows are two chunks.
def test_tall_products_equal_the_others_bit_for_bit(random, rows, columns, depth):
    x, weight = random(rows, 2 * depth)[:, :depth], random(columns, depth + 3)[:, 3:]
    for bias in (None, random(columns)):
        out = torch.full((rows, columns), torch.nan, dtype=x.dtype)
        multiply_tall(out, x, weight, bias)
        # Not as bfloat16 pairs, which are summed in another order.
        others = [linear(few.float(), weight, bias) for few in x.split(7)]
        assert torch.equal(out, torch.cat(others).to(x.dtype))


@pytest.mark.parametrize(("rows", "depth"), [(70, 32), (530, 224)])
@patch("vllm_plugin_zero.cpu.kernels.tall._CHUNK_VALUES", 1)
def test_many_rows_take_the_tall_kernel(random, rows, depth):
    x, weight, bias = random(rows, depth), random(99, depth), random(99)
    with patch("vllm_plugin_zero.cpu.kernels.linear.multiply_tall") as tall:
        tall.side_effect = multiply_tall
        few = torch.cat([linear(few, weight, bias) for few in x.split(7)])
        assert torch.equal(linear(x, weight, bias), few)
    as_pairs = HAS_BFLOAT16_PAIRS and x.dtype == torch.bfloat16
    [call] = tall.call_args_list
    assert (call.args[1].dtype == torch.int32) == as_pairs


def test_rows_that_start_between_two_words(random):
    x, weight = random(70, 35)[:, 1:33], random(99, 35)[:, 3:]
    assert torch.equal(linear(x, weight), linear(x.clone(), weight.clone()))


def test_few_rows_fill_every_column_however_the_work_is_divided(random):
    x, weight, bias = random(5, 4099), random(70, 4099), random(70)
    expected = linear(x, weight, bias)
    for columns in range(1, 71):
        rows = columns // 4 % 4 + 1
        actual = linear(x[:rows], weight[:columns], bias[:columns])
        assert torch.equal(actual, expected[:rows, :columns])


def test_rms_norm(random):
    def exact(x):
        return F.rms_norm(x, (21,), weight.double(), 1e-5)

    weight, heads = random(21), random(5, 100)[:, :63].view(5, 3, 21)
    out, total = pointwise.rms_norm(weight, 1e-5, heads)
    assert_rounded(out, exact(heads.double()))
    assert total is None
    x, residual = random(5, 21), random(5, 21)
    out, total = pointwise.rms_norm(weight, 1e-5, x, residual)
    assert_rounded(out, exact(x.double() + residual.double()))
    assert torch.equal(total, x + residual)


def test_exp_is_within_a_rounding_error(dtype):
    @kernel
    def powers(start, stop, out, x):
        for i in range(start, stop):
            out[i] = exp(load(x, i))

    x = torch.cat([torch.linspace(-86, 88, 9999), torch.tensor([-99, torch.nan])]).to(
        dtype
    )
    powers[len(x)](out := torch.empty(len(x)), x)
    torch.testing.assert_close(
        out[:-2].double(), x[:-2].double().exp(), rtol=2e-7, atol=0
    )
    assert out[-2] == 0
    assert out[-1].isnan()


def test_activations(random, dtype):
    extremes = torch.tensor([[-200, -88, 0, 88, 200] * 2], dtype=dtype)
    for x in (3 * random(4, 38), extremes):
        gate, up = x.double().chunk(2, dim=-1)
        assert_rounded(pointwise.silu_and_mul(x), F.silu(gate) * up)
        assert_rounded(pointwise.gelu_tanh(x), F.gelu(x.double(), approximate="tanh"))
        assert_rounded(pointwise.gelu(x), F.gelu(x.double()))


@pytest.mark.parametrize("neox_style", [True, False])
def test_partial_rotary(random, neox_style):
    x, cos_sin, positions = random(3, 50)[:, :40], random(9, 12), torch.tensor([8, 0, 3])
    exact = x.double().view(3, 2, 20)
    halves = (
        (slice(0, 6), slice(6, 12)) if neox_style else (slice(0, 12, 2), slice(1, 12, 2))
    )
    turned = torch.complex(*(exact[..., half] for half in halves))
    turned *= torch.complex(*cos_sin[positions, None].double().chunk(2, dim=-1))
    exact[..., halves[0]], exact[..., halves[1]] = turned.real, turned.imag
    pointwise.rotate(x, positions, cos_sin, 20, neox_style)
    assert_rounded(x, exact.view(3, 40))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "window", "cap"),
    [
        (4, 4, 16, None, None),
        (10, 2, 75, None, 2.0),
        (6, 2, 64, 21, None),
        (2, 1, 8, 270, None),
    ],
)
def test_paged_attention(random, dtype, heads, kv_heads, size, window, cap):
    lengths, new, block_size = [300, 1, 37], [2, 1, 37], 16
    table = (
        torch.randperm(60, generator=torch.Generator().manual_seed(0)).view(3, 20).int()
    )
    cache = torch.full((60, kv_heads, block_size, 2 * size), torch.nan, dtype=dtype)
    queries = random(sum(new) + 1, heads, size)  # The last token is padding.
    starts = torch.tensor([0, 2, 3, 40], dtype=torch.int32)
    exact = torch.zeros(queries.shape, dtype=torch.float64)
    for blocks, length, first, last in zip(
        table, lengths, starts, starts[1:], strict=False
    ):
        keys, values, at = *random(2, length, kv_heads, size), torch.arange(length)
        write_cache(
            cache, keys, values, blocks[at // block_size] * block_size + at % block_size
        )
        write_cache(cache, values, keys, torch.full((length,), -1))
        keys, values = (
            t.double().repeat_interleave(heads // kv_heads, 1) for t in (keys, values)
        )
        scores = torch.einsum("qhd,khd->hqk", queries[first:last].double(), keys) * 0.3
        if cap:
            scores = cap * (scores / cap).tanh()
        back = at[first - last :, None] - at
        scores.masked_fill_((back < 0) | (back >= (window or length)), -torch.inf)
        exact[first:last] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values)
    out = torch.empty_like(queries)
    attend(
        out, queries, cache, table, starts, torch.tensor(lengths).int(), 0.3, window, cap
    )
    # As pairs, the weights of the values are rounded to bfloat16.
    as_pairs = HAS_BFLOAT16_PAIRS and dtype == torch.bfloat16
    assert_rounded(out, exact, atol=2**-7 if as_pairs else 1e-4)


def attend_in_chunks(queries, cache, ends, **options):
    out, table = torch.empty_like(queries), torch.arange(len(cache)).int()[None]
    for first, stop in pairwise([0, *ends]):
        batch = table, torch.tensor([0, stop - first]).int(), torch.tensor([stop]).int()
        attend(out[first:stop], queries[first:stop], cache, *batch, 0.3, **options)
    return out


@pytest.mark.parametrize(
    ("heads", "size", "options"),
    [
        (2, 48, {}),
        (6, 40, {"window": 40}),
        (8, 16, {"window": 130, "soft_cap": 2.0}),
        (14, 32, {"window": 3, "sinks": torch.linspace(-3, 3, 14)}),
        (6, 19, {"window": 130}),
        (2, 64, {"window": 131}),
    ],
)
def test_attention_is_the_same_in_prefill_and_decode(random, heads, size, options):
    cache, queries = random(19, 2, 16, 2 * size), random(300, heads, size)
    decoded = attend_in_chunks(queries, cache, range(1, 301), **options)
    for ends in ([300], [5, 131, 190, 300]):
        assert torch.equal(attend_in_chunks(queries, cache, ends, **options), decoded)


@pytest.mark.parametrize("block_size", [1, 5, 40])
def test_attention_with_blocks_of_any_size(random, dtype, block_size):
    entries, queries = random(200, 2, 2 * 32), random(200, 6, 32)
    cache = entries.view(-1, block_size, 2, 64).transpose(1, 2).contiguous()
    decoded = attend_in_chunks(queries, cache, range(1, 201), window=71)
    assert torch.equal(attend_in_chunks(queries, cache, [9, 200], window=71), decoded)
    whole = attend_in_chunks(queries, entries.transpose(0, 1)[None], [200], window=71)
    torch.testing.assert_close(decoded, whole, atol=2**-7, rtol=2**-7)
