"""A step's output, in the form in which vLLM takes it."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from vllm.v1.outputs import (
    AsyncModelRunnerOutput,
    KVConnectorOutput,
    ModelRunnerOutput,
)

from vllm_plugin_zero.engine.messages import ZeroOutput
from vllm_plugin_zero.executor.burst import Burst, BurstResult

Amend = Callable[[ModelRunnerOutput], ModelRunnerOutput]


class _AmendedOutput(AsyncModelRunnerOutput):
    def __init__(self, output: AsyncModelRunnerOutput, amend: Amend) -> None:
        self._output, self._amend = output, amend

    def get_output(self) -> ModelRunnerOutput:
        return self._amend(self._output.get_output())

    def get_kv_connector_output(self) -> Any:
        return self._output.get_kv_connector_output()


def amended(output: Any, amend: Amend) -> Any:
    """Pass an output through `amend`, now or once it is ready."""
    if isinstance(output, AsyncModelRunnerOutput):
        return _AmendedOutput(output, amend)
    return amend(output)


def as_ours(output: ModelRunnerOutput) -> ZeroOutput:
    if isinstance(output, ZeroOutput):
        return output
    return ZeroOutput(**{f.name: getattr(output, f.name) for f in fields(output)})


@dataclass
class PendingBurstOutput(AsyncModelRunnerOutput):
    request_ids: list[str]
    burst: Burst
    experts: Any = None  # vLLM's `PendingAuxOutput`, if it awaits routed experts.
    transfers: KVConnectorOutput | None = None
    # Adds the KV transfers that end while the burst runs.
    take_transfers: Callable[[ModelRunnerOutput], None] | None = None

    def get_output(self) -> ZeroOutput:
        result = self.burst.result()
        output = ZeroOutput(
            req_ids=self.request_ids,
            sampled_token_ids=[update.tokens for update in result.updates],
            logprobs=result.logprobs,
            sampling_masks=result.sampling_masks,
            kv_connector_output=self.transfers,
        )
        if self.experts is None:
            output.routed_experts = result.routed_experts
        else:
            output.aux_output_connector_output = self._hand_over_experts(result)
        if self.take_transfers is not None:
            self.take_transfers(output)
        return output

    def get_kv_connector_output(self) -> KVConnectorOutput | None:
        return self.transfers

    def _hand_over_experts(self, result: BurstResult) -> Any:
        """As one step in which each request had one more token, which was rejected.

        vLLM wants a row from every request, and only after a rejection does it accept
        that the next step's first position is an upper bound.
        """
        pending, starts = self.experts, np.array(result.starts())
        pending.routed_experts = np.insert(result.routed_experts, starts[1:], 0, axis=0)
        pending.query_start_loc = starts + np.arange(len(starts))
        pending.num_sampled = np.diff(starts)
        pending.num_rejected = np.ones_like(pending.num_sampled)
        return pending.process_output()
