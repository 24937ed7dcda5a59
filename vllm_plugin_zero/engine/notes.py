"""Adds a worker's notes to a step's output, whatever kind of step it was."""

from dataclasses import fields
from typing import Any

from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput

from vllm_plugin_zero.engine.messages import NotedOutput, Notes


class _PendingOutput(AsyncModelRunnerOutput):
    def __init__(self, output: AsyncModelRunnerOutput, notes: Notes) -> None:
        self._output, self._notes = output, notes

    def get_output(self) -> ModelRunnerOutput:
        return with_notes(self._output.get_output(), self._notes)

    def get_kv_connector_output(self) -> Any:
        return self._output.get_kv_connector_output()


def with_notes(output: Any, notes: Notes) -> Any:
    if not any(notes):
        return output
    if isinstance(output, AsyncModelRunnerOutput):
        return _PendingOutput(output, notes)
    if not isinstance(output, NotedOutput):
        output = NotedOutput(**{f.name: getattr(output, f.name) for f in fields(output)})
    output.notes = notes
    return output
