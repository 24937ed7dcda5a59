"""An embedder, a reranker and a vision encoder on the CPU, against transformers."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from importlib import import_module
from statistics import median
from typing import Any

from benchmarks import common, prompts
from vllm_plugin_zero.cli.engine_process import EngineProcess, Mode, Started
from vllm_plugin_zero.cli.harness import take_turns

# The model, its class in transformers, and our dtype. Theirs is always float32.
MODELS = {
    "embedder": ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel", "float32"),
    "reranker": (
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        "AutoModelForSequenceClassification",
        "float32",
    ),
    "vision": (
        "HuggingFaceTB/SmolVLM-256M-Instruct",
        "AutoModelForImageTextToText",
        "auto",
    ),
}
QUESTION = prompts.CHAT[0]
# Of one length, so that transformers computes no padding.
TEXTS = [f"{number}. {prompts.QUOTE[:400]}" for number in range(10, 42)]
ABOUT_IMAGE = "<|im_start|>User:<image>What is this?<end_of_utterance>\nAssistant:"


@contextmanager
def start_transformers(mode: Mode) -> Iterator[Started]:
    import torch
    import transformers

    name, kind, _ = MODELS[mode.name]
    model = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)
    with torch.inference_mode():
        yield (model, transformers.AutoProcessor.from_pretrained(name)), {}


def image(turn: int) -> Any:
    """A new one in each turn, so that no cache holds it."""
    from PIL import Image

    return Image.new("RGB", (96, 96), (200, 30 * turn % 256, 0))


def theirs(pair: Any, part: str, turn: int) -> None:
    model, prepare = pair[0], partial(pair[1], return_tensors="pt")
    if part == "vision":
        model.generate(**prepare(text=ABOUT_IMAGE, images=image(turn)), max_new_tokens=1)
    else:
        questions = [[QUESTION] * len(TEXTS)] * (part == "reranker")
        model(**prepare(*questions, TEXTS, padding=True))


def ours(llm: Any, part: str, turn: int) -> None:
    from vllm import SamplingParams

    if part == "vision":
        prompt = {"prompt": ABOUT_IMAGE, "multi_modal_data": {"image": image(turn)}}
        llm.generate(prompt, SamplingParams(max_tokens=1), use_tqdm=False)
    elif part == "reranker":
        llm.score(QUESTION, TEXTS, use_tqdm=False)
    else:
        llm.embed(TEXTS, use_tqdm=False)


def seconds(engine: EngineProcess, work: Callable[..., None], *args: Any) -> float:
    _ = engine.facts
    start = time.perf_counter()
    engine.call(work, *args)
    return time.perf_counter() - start


def main() -> None:
    args = common.parse_arguments(__doc__, list(MODELS), repeats=5)
    for part in args.only:
        model, _, dtype = MODELS[part]
        mode = Mode(part, {"VLLM_ZERO_OVERHEAD": "1"}, {"model": model, "dtype": dtype})
        with (
            closing(EngineProcess(mode)) as plugin,
            closing(EngineProcess(mode, start=start_transformers)) as reference,
        ):
            contestants = {
                "ours": partial(seconds, plugin, ours, part),
                "theirs": partial(seconds, reference, theirs, part),
            }
            mine, others = take_turns(contestants, args.repeats).values()
        what = f"{part}, {median(mine):.3g} s against {median(others):.3g} s, speed-up"
        ratio = median(b / a for a, b in zip(mine, others, strict=True))
        common.verdict(what, ratio, at_least=1)


if __name__ == "__main__":
    # The engine's process finds a function by its module's real name.
    import_module("benchmarks.encoders").main()
