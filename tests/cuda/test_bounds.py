"""Finished and padding requests make no kernel read outside of its tables."""

from unittest.mock import patch

import pytest
import torch
import triton
import triton.language as tl
from PIL import Image
from vllm.distributed import destroy_model_parallel
from vllm.model_executor.layers.rotary_embedding.mrope import MRotaryEmbedding

from tests.cuda.engines import UNCOMPILED, cuda_engine
from tests.cuda.forks import in_a_fork
from tests.engines import greedy
from tests.families.shapes import FAMILIES, IMAGES
from tests.mock_gpu.guards import guarded

pytestmark = [pytest.mark.gpu, pytest.mark.mock_gpu]


@triton.jit
def _read(out, table, index):
    tl.store(out, tl.load(table + index))


@pytest.mark.parametrize("index", [3, -3])
def test_a_read_before_a_guarded_table_faults(index):
    def read():
        out, table = torch.zeros(1).cuda(), guarded(torch.arange(8.0).cuda())
        _read[(1,)](out, table, index)
        return out.item()

    result, complaints = in_a_fork(read)
    assert (result == 3, "faulted" in complaints) == (index > 0, index < 0)


def test_positions_after_an_image_stay_inside_qwen35s_rotary_table(tmp_path):
    family, initialise = "Qwen3.5-VL", MRotaryEmbedding.__init__

    def with_guards(layer, *args, **kwargs):
        initialise(layer, *args, **kwargs)
        layer.cos_sin_cache = guarded(layer.cos_sin_cache)

    destroy_model_parallel()
    options = UNCOMPILED | {
        "limit_mm_per_prompt": {"video": 0},
        "max_num_batched_tokens": 256,
        "kv_cache_memory_bytes": 1 << 25,
    }
    with (
        patch.object(MRotaryEmbedding, "__init__", with_guards),
        patch.dict("vllm.model_executor.layers.rotary_embedding._ROPE_DICT", clear=True),
        cuda_engine(FAMILIES[family](tmp_path), **options) as engine,
    ):
        image = {"image": Image.new("RGB", (96, 96), "red")}
        prompt = {"prompt": IMAGES[family], "multi_modal_data": image}
        # The first request ends early, and three requests leave a padding row.
        params = [greedy(3), greedy(8), greedy(8)]
        with engine.bursts_of(8), engine.counting():
            engine.llm.generate([prompt] * 3, params, use_tqdm=False)
        assert engine.stats["burst_tokens"] >= 14
        assert engine.runner.model_state.rope_state.prefill_delta.np.min() < 0
        assert engine.runner.model_state.rope_state.get_positions(4).min() >= 0
