"""Commands and engines in processes from the fork server, which has imported vLLM."""

import os
import runpy
import sys
from importlib.metadata import entry_points
from multiprocessing.connection import Connection
from tempfile import NamedTemporaryFile

from tests.forks import CONTEXT


def run(*command, **env):
    """Returns the exit status of an installed script, and all that it printed."""
    with NamedTemporaryFile("r") as log:
        process = CONTEXT.Process(target=_script, args=(command, env, log.name))
        process.start()
        process.join()
        return process.exitcode, log.read()


def _script(command, env, log):
    _set_up(command, env, log)
    [script] = entry_points(group="console_scripts", name=command[0])
    try:
        sys.exit(script.load()())
    except Exception:  # As the interpreter does, and a forked process does not.
        sys.excepthook(*sys.exc_info())
        sys.exit(1)


class ForkedHost:
    """Stands for the `subprocess.Popen` with which an `EngineProcess` starts its host."""

    def __init__(self, command, env, stdout, stderr, pass_fds):
        with Connection(os.dup(*pass_fds)) as pipe:
            arguments = command[-2], pipe, env, stdout.name
            self._process = CONTEXT.Process(target=_host, args=arguments)
            self._process.start()
        self.pid, self.wait = self._process.pid, self._process.join

    def poll(self):
        return self._process.exitcode


def _host(script, pipe, env, log):
    _set_up([script, os.dup(pipe.fileno())], env, log)
    runpy.run_path(str(script), run_name="__main__")


def _set_up(command, env, log):
    sys.argv = [*map(str, command)]
    os.environ.update(env)
    with open(log, "a") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
