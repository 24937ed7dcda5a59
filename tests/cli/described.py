"""Runs `vllm-zero` for a card that is not here, in a process of its own.

vLLM chooses its platform once, and the fork server's is this machine's. So one fresh
process answers all questions about a card.
"""

import io
import json
import subprocess
import sys
from contextlib import redirect_stdout


def ask(card, commands):
    """For each command's words, its exit status and what it printed."""
    arguments = sys.executable, "-m", __name__, card, json.dumps(commands)
    result = subprocess.run(arguments, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    return json.loads(result.stdout.splitlines()[-1])


if __name__ == "__main__":
    from vllm_plugin_zero.cli import main, verdict

    verdict.prepare(sys.argv[1].lower())
    from vllm_plugin_zero.upstream.registry import generating_architectures

    generating_architectures()  # Spares a process for each.
    answers = []
    for command, *words in json.loads(sys.argv[2]):
        with redirect_stdout(io.StringIO()) as printed:
            status = main([command, "--device", sys.argv[1], *words])
        answers.append((status, printed.getvalue()))
    print(json.dumps(answers))
