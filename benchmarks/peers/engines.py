"""Each engine behind one interface. It imports only what its own environment has.

Prompts stay cached from one call to the next, unless that asks for a cold start.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from vllm_plugin_zero.cli.engine_process import Mode, Started, Workload

Tokens = list[list[int]]


class Vllm:
    def __init__(self, model: str, **options: Any) -> None:
        from vllm import LLM

        self.llm = LLM(model, dtype="bfloat16", **options)

    def forget(self) -> None:
        self.llm.reset_prefix_cache()

    def generate(self, prompts: Tokens, count: int, sampling: dict[str, Any]) -> Tokens:
        from vllm import SamplingParams

        outputs = self.llm.generate(
            [{"prompt_token_ids": prompt} for prompt in prompts],
            SamplingParams(max_tokens=count, **sampling),
            use_tqdm=False,
        )
        return [list(output.outputs[0].token_ids) for output in outputs]


class Transformers:
    def __init__(self, model: str) -> None:
        import torch
        from transformers import AutoModelForCausalLM

        self.model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)

    def forget(self) -> None:
        pass  # It keeps nothing.

    def generate(self, prompts: Tokens, count: int, sampling: dict[str, Any]) -> Tokens:
        import torch

        ids = torch.tensor(prompts)
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        return self.model.generate(ids, **lengths)[:, ids.shape[1] :].tolist()


class LlamaCpp:
    """Through the C interface, which batches and adds no Python sampler."""

    def __init__(self, model: str, threads: int, flash_attention: bool) -> None:
        import llama_cpp

        self.c = c = llama_cpp
        c.llama_backend_init()
        params = c.llama_model_default_params()
        self.model = c.llama_model_load_from_file(model.encode(), params)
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

    def _fit(self, rows: int) -> None:
        if self.context is not None:
            if self.params.n_seq_max == rows:
                return
            self.c.llama_free(self.context)
        self.params.n_seq_max, self.params.n_ctx = rows, max(256 * rows, 2304)
        self.context = self.c.llama_init_from_model(self.model, self.params)

    def _decode(self, inputs: Tokens, end: int) -> None:
        """Run each row's tokens up to position `end`, with logits for the last."""
        batch, i = self.batch, 0
        for row, tokens in enumerate(inputs):
            for position, token in enumerate(tokens, end - len(tokens)):
                batch.token[i], batch.pos[i] = token, position
                batch.n_seq_id[i], batch.seq_id[i][0] = 1, row
                batch.logits[i], i = position == end - 1, i + 1
        batch.n_tokens = i
        if status := self.c.llama_decode(self.context, batch):
            raise RuntimeError(f"llama_decode returned {status}")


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
