"""How far each engine's logprobs are from float32, under teacher forcing."""

from contextlib import closing
from operator import methodcaller
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from transformers import AutoTokenizer

from benchmarks import common
from benchmarks.peers.race import Race

_LENGTH, _PASSAGES = 512, 3  # Of each text.
_REFERENCES: dict[str, np.ndarray] = {}


def _passages(race: Race) -> list[list[int]]:
    """From the Apache licence, which models know by heart, and from Python's manual."""
    encode = AutoTokenizer.from_pretrained(race.folder).encode
    texts = Path("LICENSE").read_text(), topics["compound"][:20_000]
    return [
        encode(" ".join(text.split()))[start : start + _LENGTH]
        for text in texts
        for start in range(0, _PASSAGES * _LENGTH, _LENGTH)
    ]


def accuracy(race: Race) -> None:
    passages, errors, sizes = _passages(race), {}, {}
    names = ["ours", *(f"llama.cpp {kind}" for kind in race.kinds)]
    for name in ["float32"] * (race.name not in _REFERENCES) + names:
        with closing(race.start(name)) as peer:
            scores = np.array([peer.call(methodcaller("logprobs", p)) for p in passages])
            if name == "float32":
                _REFERENCES[race.name] = scores
                continue
            errors[name] = np.abs(scores - _REFERENCES[race.name]).mean()
            sizes[name] = peer.call(methodcaller("weight_bytes"))
        print(f"{name}: mean error {errors[name]:.4f}, {sizes[name] / 1e6:.1f} MB")
    if race.quantization:
        for what, values in {"error": errors, "bytes": sizes}.items():
            ratio = values["ours"] / values[names[1]]
            common.verdict(f"{what}, over {names[1]}'s", ratio, at_most=1)
