"""One engine in a process of its own, since vLLM picks its platform once."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import psutil

T = TypeVar("T")
# An engine, and facts about it.
Started = tuple[Any, dict[str, Any]]


@dataclass(frozen=True)
class Mode:
    """A way of running the engine."""

    name: str
    env: Mapping[str, str]
    llm_kwargs: Mapping[str, Any]
    # vLLM's command-line flags, which outrank `llm_kwargs`.
    flags: Sequence[str] = ()


@dataclass(frozen=True)
class Workload:
    """Prompts are lists of token ids, or chat messages as strings."""

    name: str
    prompts: Sequence[Any]
    output_len: int
    sampling: Mapping[str, Any] = field(
        default_factory=lambda: {"temperature": 0, "ignore_eos": True}
    )
    batch_size: int | None = None  # By default all the prompts are one batch.


@dataclass(frozen=True)
class Run:
    seconds: float
    prefill_seconds: float  # Of the same prompts with one output token.
    tokens: list[list[int]]
    counters: dict[str, int]  # What the run added to `zero_stats`.
    batches: int = 1  # Of equal size, one after the other.

    @property
    def batch_size(self) -> float:
        return len(self.tokens) / self.batches

    @property
    def first_token_ms(self) -> float:
        """Until every request of a mean batch has its first token."""
        return 1e3 * self.prefill_seconds / self.batches

    @property
    def ms_per_token(self) -> float:
        """Decode time, over the tokens that a mean request gained in it."""
        decoded = sum(len(tokens) - 1 for tokens in self.tokens) / self.batch_size
        if not decoded:
            raise ValueError(
                "every answer ended at once, so there is no decoding to time"
            )
        return 1e3 * (self.seconds - self.prefill_seconds) / decoded


class EngineProcess:
    def __init__(
        self,
        mode: Mode,
        log: Path | None = None,
        start: Callable[[Mode], AbstractContextManager[Started]] | None = None,
        python: Path | str = sys.executable,
    ) -> None:
        """The engine is vLLM's, unless `start` makes another. `log` keeps its output."""
        self.mode = mode
        self._log = log.open("wb") if log else tempfile.NamedTemporaryFile()  # noqa: SIM115
        self._pipe, theirs = multiprocessing.Pipe()
        host, descriptor = Path(__file__).with_name("engine_host.py"), theirs.fileno()
        self._process = subprocess.Popen(
            [python, "-P", host, str(descriptor)],
            env=os.environ | dict(mode.env),
            stdout=self._log,
            stderr=self._log,
            pass_fds=[descriptor],
        )
        theirs.close()
        # The folders from which the new process imports the functions that it is sent.
        self._pipe.send([str(Path(__file__).parents[2]), sys.path[0]])
        self._pipe.send((start or _start_vllm, mode))

    @cached_property
    def facts(self) -> dict[str, Any]:
        """Waits until the engine is up."""
        return self._receive()

    def run(self, workload: Workload) -> Run:
        return self.call(_measure, workload)

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """Run `function(llm, *args)` in the engine's process."""
        _ = self.facts
        self._pipe.send((function, args))
        return self._receive()

    def resident_bytes(self) -> int:
        """Of the process and its engine, with shared pages counted once."""
        return sum(process.memory_full_info().pss for process in self._family())

    def close(self, patience: float = 60) -> None:
        family = self._family()
        with suppress(OSError):
            self._pipe.send(None)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(patience)
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._log.close()

    def _family(self) -> list[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            if self._process.poll() is None:
                parent = psutil.Process(self._process.pid)
                return [parent, *parent.children(recursive=True)]
        return []

    def _receive(self) -> Any:
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            lines = Path(self._log.name).read_text(errors="replace").splitlines()
            self.close()
            errors = [s for s in lines if "Error: " in s and "WARNING" not in s][:3]
            tail = "\n".join([*errors, "...", *lines[-8:]])
            raise RuntimeError(
                f"the engine for {self.mode.name!r} failed:\n{tail}"
            ) from None


@contextmanager
def _start_vllm(mode: Mode) -> Iterator[Started]:
    start = time.perf_counter()
    from vllm import LLM
    from vllm.platforms import current_platform

    from vllm_plugin_zero.cli.engine_flags import engine_args

    imported, kwargs = time.perf_counter(), dict(mode.llm_kwargs)
    if mode.flags:
        kwargs = vars(engine_args(mode.flags, {"disable_log_stats": True} | kwargs))
    llm = LLM(**kwargs)
    facts = {
        "device_type": current_platform.device_type,
        "device": current_platform.get_device_name(),
        "num_speculative_tokens": llm.llm_engine.vllm_config.num_speculative_tokens,
        "import_seconds": imported - start,
        "start_up_seconds": time.perf_counter() - imported,
    }
    yield llm, facts
    llm.llm_engine.engine_core.shutdown()


def _salted(batches: Sequence[Sequence[list[int]]]) -> list[Any]:
    """Keeps the prefix cache and shared drafts from serving a prompt that repeats."""
    run, seen = uuid.uuid4().hex, Counter[tuple[int, ...]]()

    def salted(prompt: list[int]) -> dict[str, Any]:
        seen[key := tuple(prompt)] += 1
        return {"prompt_token_ids": prompt, "cache_salt": f"{run}-{seen[key]}"}

    return [[salted(prompt) for prompt in batch] for batch in batches]


def _measure(llm: Any, workload: Workload) -> Run:
    from vllm import SamplingParams

    size = workload.batch_size or len(workload.prompts)
    batches = [
        workload.prompts[first : first + size]
        for first in range(0, len(workload.prompts), size)
    ]

    def generate(output_len: int) -> tuple[float, list[Any]]:
        params = SamplingParams(max_tokens=output_len, **workload.sampling)
        if isinstance(workload.prompts[0], str):
            call = llm.chat
            inputs = [[[{"role": "user", "content": p}] for p in b] for b in batches]
        else:
            call, inputs = llm.generate, _salted(batches)
        start = time.perf_counter()
        outputs = [out for batch in inputs for out in call(batch, params, use_tqdm=False)]
        return time.perf_counter() - start, outputs

    def counters() -> dict[str, int]:
        worker = llm.llm_engine.vllm_config.parallel_config.worker_cls
        if "vllm_plugin_zero" not in worker:
            return {}
        stats = llm.collective_rpc("zero_stats")[0]
        flat = {name: value for name, value in stats.items() if isinstance(value, int)}
        flat |= llm.collective_rpc("zero_device_times")[0]
        return flat | {f"fallback: {why}": n for why, n in stats["fallbacks"].items()}

    counters()  # Also waits out whatever the last run left in flight.
    prefill_seconds, _ = generate(1)
    before = counters()
    seconds, outputs = generate(workload.output_len)
    added = {name: value - before.get(name, 0) for name, value in counters().items()}
    tokens = [list(output.outputs[0].token_ids) for output in outputs]
    return Run(seconds, prefill_seconds, tokens, added, len(batches))
