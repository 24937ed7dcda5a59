"""`vllm serve` on loopback, as a user starts it."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families


class Server:
    def __init__(self, model, process, port, log):
        self.model, self.process, self.log = model, process, log
        self.url = f"http://127.0.0.1:{port}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="-", max_retries=0)

    def fetch(self, path, post=None):
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self.url + path, post, headers)
        with urllib.request.urlopen(request, timeout=60) as response:
            return response.read().decode()

    def stats(self):
        reply = self.fetch("/collective_rpc", b'{"method": "zero_stats"}')
        return json.loads(reply)["results"][0]

    def metric(self, name, **labels):
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.fetch("/metrics"))
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )


@contextmanager
def serve(model, folder, *arguments, **env):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    log = folder / "server.log"
    # Development mode opens the route that `stats` uses.
    env = (
        os.environ
        | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "VLLM_SERVER_DEV_MODE": "1"}
        | env
    )
    command = [Path(sys.executable).with_name("vllm"), "serve", model, *arguments]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    with log.open("w") as output:
        process = subprocess.Popen(
            command, env=env, stdout=output, stderr=output, cwd=folder
        )
    try:
        server, deadline = Server(model, process, port, log), time.monotonic() + 400
        while "Application startup complete" not in log.read_text():
            assert process.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.3)
        yield server
    finally:
        if process.poll() is None:
            family = [
                parent := psutil.Process(process.pid),
                *parent.children(recursive=True),
            ]
            process.terminate()
            for straggler in psutil.wait_procs(family, timeout=30)[1]:
                straggler.kill()
