"""Cuts each request's new tokens at its first stop, and appends them.

They go to vLLM's request state and to the burst's results. A request that has ended is
marked as done, and later rounds write nothing for it.
"""

from vllm_plugin_zero.executor.stage import RoundState
from vllm_plugin_zero.stages.core.base import VllmStage


class Commit(VllmStage):
    name = "commit"
    # `extra_args` holds stop sequences. A custom logits processor may read it too, and
    # a request that the processor takes on does not burst.
    fields = "max_tokens", "stop_token_ids", "ignore_eos", "extra_args"

    def run(self, state: RoundState) -> None:
        workspace = self.workspace
        workspace.device.kernels(self.name).commit(
            state.shape,
            state.batch,
            state.verdict,
            state.context.proposal_lens,
            workspace.requests,
            self.queries.limits,
            workspace.results,
        )
