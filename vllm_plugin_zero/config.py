"""The switches, and `ZeroConfig`, with which a script starts or describes an engine."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import InitVar, dataclass, field, replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# Environment variable -> field of Switches.
SWITCH_VARIABLES = {
    "VLLM_ZERO_OVERHEAD": "overhead",
    "VLLM_ZERO_NO_THREAD": "no_thread",
    "VLLM_ZERO_MAX_ROUNDS": "max_rounds",
    "VLLM_ZERO_BURST_MS": "burst_ms",
    "VLLM_ZERO_STOCK_DRAFTS": "stock_drafts",
    "VLLM_ZERO_SHARED_DRAFTS": "shared_drafts",
    "VLLM_LATENCY_DEBUG": "latency_debug",
    "VLLM_LATENCY_DEBUG_NO_DEVICE": "latency_debug_no_device",
}
_NAMED_AS_IN_VLLM = (
    *("model", "max_num_batched_tokens", "max_num_seqs", "max_model_len"),
    *("gpu_memory_utilization", "tensor_parallel_size", "enforce_eager"),
)
_MOST_ROUNDS = 256
# Where bursts last only as long as the host's turn, the limits are mere safeguards.
_GAP_FILLING_DEFAULTS = {"burst_ms": 250.0, "max_rounds": 64}
# On a CPU the host's work for a burst, about 2 ms, takes the cores from the model.
# Whole rounds fill at least half of this budget, which keeps that work under a tenth.
_SHARED_CORES_DEFAULTS = {"burst_ms": 40.0}
_BOOLEANS = dict.fromkeys(["1", "true", "yes", "on"], True)
_BOOLEANS |= dict.fromkeys(["0", "false", "no", "off"], False)


def _require(ok: bool, name: str, value: object, allowed: str) -> None:
    if not ok:
        raise ValueError(f"{name}={value!r} is not valid: it must be {allowed}")


def _require_int(name: str, value: object, low: int, high: float = math.inf) -> None:
    allowed = f"from {low} to {high}" if high < math.inf else f"of at least {low}"
    ok = type(value) is int and low <= value <= high
    _require(ok, name, value, f"an integer {allowed}")


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


@dataclass(frozen=True)
class Switches:
    """The plugin's environment variables, parsed."""

    overhead: bool = False
    no_thread: bool = False
    max_rounds: int = 16
    burst_ms: float = 10.0
    latency_debug: bool = False
    latency_debug_no_device: bool = False
    stock_drafts: bool = False
    shared_drafts: bool = False

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            self._check(name, value, label=name)

    @property
    def records_metrics(self) -> bool:
        return self.latency_debug or self.latency_debug_no_device

    @classmethod
    def from_env(
        cls, environ: Mapping[str, str] = os.environ, **defaults: Any
    ) -> Switches:
        values = defaults
        for variable, name in SWITCH_VARIABLES.items():
            if text := environ.get(variable, "").strip():
                kind, values[name] = type(getattr(cls, name)), text
                with suppress(KeyError, ValueError):  # The check rejects what is left.
                    values[name] = _BOOLEANS[text.lower()] if kind is bool else kind(text)
                cls._check(name, values[name], label=variable)
        return cls(**values)

    @staticmethod
    def _check(name: str, value: Any, label: str) -> None:
        if name == "max_rounds":
            _require_int(label, value, 1, _MOST_ROUNDS)
        elif name == "burst_ms":
            ok = _is_number(value) and 0 <= value < math.inf
            _require(ok, label, value, "a finite number of at least 0")
        else:
            allowed = "a boolean (1/0, true/false, yes/no, on/off)"
            _require(isinstance(value, bool), label, value, allowed)


def steps_block_host() -> bool:
    """A platform's trait: whether the engine's own thread computes a stock step."""
    from vllm.platforms import current_platform  # vLLM imports this module first.

    return getattr(type(current_platform), "steps_block_host", False)


def hides_host(config: VllmConfig) -> bool:
    """Whether the host can work on one step while the device runs another."""
    return not steps_block_host() and bool(config.scheduler_config.async_scheduling)


def engine_switches(config: VllmConfig) -> Switches:
    """The switches, with the defaults that suit an engine's device and scheduling."""
    switches = Switches.from_env()
    if config.parallel_config.distributed_executor_backend == "external_launcher":
        # Each rank has its own scheduler, and their clocks would choose differently.
        return replace(switches, burst_ms=0)
    if steps_block_host():
        return Switches.from_env(os.environ, **_SHARED_CORES_DEFAULTS)
    if hides_host(config) and switches.burst_ms:
        return Switches.from_env(os.environ, **_GAP_FILLING_DEFAULTS)
    return switches


def is_zero_no_thread() -> bool:
    """Whether bursts are waited for and unpacked inline, with no helper thread."""
    switches = Switches.from_env()
    return switches.overhead and switches.no_thread


@dataclass
class ZeroConfig:
    """Validated engine limits.

    `ZeroConfig(model)` reads the model's own configuration, and `llm_kwargs`
    then starts a matching engine. `from_vllm_config` describes a running one.
    """

    model: str
    max_num_batched_tokens: int = 16384
    max_num_seqs: int = 512
    max_model_len: int = 4096
    gpu_memory_utilization: float = 0.9
    tensor_parallel_size: int = 1
    enforce_eager: bool = False
    hf_config: Any = field(default=None, repr=False)
    eos: int = -1
    kvcache_block_size: int = 16
    num_kvcache_blocks: int = -1
    switches: Switches = field(default_factory=Switches.from_env)
    _clamp: InitVar[bool] = True

    def __post_init__(self, _clamp: bool) -> None:
        if isinstance(self.model, os.PathLike):
            self.model = os.fspath(self.model)
        self._validate()
        if self.hf_config is None:
            self.hf_config = _load_hf_config(self.model)
        text_config = self.hf_config.get_text_config()
        limit = getattr(text_config, "max_position_embeddings", None)
        if _clamp and limit:
            self.max_model_len = min(self.max_model_len, limit)
        if self.eos == -1:
            eos = getattr(text_config, "eos_token_id", None)
            self.eos = eos if isinstance(eos, int) else next(iter(eos or ()), -1)

    @classmethod
    def from_vllm_config(cls, config: VllmConfig) -> ZeroConfig:
        model, cache = config.model_config, config.cache_config
        return cls(
            model=model.model,
            max_num_batched_tokens=config.scheduler_config.max_num_batched_tokens,
            max_num_seqs=config.scheduler_config.max_num_seqs,
            max_model_len=model.max_model_len,
            gpu_memory_utilization=cache.resolved_gpu_memory_utilization,
            tensor_parallel_size=config.parallel_config.tensor_parallel_size,
            enforce_eager=model.enforce_eager,
            hf_config=model.hf_config,
            kvcache_block_size=cache.block_size,
            num_kvcache_blocks=cache.num_gpu_blocks or -1,
            switches=engine_switches(config),
            # vLLM has settled the length, which RoPE scaling may have stretched.
            _clamp=False,
        )

    def llm_kwargs(self) -> dict[str, Any]:
        """Arguments for `vllm.LLM`. The switches travel in the environment."""
        kwargs = {name: getattr(self, name) for name in _NAMED_AS_IN_VLLM}
        kwargs["block_size"] = self.kvcache_block_size
        if self.num_kvcache_blocks != -1:
            kwargs["num_gpu_blocks_override"] = self.num_kvcache_blocks
        return kwargs

    def _validate(self) -> None:
        named = isinstance(self.model, str) and bool(self.model.strip())
        _require(named, "model", self.model, "a model folder or hub name")
        for name in (
            "max_num_seqs",
            "max_model_len",
            "tensor_parallel_size",
            "kvcache_block_size",
        ):
            _require_int(name, getattr(self, name), 1)
        # Each running request needs one token of the step's budget.
        _require_int(
            "max_num_batched_tokens", self.max_num_batched_tokens, self.max_num_seqs
        )
        _require_int("eos", self.eos, -1)
        share = self.gpu_memory_utilization
        ok = _is_number(share) and 0 < share <= 1
        _require(ok, "gpu_memory_utilization", share, "above 0 and at most 1")
        blocks = self.num_kvcache_blocks
        ok = type(blocks) is int and (blocks == -1 or blocks > 0)
        _require(ok, "num_kvcache_blocks", blocks, "-1 or an integer of at least 1")
        eager = self.enforce_eager
        _require(isinstance(eager, bool), "enforce_eager", eager, "True or False")
        ok = isinstance(self.switches, Switches)
        _require(ok, "switches", self.switches, "a Switches")


def _load_hf_config(model: str) -> Any:
    from transformers import AutoConfig

    try:
        return AutoConfig.from_pretrained(model, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"model={model!r} is not valid: it must be a model folder or hub name "
            f"whose config.json transformers can read ({error})"
        ) from error
