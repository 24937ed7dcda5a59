"""`vllm serve` on loopback, as a user starts it."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

# The environment that puts a server behind each of vLLM's frontends.
FRONTENDS = {
    "python": {"VLLM_USE_RUST_FRONTEND": "0"},
    "rust": {"VLLM_USE_RUST_FRONTEND": "1"},
}


class Server:
    def __init__(self, model: str, pid: int, port: int, log: Path, rust: bool) -> None:
        self.model, self.pid, self.log, self.rust = model, pid, log, rust
        self.url = f"http://127.0.0.1:{port}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="-", max_retries=0)

    def fetch(self, path: str, post: bytes | None = None) -> str:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self.url + path, post, headers)
        with urllib.request.urlopen(request, timeout=60) as response:
            return response.read().decode()

    def greedy(self, prompts: list[list[int]], max_tokens: int) -> list[list[int]]:
        body = {"prompt": prompts, "max_tokens": max_tokens, "temperature": 0}
        body |= {"ignore_eos": True, "return_token_ids": True}
        reply = json.loads(self.fetch("/v1/completions", json.dumps(body).encode()))
        return [choice["token_ids"] for choice in reply["choices"]]

    def stats(self) -> dict[str, Any]:
        reply = self.fetch("/collective_rpc", b'{"method": "zero_stats"}')
        return json.loads(reply)["results"][0]

    def metric(self, name: str, **labels: str) -> float:
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.fetch("/metrics"))
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def is_ready(self) -> bool:
        try:
            with urllib.request.urlopen(f"{self.url}/health", timeout=2):
                return True
        except OSError:
            return False

    def processes(self) -> list[psutil.Process]:
        parent = psutil.Process(self.pid)
        return [parent, *parent.children(recursive=True)]


def run_vllm(arguments: list[str], env: dict[str, str], log: Path) -> Any:
    command = [str(Path(sys.executable).with_name("vllm")), *arguments]
    with log.open("a") as output:
        return subprocess.Popen(
            command, env=env, stdout=output, stderr=output, process_group=0
        )


@contextmanager
def serve(
    model: str, folder: Path, *arguments: str, launch: Any = run_vllm, **env: str
) -> Iterator[Server]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    log = folder / f"server-{port}.log"
    # Development mode opens the route that `stats` uses.
    fixed = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "VLLM_SERVER_DEV_MODE": "1"}
    command = ["serve", model, *arguments, "--host", "127.0.0.1", "--port", str(port)]
    log.write_text("")
    env = os.environ | fixed | env
    process = launch(command, env, log)
    rust = env.get("VLLM_USE_RUST_FRONTEND") == "1"
    server = Server(model, process.pid, port, log, rust)
    deadline = time.monotonic() + 400
    try:
        while not server.is_ready():
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the server did not start:\n{log.read_text()}")
            time.sleep(0.3)
        yield server
    finally:
        with suppress(psutil.NoSuchProcess):
            family = server.processes()
            process.terminate()
            for straggler in psutil.wait_procs(family, timeout=30)[1]:
                straggler.kill()
        process.wait()
