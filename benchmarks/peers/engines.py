"""Each engine behind one interface. It imports only what its own environment has.

Prompts stay cached from one call to the next, unless that asks for a cold start.
"""

import json
import os
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from vllm_plugin_zero.cli.engine_process import Mode, Started, Workload

Tokens = list[list[int]]


class Vllm:
    def __init__(self, model: str, **options: Any) -> None:
        from vllm import LLM

        self.llm = LLM(model, **{"dtype": "bfloat16"} | options)
        self.uncached = 0  # The most tokens of a prompt that the last call computed.

    def forget(self) -> None:
        self.llm.reset_prefix_cache()

    def generate(self, prompts: Tokens, count: int, sampling: dict[str, Any]) -> Tokens:
        from vllm import SamplingParams

        outputs = self.llm.generate(
            [{"prompt_token_ids": prompt} for prompt in prompts],
            SamplingParams(max_tokens=count, **sampling),
            use_tqdm=False,
        )
        self.uncached = max(
            len(output.prompt_token_ids) - output.num_cached_tokens for output in outputs
        )
        return [list(output.outputs[0].token_ids) for output in outputs]

    def logprobs(self, tokens: list[int]) -> list[float]:
        from vllm import SamplingParams

        params = SamplingParams(max_tokens=1, prompt_logprobs=0)
        [output] = self.llm.generate({"prompt_token_ids": tokens}, params, use_tqdm=False)
        scores = zip(output.prompt_logprobs[1:], tokens[1:], strict=True)
        return [entry[token].logprob for entry, token in scores]

    def weight_bytes(self) -> int:
        return self.llm.collective_rpc("weight_bytes")[0]

    def stats(self) -> dict[str, Any]:
        return self.llm.collective_rpc("zero_stats")[0]


class WeightCounter:
    """A worker extension."""

    get_model: Any

    def weight_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.get_model().parameters())


def _chosen(logits: np.ndarray, tokens: list[int]) -> list[float]:
    """The logprob of each token but the first."""
    shifted = logits[:-1] - logits[:-1].max(1, keepdims=True)
    chosen = shifted[np.arange(len(shifted)), tokens[1:]]
    return (chosen - np.log(np.exp(shifted).sum(1))).tolist()


class Transformers:
    """The reference for accuracy."""

    def __init__(self, model: str) -> None:
        from transformers import AutoModelForCausalLM

        self.model = AutoModelForCausalLM.from_pretrained(model, dtype="float32")

    def logprobs(self, tokens: list[int]) -> list[float]:
        import torch

        with torch.inference_mode():
            return _chosen(self.model(torch.tensor([tokens])).logits[0].numpy(), tokens)


class LlamaCpp:
    """Through the C interface, which batches and adds no Python sampler."""

    def __init__(
        self, model: str, kind: str, threads: int, flash_attention: bool
    ) -> None:
        """`model` is a bf16 file, from which one of the type `kind` is made."""
        import llama_cpp

        self.c = c = llama_cpp
        c.llama_backend_init()
        if not os.path.exists(
            path := model.replace("bf16.gguf", f"{kind}.gguf").encode()
        ):
            params = c.llama_model_quantize_default_params()
            params.ftype = getattr(c, f"LLAMA_FTYPE_MOSTLY_{kind.upper()}")
            if status := c.llama_model_quantize(model.encode(), path, params):
                raise RuntimeError(f"llama_model_quantize returned {status}")
        self.model = c.llama_model_load_from_file(path, c.llama_model_default_params())
        self.vocab = c.llama_vocab_n_tokens(c.llama_model_get_vocab(self.model))
        self.params = c.llama_context_default_params()
        self.params.n_threads = self.params.n_threads_batch = threads
        self.params.flash_attn_type = int(flash_attention)
        self.params.n_batch = 2304
        self.batch = c.llama_batch_init(self.params.n_batch, 0, 1)
        self.context: Any = None
        self.cached: Tokens = []

    def forget(self) -> None:
        self.cached = []

    def generate(self, prompts: Tokens, count: int, sampling: dict[str, Any]) -> Tokens:
        c, known = self.c, len(prompts[0]) - 1
        self._fit(len(prompts))
        memory = c.llama_get_memory(self.context)
        first = known if prompts == self.cached else 0
        self.cached = prompts
        c.llama_memory_seq_rm(memory, -1, first, -1)
        inputs, steps = [prompt[first:] for prompt in prompts], []
        for end in range(known + 1, known + 1 + count):
            self._decode(inputs, end)
            logits = c.llama_get_logits(self.context)
            best = np.ctypeslib.as_array(logits, (len(prompts), self.vocab)).argmax(1)
            inputs = best[:, None].tolist()
            steps.append(best)
        return np.transpose(steps).tolist()

    def logprobs(self, tokens: list[int]) -> list[float]:
        c = self.c
        self._fit(1)
        self.forget()
        c.llama_memory_seq_rm(c.llama_get_memory(self.context), -1, 0, -1)
        self._decode([tokens], len(tokens), every_logit=True)
        logits = c.llama_get_logits(self.context)
        return _chosen(np.ctypeslib.as_array(logits, (len(tokens), self.vocab)), tokens)

    def weight_bytes(self) -> int:
        return self.c.llama_model_size(self.model)

    def _fit(self, rows: int) -> None:
        if self.context is not None:
            if self.params.n_seq_max == rows:
                return
            self.c.llama_free(self.context)
        self.params.n_seq_max, self.params.n_ctx = rows, max(256 * rows, 2304)
        self.context = self.c.llama_init_from_model(self.model, self.params)

    def _decode(self, inputs: Tokens, end: int, every_logit: bool = False) -> None:
        """Run each row's tokens up to position `end`, with logits for the last."""
        batch, i = self.batch, 0
        for row, tokens in enumerate(inputs):
            for position, token in enumerate(tokens, end - len(tokens)):
                batch.token[i], batch.pos[i] = token, position
                batch.n_seq_id[i], batch.seq_id[i][0] = 1, row
                batch.logits[i], i = every_logit or position == end - 1, i + 1
        batch.n_tokens = i
        if status := self.c.llama_decode(self.context, batch):
            raise RuntimeError(f"llama_decode returned {status}")


class LlamaServer:
    """llama.cpp's server, which has its lookup. It ends with the `Peer`'s process."""

    def __init__(self, model: str, command: list[str]) -> None:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        address = "--host", "127.0.0.1", "--port", str(port)
        server = subprocess.Popen([*command, "--model", model, *address])
        while server.poll() is None:
            with suppress(OSError), urllib.request.urlopen(f"{self.url}/health"):
                return
            time.sleep(0.2)
        raise RuntimeError(f"llama-server exited with {server.returncode}")

    def generate(self, prompts: Tokens, count: int, sampling: dict[str, Any]) -> Tokens:
        [prompt] = prompts
        body = {"prompt": prompt, "n_predict": count, "return_tokens": True} | sampling
        data = json.dumps(body).encode()
        with urllib.request.urlopen(f"{self.url}/completion", data) as reply:
            return [json.load(reply)["tokens"]]


class OpenVino:
    """OpenVINO GenAI, which here keeps no prompt, and so is raced only at prefill."""

    def __init__(self, model: str, threads: int) -> None:
        import openvino_genai as genai

        scheduling = genai.SchedulerConfig()
        scheduling.enable_prefix_caching, scheduling.max_num_batched_tokens = False, 2304
        self.pipeline = genai.LLMPipeline(
            model, "CPU", scheduler_config=scheduling, INFERENCE_NUM_THREADS=threads
        )

    def forget(self) -> None:
        pass

    def generate(self, prompts: Tokens, count: int, sampling: dict[str, Any]) -> Tokens:
        from openvino import Tensor

        ids = Tensor(np.array(prompts, np.int64))
        return self.pipeline.generate(ids, max_new_tokens=count, ignore_eos=True).tokens


@contextmanager
def start(mode: Mode) -> Iterator[Started]:
    yield globals()[mode.name](**mode.llm_kwargs), {}


def timed(
    engine: Any, workload: Workload, count: int, cold: bool
) -> tuple[float, Tokens]:
    if cold:
        engine.forget()
    began = time.perf_counter()
    tokens = engine.generate(workload.prompts, count, workload.sampling)
    return time.perf_counter() - began, tokens
