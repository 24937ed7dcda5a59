"""Adds a worker's notes to a step's output, whatever kind of step it was."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any, TypeVar

from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput

from vllm_plugin_zero.engine.messages import NotedOutput, Notes

Output = TypeVar("Output", bound=NotedOutput)


class AmendedOutput(AsyncModelRunnerOutput):
    """Passes a pending output through `amend` once it is ready."""

    def __init__(
        self,
        output: AsyncModelRunnerOutput,
        amend: Callable[[ModelRunnerOutput], ModelRunnerOutput],
    ) -> None:
        self._output, self._amend = output, amend

    def get_output(self) -> ModelRunnerOutput:
        return self._amend(self._output.get_output())

    def get_kv_connector_output(self) -> Any:
        return self._output.get_kv_connector_output()


def converted(output: ModelRunnerOutput, kind: type[Output]) -> Output:
    if isinstance(output, kind):
        return output
    return kind(**{field.name: getattr(output, field.name) for field in fields(output)})


def with_notes(output: Any, notes: Notes, on_ready: Callable[[], None]) -> Any:
    def amend(output: ModelRunnerOutput) -> NotedOutput:
        on_ready()
        noted = converted(output, NotedOutput)
        noted.notes = notes
        return noted

    if not any(notes):
        return output
    if isinstance(output, AsyncModelRunnerOutput):
        return AmendedOutput(output, amend)
    return amend(output)
