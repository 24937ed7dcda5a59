"""Cuts each request's new tokens at its first stop, and appends them.

They go to vLLM's request state and to the burst's results. A request that has ended is
marked as done, and later rounds write nothing for it.
"""

from vllm_plugin_zero.executor.stage import RoundState
from vllm_plugin_zero.stages.core.base import VllmStage


class Commit(VllmStage):
    name = "commit"
    # `extra_args` holds stop sequences. It may also hold a custom logits processor's
    # arguments, but the worker keeps such a request out of bursts.
    fields = "max_tokens", "stop_token_ids", "ignore_eos", "extra_args"

    def run(self, state: RoundState) -> None:
        self.kernels(self.name).commit[(state.shape.batch_size,)](
            state.batch,
            state.verdict,
            state.context.proposal_lens,
            state.context.matches,
            self.requests,
            self.queries.limits,
            self.workspace.results,
            state.shape.width,
        )
