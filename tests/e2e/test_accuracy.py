"""How far a real model's bfloat16 logprobs are from those in float32."""

from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.common import SMALL, download
from tests.engines import Engine, greedy

WINDOWS, LENGTH = 4, 256


def teacher_forced(ids, dtype):
    model = AutoModelForCausalLM.from_pretrained(download(SMALL), dtype=dtype)
    with torch.inference_mode():
        rows = [model(row[None]).logits[0, :-1].float().log_softmax(-1) for row in ids]
    return torch.stack(rows).gather(2, ids[:, 1:, None])[..., 0]


@pytest.mark.slow
@pytest.mark.cpu
def test_bfloat16_is_as_close_to_float32_as_in_transformers():
    text = (Path(__file__).parents[2] / "LICENSE").read_text()
    tokens = AutoTokenizer.from_pretrained(download(SMALL))(
        " ".join(text.split())
    ).input_ids
    ids = torch.tensor(tokens[: WINDOWS * LENGTH]).view(WINDOWS, LENGTH)
    options = {"max_model_len": 2 * LENGTH, "kv_cache_memory_bytes": 1 << 27}
    with Engine(download(SMALL), dtype="bfloat16", **options) as engine:
        outputs = engine.outputs(ids.tolist(), greedy(1, prompt_logprobs=0))
    ours = torch.tensor(
        [
            [entry[t].logprob for t, entry in zip(row, scored[1:], strict=True)]
            for row, scored in zip(
                ids[:, 1:].tolist(), [o.prompt_logprobs for o in outputs], strict=True
            )
        ]
    )
    exact = teacher_forced(ids, torch.float32)
    errors = [
        (x - exact).abs().mean() for x in (ours, teacher_forced(ids, torch.bfloat16))
    ]
    print("mean error: ours {:.4f}, transformers {:.4f}".format(*errors))
    assert 0 < errors[0] <= errors[1]
