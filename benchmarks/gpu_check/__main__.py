"""Runs the GPU tests and benchmarks in stages, the most telling first."""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
import traceback
from contextlib import closing, suppress
from pathlib import Path
from typing import NoReturn

import psutil
import torch

from benchmarks.gpu_check.engines import Engines
from benchmarks.gpu_check.stages import FIRST, STAGES, Outcome

FORMAT_VERSION = 1
TESTS = {
    "draft-head": ["tests/cuda/test_draft_head.py"],
    "tests": ["tests/cuda/test_gpu.py", "tests/cuda/test_kernels.py", "-m", "gpu"],
    "families": [
        "tests/families/test_families.py",
        "-k",
        "Qwen3.5 or Qwen3-VL or Qwen3-MoE",
    ],
    "more-tests": [
        "tests/cuda/test_engines.py",
        "tests/cuda/test_server.py",
        "tests/e2e/test_drafters.py",
        "tests/e2e/test_features.py",
        "tests/families",
        "tests/stages",
        "-m",
        "gpu",
    ],
}
DEFAULT = [
    "tokens",
    "widths",
    "first-token",
    FIRST,
    "clients",
    f"{FIRST}+eagle3",
    "profile",
    "draft-head",
    "tests",
    "families",
]
ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    # With some versions of torch, importing vLLM starts CUDA, which a fork cannot use.
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
}
# The share of the time limit that a stage may take from those after it.
_LONGEST_STAGE = 0.5


class OutOfTime(BaseException):
    pass


def _ring(*signal_and_frame: object) -> NoReturn:
    raise OutOfTime


def run_tests(stage: str, log: Path) -> Outcome:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *TESTS[stage]]
    env = os.environ | {"VLLM_GPU_SYNC_CHECK": "error"}
    with log.open("w") as output:
        process = subprocess.Popen(command, env=env, stdout=output, stderr=output)
    try:
        failed = process.wait()
    finally:
        if process.poll() is None:
            for child in psutil.Process(process.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    child.kill()
            process.kill()
            process.wait()
    lines = log.read_text(errors="replace").splitlines()
    if failed:
        return {"status": "failed", "summary": lines[-15:]}
    return {
        "summary": [line for line in lines if " passed" in line or " skipped" in line]
    }


def run_stage(stage: str, engines: Engines, seconds: float) -> Outcome:
    """Engines and tests have their own processes, so a crash or hang ends one stage."""
    start = time.monotonic()
    previous = signal.signal(signal.SIGALRM, _ring)
    try:
        signal.setitimer(signal.ITIMER_REAL, max(seconds, 1e-3))
        if stage in TESTS:
            engines.close()  # The tests size their caches by the free memory.
            outcome = run_tests(stage, engines.folder / f"{stage}.log")
        else:
            outcome = STAGES[stage](engines)
    except (OutOfTime, Exception) as error:
        signal.setitimer(signal.ITIMER_REAL, 0)
        late = isinstance(error, OutOfTime)
        cause = [] if late else traceback.format_exc().splitlines()[-15:]
        outcome = {"status": "out of time" if late else "failed", "summary": cause}
        engines.close(patience=0)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    return {"status": "passed", "seconds": round(time.monotonic() - start)} | outcome


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*STAGES, *TESTS], default=DEFAULT)
    parser.add_argument("--seconds", type=int, default=540, help="for all stages")
    parser.add_argument("--json", type=Path, default=Path("build/gpu-check.json"))
    parser.add_argument("--tiny", action="store_true", help="rehearse, as without a GPU")
    args = parser.parse_args()
    (folder := args.json.with_suffix(".stages")).mkdir(parents=True, exist_ok=True)
    os.environ.update(ENVIRONMENT)

    deadline = time.monotonic() + args.seconds
    stages: dict[str, Outcome] = {}
    with closing(Engines(folder, args.tiny or not torch.cuda.is_available())) as engines:
        for stage in args.only:
            left = deadline - time.monotonic()
            if stage != args.only[-1]:
                left = min(left, _LONGEST_STAGE * args.seconds)
            stages[stage] = outcome = run_stage(stage, engines, left)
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
