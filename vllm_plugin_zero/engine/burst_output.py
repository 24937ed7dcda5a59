"""A burst's results, in the form in which vLLM takes a step's."""

from itertools import accumulate

from vllm.v1.outputs import AsyncModelRunnerOutput, LogprobsLists

from vllm_plugin_zero.engine.messages import BurstOutput
from vllm_plugin_zero.executor.burst import Burst


class PendingBurstOutput(AsyncModelRunnerOutput):
    def __init__(self, request_ids: list[str], burst: Burst) -> None:
        self._request_ids, self._burst = request_ids, burst

    def get_output(self) -> BurstOutput:
        result = self._burst.result()
        tokens = [update.tokens for update in result.updates]
        logprobs = None
        if result.logprobs is not None:
            starts = accumulate(map(len, tokens), initial=0)
            logprobs = LogprobsLists(*result.logprobs, list(starts))
        return BurstOutput(
            req_ids=self._request_ids,
            sampled_token_ids=tokens,
            logprobs=logprobs,
            rounds=[update.rounds for update in result.updates],
            rounds_run=result.rounds,
            timing=result.timing,
            log=result.log,
        )

    def get_kv_connector_output(self) -> None:
        return None
