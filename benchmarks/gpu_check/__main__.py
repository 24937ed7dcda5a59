"""Runs the GPU tests and benchmarks in stages. Without a GPU it rehearses them, small."""

import argparse
import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarks.gpu_check.models import SHAPES
from benchmarks.gpu_check.summary import summarise

FORMAT_VERSION = 1
TESTS = {
    "tests": [
        "tests/cuda/test_gpu.py",
        "tests/cuda/test_kernels.py",
        "tests/e2e/test_bursts.py",
        *("-k", "not spills and not test_modes and not (test_bursts and not async)"),
    ],
    "more-tests": ["tests/e2e/test_speculation.py", "tests/e2e/test_options.py"],
}
BENCHMARKS = [name + kind for name in SHAPES for kind in ("", "+ngram")]
OFFLINE = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
# The share of the time limit that a stage may take from those after it.
_LONGEST_STAGE = 0.4


def run_stage(stage: str, folder: Path, seconds: float) -> dict[str, Any]:
    """Each stage has its own processes, so that a crash or a hang ends only that one."""
    log, result = folder / f"{stage}.log", folder / f"{stage}.json"
    env = os.environ | OFFLINE
    if stage in TESTS:
        command = ["pytest", "-q", "--tb=short", *TESTS[stage]]
        env["VLLM_GPU_SYNC_CHECK"] = "error"
    else:
        command = ["benchmarks.gpu_check.stage", stage, str(result)]
    start = time.monotonic()
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", *command], env=env, stdout=output, stderr=output
        )
    try:
        status = "failed" if process.wait(seconds) else "passed"
    except subprocess.TimeoutExpired:
        status = "out of time"
    finally:
        if process.poll() is None:
            for child in psutil.Process(process.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    child.kill()
            process.kill()
            process.wait()
    outcome = {"status": status, "seconds": round(time.monotonic() - start)}
    if status == "passed" and stage in BENCHMARKS:
        document = json.loads(result.read_text())
        return outcome | {"summary": list(summarise(stage, document)), **document}
    lines = log.read_text(errors="replace").splitlines()
    if status == "passed":
        return outcome | {"summary": [line for line in lines if " passed" in line]}
    return outcome | {"summary": lines[-15:]}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    default = ["tests", *BENCHMARKS]
    parser.add_argument(
        "--only", nargs="+", choices=[*TESTS, *BENCHMARKS], default=default
    )
    parser.add_argument("--seconds", type=int, default=460, help="for all stages")
    parser.add_argument("--json", type=Path, default=Path("build/gpu-check.json"))
    args = parser.parse_args()
    (folder := args.json.with_suffix(".stages")).mkdir(parents=True, exist_ok=True)

    deadline = time.monotonic() + args.seconds
    stages: dict[str, dict[str, Any]] = {}
    for stage in args.only:
        left = deadline - time.monotonic()
        if stage != args.only[-1]:
            left = min(left, _LONGEST_STAGE * args.seconds)
        stages[stage] = outcome = run_stage(stage, folder, max(left, 0))
        print(f"{stage}: {outcome['status']} ({outcome['seconds']} s)")
        print(*(f"  {line}" for line in outcome["summary"]), sep="\n", flush=True)
        document = {"format_version": FORMAT_VERSION, "stages": stages}
        args.json.write_text(json.dumps(document, indent=2) + "\n")
    print(f"Saved {args.json}; the logs are in {folder}")
    if late := [name for name in stages if stages[name]["status"] == "out of time"]:
        print(f"To run the rest: --only {' '.join(late)}")
    return int(any(outcome["status"] != "passed" for outcome in stages.values()))


if __name__ == "__main__":
    sys.exit(main())
