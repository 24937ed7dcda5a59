"""Clients that ask for everything, hang up and send nonsense, and an operator who
meanwhile pauses the server and loads, evicts and deletes adapters."""

import asyncio
import random
import shutil
import string
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import aiohttp
import transformers

from benchmarks.common import byte_tokenizer
from benchmarks.server import Server
from benchmarks.soak.oracle import EOS, VOCAB, Question, is_right, save_adapter, save_base

ADAPTERS = "one", "two", "three"
# Few blocks force preemption, and one slot makes adapters wait and evict each other.
FLAGS = (
    *("--dtype", "float32", "--max-model-len", "256", "--max-num-seqs", "256"),
    *("--block-size", "16", "--num-gpu-blocks-override", "320"),
    *("--enable-lora", "--max-loras", "1", "--enable-lora-embedding-modules"),
    "--disable-uvicorn-access-log",
)
NGRAM = "--speculative-config", '{"method": "ngram", "num_speculative_tokens": 3}'
_OPTIONS: list[dict[str, Any]] = [
    {},
    {"temperature": 1, "top_k": 3},
    {"temperature": 1, "top_k": 2, "n": 2, "seed": 1},
    {"logprobs": 2},
    {"frequency_penalty": 1.5},
    {"logit_bias": {"7": 3, "90": 2}},
]
_MALFORMED: list[dict[str, Any]] = [
    {"max_tokens": -1},
    {"prompt": [1 << 20]},
    {"temperature": "warm"},
    {"logit_bias": {"9999": 1}},
    {"vllm_xargs": {"stop_token_sequences": "[[1,"}},
]


class Soak:
    def __init__(self, folder: Path, seed: int = 0) -> None:
        self.base, self.outcomes = save_base(folder / "base"), Counter[str]()
        self._folder, self._rng, self._tokenizer = (
            folder,
            random.Random(seed),
            byte_tokenizer(),
        )
        merged = {
            n: save_adapter(folder / n, self.base, i) for i, n in enumerate(ADAPTERS)
        }
        load = transformers.AutoModelForCausalLM.from_pretrained
        self._models = {name: load(path) for name, path in merged.items()}
        self._models[self.base] = load(self.base)
        self._texts = [self._rng.choices(range(3, VOCAB), k=100) for _ in range(4)]

    @contextmanager
    def serving(self, serve: Any, *flags: str, **env: str) -> Iterator[Server]:
        modules = [f"{name}={self._folder / name}" for name in ADAPTERS]
        flags = *FLAGS, *flags, "--lora-modules", *modules
        env["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
        with serve(self.base, self._folder, *flags, **env) as server:
            yield server

    async def spell(self, server: Server, clients: int, seconds: float) -> None:
        """Each client asks at least once, and again until the time is up."""
        until = time.monotonic() + seconds
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        async with aiohttp.ClientSession(server.url, connector=connector) as http:
            askers = (self._client(http, until) for _ in range(clients))
            await asyncio.gather(self._operator(http, until), *askers)

    async def crowd(self, server: Server) -> None:
        """More structured requests in one batch than vLLM masks on one thread, and then
        more long answers than the cache holds."""
        question = self._with_grammar(Question(self._body(self.base) | {"prompt": [9]}))
        question.body |= {"n": 200, "temperature": 1, "top_k": 2, "max_tokens": 12}
        long = question.body | {"n": 80, "max_tokens": 120, "structured_outputs": None}
        async with aiohttp.ClientSession(server.url) as http:
            await self._ask(http, question, self.base)
            await self._ask(http, Question(long), self.base)

    def _body(self, model: str) -> dict[str, Any]:
        rng = self._rng
        prompt = rng.choice(self._texts)[: rng.randint(2, 100)]
        limits = {"max_tokens": rng.randint(8, 100), "temperature": 0}
        return {"model": model, "prompt": prompt, "return_token_ids": True} | limits

    def _with_grammar(self, question: Question, kind: float = 1) -> Question:
        rng, encode = self._rng, self._tokenizer.encode
        if kind < 0.1:
            structure, text = {"grammar": 'root ::= "a" root'}, ["a"] * 100
        elif kind < 0.12:
            structure, text = {"grammar": 'root ::= ("ab "){70000}'}, [*"ab " * 34]
        else:  # Nearly always a new one.
            sizes = rng.choices([1, 1, 5], k=rng.randint(12, 40))
            text = ["".join(rng.sample(string.ascii_letters, size)) for size in sizes]
            structure = {"regex": "".join(f"[{letters}]" for letters in text)}
        question.body["structured_outputs"] = structure
        question.allowed = [*map(encode, text), [EOS]]
        return question

    async def _client(self, http: aiohttp.ClientSession, until: float) -> None:
        rng = self._rng
        while True:
            model = rng.choice(ADAPTERS) if rng.random() < 0.2 else self.base
            question = Question(self._body(model) | rng.choice(_OPTIONS))
            if rng.random() < 0.45 and "logprobs" not in question.body:
                self._with_grammar(question, rng.random())
            if (fate := rng.random()) < 0.03:
                body = question.body | rng.choice(_MALFORMED)
                async with http.post("/v1/completions", json=body) as reply:
                    self._count(reply.status == 400, "refused", "a malformed request")
            elif fate < 0.1:
                body = question.body | {"stream": True}
                async with http.post("/v1/completions", json=body) as reply:
                    await reply.content.readline()
                    reply.close()
                self.outcomes["hung up"] += 1
            else:
                await self._ask(http, question, model)
            if time.monotonic() > until:
                return

    async def _ask(
        self, http: aiohttp.ClientSession, question: Question, weights: str
    ) -> None:
        async with http.post("/v1/completions", json=question.body) as reply:
            answer = await reply.json()
        if "cannot be loaded" in str(answer.get("error")):
            self._count(question.body["model"] == "deleted", "no adapter", str(answer))
            return
        for choice in answer.get("choices") or [None]:
            right = bool(choice) and is_right(self._models[weights], question, choice)
            self._count(right, "right", f"{question.body} -> {choice or answer}")

    async def _operator(self, http: aiohttp.ClientSession, until: float) -> None:
        async def post(path: str, **body: Any) -> None:
            async with http.post(path, json=body or None) as reply:
                self._count(reply.status == 200, path.partition("?")[0], path)

        rng, copy = self._rng, self._folder / "deleted"
        while True:
            await asyncio.sleep(0.3)
            await post("/pause?mode=keep&clear_cache=false")
            await post("/resume")
            shutil.copytree(self._folder / "one", copy)
            await post("/v1/load_lora_adapter", lora_name="deleted", lora_path=str(copy))
            shutil.rmtree(copy)
            if rng.random() < 0.7:  # Evicts it.
                await self._ask(http, Question(self._body("two")), "two")
            await self._ask(http, Question(self._body("deleted")), "one")
            await post("/v1/unload_lora_adapter", lora_name="deleted")
            if time.monotonic() > until:
                return

    def _count(self, good: bool, outcome: str, details: str) -> None:
        self.outcomes[outcome if good else "wrong"] += 1
        if not good:
            print(f"WRONG: {details}", flush=True)
