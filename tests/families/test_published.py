"""Published encoders and a published vision-language model, on the CPU."""

import base64
import io

import pytest
import torch
import transformers
from PIL import Image

from tests.engines import Engine
from tests.forks import serve

pytestmark = pytest.mark.cpu
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
VISION = "HuggingFaceTB/SmolVLM-256M-Instruct"
TEXTS = [
    "Tides follow the moon.",
    "Bread needs flour, water, salt and a lot of time.",
    "No",
]


def test_an_embedder_matches_transformers():
    with Engine(EMBEDDER, bursts=False) as engine:
        ours = [output.outputs.embedding for output in engine.llm.embed(TEXTS)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(EMBEDDER)
    model = transformers.AutoModel.from_pretrained(EMBEDDER)
    for text, embedding in zip(TEXTS, ours, strict=True):
        hidden = model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0]
        expected = torch.nn.functional.normalize(hidden.mean(0), dim=0)
        torch.testing.assert_close(torch.tensor(embedding), expected, atol=1e-3, rtol=0)


def test_a_reranker_matches_transformers():
    question = "What moves the sea?"
    with Engine(RERANKER, bursts=False) as engine:
        ours = [output.outputs.score for output in engine.llm.score(question, TEXTS)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(RERANKER)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(RERANKER)
    inputs = tokenizer([question] * len(TEXTS), TEXTS, padding=True, return_tensors="pt")
    assert ours == pytest.approx(model(**inputs).logits[:, 0].tolist(), abs=1e-3)


@pytest.mark.slow
def test_smolvlm_describes_an_image_through_the_server(tmp_path):
    Image.new("RGB", (96, 96), "red").save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    content = [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "text", "text": "What colour is this image?"},
    ]
    # One tile in place of seventeen. benchmarks/encoders.py times the default.
    flags = "--mm-processor-kwargs", '{"do_image_splitting": false}'
    with serve(VISION, tmp_path, *flags) as server:
        reply = server.client.chat.completions.create(
            model=VISION,
            messages=[{"role": "user", "content": content}],
            temperature=0,
            max_tokens=16,
        )
        assert server.stats()["burst_tokens"] == reply.usage.completion_tokens - 1 > 0
    assert "red" in reply.choices[0].message.content.lower()
