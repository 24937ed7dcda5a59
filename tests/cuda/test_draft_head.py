"""The 4-bit head on a GPU. `make gpu-check` runs this under `VLLM_GPU_SYNC_CHECK`."""

from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
from vllm import envs
from vllm.model_executor.layers.quantization.utils import marlin_utils
from vllm.model_executor.layers.quantization.utils import marlin_utils_test as reference

from tests import mock_gpu, models
from tests.cuda.engines import PROMPTS, UNCOMPILED, cuda_engine
from tests.engines import greedy
from vllm_plugin_zero.cuda.stage_kernels import draft_head as kernels

pytestmark = pytest.mark.gpu
K = 2
# Qwen3-0.6B's head, where there is time for it.
LARGE = (8256, 128) if mock_gpu.is_active() else (151936, 1024)


def test_the_layout_is_marlins():
    """Each group's peak is 7.5 times a power of two, so the codes are known."""
    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(1, 16, (192, 4, 64), generator=generator)
    scales = 2.0 ** torch.randint(-9, 0, (192, 4, 1), generator=generator)
    levels = codes - 8.0
    levels[..., 5], codes[..., 5] = 7.5, 15
    packed = kernels.pack_head((levels * scales).flatten(1).bfloat16().cuda())
    order = reference.get_weight_perm(4)
    expected = reference.marlin_weights(codes.flatten(1).T, 256, 192, 4, order)
    assert torch.equal(packed.codes.cpu(), expected)
    expected = marlin_utils.marlin_permute_scales(scales[..., 0].T, 256, 192, 64)
    assert torch.equal(packed.scales.float().cpu(), expected)


@pytest.mark.parametrize("shape", [LARGE, (1000, 64)], ids=["large", "padded"])
def test_a_repack_takes_no_memory_and_gives_the_new_heads_logits(shape):
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(shape, generator=generator).bfloat16().cuda()
    packed = kernels.pack_head(torch.ones_like(weight))
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    kernels.repack_head(packed, weight)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
    x = torch.randn(2, shape[1], generator=generator).bfloat16().cuda()
    logits, exact = kernels.head_logits(x, packed, weight).float(), (x @ weight.T).float()
    assert (logits - exact).std() < 0.15 * exact.std()


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """It drafts for itself, so its drafts are right while the copy is up to date."""
    model = models.save_model(tmp_path_factory.mktemp("m"), "llama", num_hidden_layers=1)
    drafts = {"method": "draft_model", "model": model, "num_speculative_tokens": K}
    options = UNCOMPILED | {"speculative_config": drafts, "max_num_seqs": 1}
    options["env"] = {"VLLM_ZERO_NO_THREAD": "1"}  # For `running_late`.
    with cuda_engine(model, **options) as engine, engine.bursts_of(2, K):
        assert engine.runner.draft_head is not None, "it failed its trial; see the log"
        yield engine


def running_late():
    """As on a GPU, a step's results reach the host only after the step has returned."""
    if not mock_gpu.is_active():
        return nullcontext()
    from tests.mock_gpu import native

    return native.running_late()


def acceptance(engine):
    engine.generate(PROMPTS[:1], greedy(40))
    return engine.stats["accepted"] / engine.stats["proposed"]


def test_the_copy_follows_new_weights_and_no_step_synchronises(engine, zero_log):
    runner, execute = engine.runner, engine.runner.execute_model

    def strictly(*args, **kwargs):
        mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            return execute(*args, **kwargs)
        finally:
            torch.cuda.set_sync_debug_mode(mode)

    with patch.object(runner, "execute_model", strictly), running_late():
        assert acceptance(engine) > 0.8
        engine.drain()
        both = runner.get_model(), runner.get_draft_model()
        for weight in {model.lm_head.weight for model in both}:
            weight.data.copy_(weight.data.flip(0))
        assert acceptance(engine) > 0.6  # The first bursts may have had the old copy.
    assert "keeps its old weights" not in zero_log.text


@pytest.mark.skipif(envs.VLLM_GPU_SYNC_CHECK != "error", reason="vLLM's check is off")
def test_vllms_check_would_notice_a_wait(engine):
    """Last, since it ends the engine."""
    head, x = engine.runner.draft_head, torch.ones(1, device="cuda")
    with (
        patch.object(head, "follow_weights", lambda *args: x.item()),
        pytest.raises(RuntimeError, match="sync detected"),
    ):
        acceptance(engine)
