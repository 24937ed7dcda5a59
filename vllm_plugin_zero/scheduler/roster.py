"""What the planner knows of each request beyond vLLM's own state."""

from collections.abc import Container

from vllm.sampling_params import SamplingType
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from vllm_plugin_zero.engine.messages import PROCESSED, Notes, Reasoning


class Roster:
    """All by request id."""

    def __init__(self) -> None:
        self.stock_only: dict[str, str] = {}  # With the reason.
        self.seeded: set[str] = set()  # From their first step on.
        self.guided: set[str] = set()  # Those with a grammar, likewise.
        self.preparing: set[str] = set()  # A worker is still compiling their grammar.
        # A structured request's state on arrival: a worker follows it from token one.
        self._reasoning: dict[str, Reasoning] = {}

    def __len__(self) -> int:
        others = self.stock_only, self.guided, self.preparing, self._reasoning
        return len(self.seeded.union(*others))

    def add(self, request: Request, blocker: str | None) -> None:
        if blocker is not None:
            self.stock_only[request.request_id] = blocker
        if (structure := request.structured_output_request) is not None:
            self._reasoning[request.request_id] = {
                "reasoning_ended": structure.reasoning_ended,
                "reasoning_parser_kwargs": structure.reasoning_parser_kwargs,
            }

    def admit(self, step: SchedulerOutput) -> dict[str, Reasoning]:
        """Returns the step's new requests whose grammar a worker must compile."""
        structured = {}
        for request in step.scheduled_new_reqs:
            name, params = request.req_id, request.sampling_params
            if params and params.sampling_type == SamplingType.RANDOM_SEED:
                self.seeded.add(name)
            if name in self._reasoning:
                structured[name] = self._reasoning[name]
        self.guided.update(structured)
        self.preparing.update(structured)
        return structured

    def read(self, notes: Notes, present: Container[str]) -> None:
        self.preparing.difference_update(notes.prepared)
        for name in notes.unprocessed:
            if self.stock_only.get(name) == PROCESSED:
                del self.stock_only[name]
        self.stock_only |= {n: why for n, why in notes.declined.items() if n in present}

    def forget(self, request_id: str) -> None:
        self.stock_only.pop(request_id, None)
        self.seeded.discard(request_id)
        self.guided.discard(request_id)
        self.preparing.discard(request_id)
        self._reasoning.pop(request_id, None)
