"""The check's engines. Each starts once, and stays up while the device has room."""

from pathlib import Path
from typing import Any

import torch

from benchmarks import common
from benchmarks.gpu_check.models import save_config, save_drafter, state_bytes
from vllm_plugin_zero.cli.engine_process import EngineProcess, Mode
from vllm_plugin_zero.cli.harness import PLAIN_BURSTS

# Stock vLLM's own remedies for a slow host.
DEEP_QUEUE = {"async_scheduling_depth": 4, "stream_interval": 16}
_TOKENS_PER_REQUEST = 256
# For an engine's CUDA context, activations and graphs.
_HEADROOM = 7 << 30


class Engines:
    """An engine is named by a model, such as "Qwen3-0.6B+ngram", and a mode."""

    def __init__(self, folder: Path, tiny: bool) -> None:
        self.folder, self.tiny, self.gpu = folder, tiny, torch.cuda.is_available()
        self.batches = [1, 4] if tiny else [1, 8, 64, 256]
        self._running: dict[tuple[str, str], EngineProcess] = {}

    def config(self, model: str) -> Any:
        shape = model.partition("+")[0]
        return save_config(shape, self.folder / shape, self.tiny)

    def at_once(self, model: str) -> int:
        """How many of the model's engines the device holds."""
        return max(int(0.95 / self._share(model)), 1) if self.gpu else 4

    def get(self, model: str, mode: str) -> EngineProcess:
        key = model, mode
        if key not in self._running:
            self._start(model, mode)
        self._running[key] = self._running.pop(key)  # The least recently used is first.
        return self._running[key]

    def close(self, patience: float = 20) -> None:
        while self._running:
            self._running.popitem()[1].close(patience)

    def _share(self, model: str) -> float:
        head, layers = common.weight_counts(config := self.config(model))
        kv = self.batches[-1] * _TOKENS_PER_REQUEST * common.kv_bytes_per_token(config)
        states = self.batches[-1] * state_bytes(config)
        needed = 2 * (2 * head + layers) + kv + states + _HEADROOM
        return min(needed / torch.cuda.mem_get_info()[1], 0.9)

    def _start(self, model: str, mode: str) -> None:
        """One at a time: vLLM sizes its cache by the free memory, and caches compiles."""
        (shape, _, drafter), config = model.partition("+"), self.config(model)
        kwargs: dict[str, Any] = {
            "model": str(self.folder / shape),
            "load_format": "dummy",
            "skip_tokenizer_init": True,
            "enable_prefix_caching": False,
            "max_model_len": 512 if self.tiny else 2048,
            "max_num_seqs": self.batches[-1],
            "worker_extension_cls": "benchmarks.gpu_check.probe.Probe",
        }
        if self.tiny:
            kwargs["max_num_batched_tokens"] = 64
        if mode == "on, every width":
            kwargs["scheduler_cls"] = "benchmarks.gpu_check.probe.EveryWidth"
        if drafter == "lora":
            kwargs["enable_lora"] = True
        elif drafter:
            folder = self.folder / model
            kwargs["speculative_config"] = save_drafter(drafter, config, folder)
        if self.gpu:
            kwargs["gpu_memory_utilization"] = share = self._share(model)
            while share + sum(self._share(name) for name, _ in self._running) > 0.95:
                self._running.pop(next(iter(self._running))).close()
        switch = {"VLLM_ZERO_OVERHEAD": str(int(mode.startswith("on")))}
        # The mode that is timed, with random weights.
        if mode == "on" and "speculative_config" not in kwargs:
            switch |= PLAIN_BURSTS
        switch["VLLM_BATCH_INVARIANT"] = str(int(mode.endswith("invariant")))
        options = DEEP_QUEUE if mode == "deep queue" else {}
        free = torch.cuda.mem_get_info()[0] if self.gpu else 0
        # Listed at once, so that it is ended if its start-up runs out of time.
        self._running[model, mode] = engine = EngineProcess(
            Mode(mode, switch, kwargs | options), self.folder / f"{model} {mode}.log"
        )
        engine.call(common.rpc, "randomise_weights")
        if self.gpu:
            tokens = engine.call(common.rpc, "kv_cache_tokens")
            taken = free - torch.cuda.mem_get_info()[0]
            engine.facts["device_bytes"] = taken - tokens * common.kv_bytes_per_token(
                config
            )
