"""Times workloads on one of `engines.py`'s engines, under that engine's Python."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchmarks.peers import engines
from vllm_plugin_zero.cli.engine_process import EngineProcess, Mode, Run, Workload


class Peer(EngineProcess):
    def __init__(
        self,
        python: Path | str,
        kind: str,
        model: Path | str,
        options: Mapping[str, Any],
        env: Mapping[str, str],
        log: Path,
    ) -> None:
        mode = Mode(kind, env, {"model": str(model), **options})
        super().__init__(mode, log, engines.start, python)
        _ = self.facts

    def run(self, workload: Workload) -> Run:
        """With one output token this times the prompt's tokens, else the output's."""
        cold = workload.output_len == 1
        first_seconds, first = self.call(engines.timed, workload, 1, cold)
        if cold:
            pairs = zip(workload.prompts, first, strict=True)
            return Run(first_seconds, 0.0, [a + b for a, b in pairs], {})
        seconds, tokens = self.call(engines.timed, workload, workload.output_len, False)
        if first_seconds > seconds / 2:  # Perhaps disturbed, and it is to be subtracted.
            again, _ = self.call(engines.timed, workload, 1, False)
            first_seconds = min(first_seconds, again)
        return Run(seconds, first_seconds, tokens, {})

    def warm_up(self, workload: Workload) -> None:
        """Compile what the workload needs, and cache its prompts."""
        self.call(engines.timed, workload, min(workload.output_len, 4), False)

    def take_turn(self, workload: Workload, turn: int) -> Any:
        return self.run(workload) if turn else self.warm_up(workload)
