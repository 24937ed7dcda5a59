"""vLLM's scheduler, with public hooks for the private ones that we need."""

from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request


class BaseScheduler(Scheduler):
    """A subclass overrides the public methods, and calls them for vLLM's own work."""

    def complete_step(self, step: SchedulerOutput) -> None:
        """The last chance to add blocks to a step, before a KV connector reads it."""

    def advance_requests(self, step: SchedulerOutput) -> None:
        """Count a step's tokens as computed, once the step is complete."""
        super()._update_after_schedule(step)

    def append_unchecked(self, request: Request, tokens: list[int]) -> bool:
        """Append `tokens` and return True, unless one of them may end the request."""
        return False

    def request_ended(self, request: Request) -> None:
        """Called once for each request, before a KV connector reads its counts."""

    def take_blocks_to_zero(self) -> list[int]:
        """The blocks allocated since the last call, if the cache needs them zeroed."""
        return self._get_new_block_ids_to_zero() or []

    def _update_after_schedule(self, scheduler_output: SchedulerOutput) -> None:
        if self.connector is None:
            self.complete_step(scheduler_output)
        self.advance_requests(scheduler_output)

    def _build_kv_connector_meta(
        self, connector: Any, scheduler_output: SchedulerOutput
    ) -> Any:
        self.complete_step(scheduler_output)
        return super()._build_kv_connector_meta(connector, scheduler_output)

    def _update_request_with_output(
        self, request: Request, new_token_ids: list[int], is_stale: bool = False
    ) -> tuple[list[int], bool]:
        tokens = new_token_ids
        if (
            len(tokens) > 1
            and not is_stale
            and self.append_unchecked(request, tokens[:-1])
        ):
            return tokens, super()._update_request_with_output(request, tokens[-1:])[1]
        return super()._update_request_with_output(request, tokens, is_stale)

    def _connector_finished(self, request: Request) -> Any:
        self.request_ended(request)
        return super()._connector_finished(request)
