"""Processes forked from one that has imported vLLM, which spares each some 20 seconds.

A test of how the product itself starts needs a process of its own instead.
"""

import multiprocessing
import os
import sys
from functools import partial

from benchmarks import server

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.preloaded"])


class ForkedCommand:
    """Runs the `vllm` command, with as much of `subprocess.Popen` as a server needs."""

    def __init__(self, arguments, env, log):
        self._process = CONTEXT.Process(target=_run, args=(arguments, env, log))
        self._process.start()
        self.pid, self.wait = self._process.pid, self._process.join
        self.terminate = self._process.terminate

    def poll(self):
        return self._process.exitcode


def _run(arguments, env, log):
    from vllm.entrypoints.cli.main import main

    os.setpgid(0, 0)
    os.environ.update(env, VLLM_WORKER_MULTIPROC_METHOD="fork")
    with open(log, "a") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    sys.argv = ["vllm", *arguments]
    main()


serve = partial(server.serve, launch=ForkedCommand)
