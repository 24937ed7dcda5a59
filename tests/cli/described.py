"""Asks the doctor about a card that is not here, in a process of its own.

vLLM chooses its platform once. So one process answers all questions about a card.
"""

import io
import json
import subprocess
import sys
from contextlib import redirect_stdout


def ask(card, commands):
    """For each command's words, what the doctor prints and the model's `Shape`."""
    arguments = sys.executable, "-m", __name__, card, json.dumps(commands)
    result = subprocess.run(arguments, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    return json.loads(result.stdout.splitlines()[-1])


if __name__ == "__main__":
    from unittest.mock import patch

    from vllm_plugin_zero.cli import estimate, main, verdict

    verdict.prepare(sys.argv[1].lower())
    from vllm_plugin_zero.upstream.registry import generating_architectures

    generating_architectures()  # Spares a process for each.
    answers = []
    for words in json.loads(sys.argv[2]):
        with (
            redirect_stdout(io.StringIO()) as printed,
            patch.object(estimate, "report", wraps=estimate.report) as report,
        ):
            assert main(["doctor", "--device", sys.argv[1], *words]) == 0
        answers.append((printed.getvalue(), report.called and report.call_args.args[0]))
    print(json.dumps(answers))
