"""Starts `engines.py` under a peer's Python, and times workloads on it."""

import json
import os
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil

from vllm_plugin_zero.cli.engine_process import Run, Workload


class Peer:
    def __init__(
        self,
        python: Path | str,
        kind: str,
        model: Path | str,
        options: Mapping[str, Any],
        env: Mapping[str, str],
        log: Path,
    ) -> None:
        self._log = log
        ours, theirs = os.pipe()
        script = Path(__file__).with_name("engines.py")
        with log.open("w") as output:
            self._process = subprocess.Popen(
                [python, script, kind, model, json.dumps(options), str(theirs)],
                env=os.environ | dict(env),
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                pass_fds=[theirs],
                text=True,
            )
        os.close(theirs)
        self._replies = os.fdopen(ours)
        self._receive()

    def run(self, workload: Workload) -> Run:
        """With one output token this times the prompt's tokens, else the output's."""
        first = self._generate(workload, 1, cold=workload.output_len == 1)
        if workload.output_len == 1:
            pairs = zip(workload.prompts, first["tokens"], strict=True)
            return Run(first["seconds"], 0.0, [a + b for a, b in pairs], {})
        whole = self._generate(workload, workload.output_len, cold=False)
        return Run(whole["seconds"], first["seconds"], whole["tokens"], {})

    def warm_up(self, workload: Workload) -> None:
        """Compile what the workload needs, and cache its prompts."""
        self._generate(workload, min(workload.output_len, 4), cold=False)

    def resident_bytes(self) -> int:
        parent = psutil.Process(self._process.pid)
        family = [parent, *parent.children(recursive=True)]
        return sum(process.memory_full_info().pss for process in family)

    def close(self) -> None:
        self._process.communicate(timeout=60)
        self._replies.close()

    def _generate(self, workload: Workload, count: int, cold: bool) -> dict[str, Any]:
        call = {"prompts": workload.prompts, "sampling": workload.sampling}
        line = json.dumps(call | {"count": count, "cold": cold})
        print(line, file=self._process.stdin, flush=True)
        return self._receive()

    def _receive(self) -> dict[str, Any]:
        if not (line := self._replies.readline()):
            raise RuntimeError(f"an engine failed; see {self._log}")
        return json.loads(line)
