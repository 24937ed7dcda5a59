"""Ends a request that a worker could not serve, and leaves the others running.

This is a patch because vLLM's own scheduler must do it too, with the switch off.
"""

from itertools import chain
from typing import Any

from vllm.outputs import RequestError
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import ModelRunnerOutput

from vllm_plugin_zero.engine.messages import get_notes
from vllm_plugin_zero.hijack import Original, patches


@patches(Scheduler, "update_from_output")
def _update(
    original: Original,
    self: Scheduler,
    scheduler_output: SchedulerOutput,
    model_runner_output: ModelRunnerOutput,
) -> Any:
    for request_id, cause in get_notes(model_runner_output).failed.items():
        # The step ran without the adapter, so its KV must serve no later request.
        self.kv_cache_manager.evict_blocks(_blocks(self, scheduler_output, request_id))
        _drop_results(model_runner_output, request_id)
        # Despite its name, this is how vLLM ends any one request with a message.
        error = RequestError("validation_error", cause)
        self.grammar_compile_error_reqs[request_id] = error
    return original(self, scheduler_output, model_runner_output)


def _blocks(scheduler: Scheduler, step: SchedulerOutput, request_id: str) -> set[int]:
    """The request's blocks, and the step's grant in case the request has left since."""
    cached = step.scheduled_cached_reqs
    granted = dict(zip(cached.req_ids, cached.new_block_ids, strict=True))
    granted |= {new.req_id: new.block_ids for new in step.scheduled_new_reqs}
    held = scheduler.kv_cache_manager.get_block_ids(request_id)
    return set(chain(*held, *granted[request_id] or ()))


def _drop_results(output: ModelRunnerOutput, request_id: str) -> None:
    index = output.req_ids.index(request_id)
    if output.sampled_token_ids:
        output.sampled_token_ids[index] = []
    if output.pooler_output:
        output.pooler_output[index] = None
    output.prompt_logprobs_dict.pop(request_id, None)
    output.prompt_token_id_logprobs_dict.pop(request_id, None)
