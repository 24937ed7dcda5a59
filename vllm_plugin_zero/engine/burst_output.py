"""A burst's results, in the form in which vLLM takes a step's."""

from itertools import accumulate

from vllm.v1.outputs import AsyncModelRunnerOutput, LogprobsLists

from vllm_plugin_zero.engine.messages import BurstOutput
from vllm_plugin_zero.executor.burst import Burst, BurstResult
from vllm_plugin_zero.executor.device import Timing


class PendingBurstOutput(AsyncModelRunnerOutput):
    def __init__(
        self, request_ids: list[str], burst: Burst | None, unready: dict[str, bool]
    ) -> None:
        """The `unready` requests sat out, those marked True because of a failure."""
        self._request_ids, self._burst, self._unready = request_ids, burst, unready

    def get_output(self) -> BurstOutput:
        unready = self._unready
        result = self._burst.result() if self._burst else BurstResult([], 0, Timing(0, 0))
        tokens = [update.tokens for update in result.updates] + [[] for _ in unready]
        logprobs = None
        if result.logprobs is not None:
            starts = accumulate(map(len, tokens), initial=0)
            logprobs = LogprobsLists(*result.logprobs, list(starts))
        return BurstOutput(
            req_ids=[*self._request_ids, *unready],
            sampled_token_ids=tokens,
            logprobs=logprobs,
            rounds=[update.rounds for update in result.updates] + [0] * len(unready),
            rounds_run=result.rounds,
            host_seconds=result.host_seconds,
            seconds=result.timing.busy,
            idle_seconds=result.timing.idle_before,
            log=result.log,
            declined={
                name: "grammar failed in worker" for name in unready if unready[name]
            },
        )

    def get_kv_connector_output(self) -> None:
        return None
