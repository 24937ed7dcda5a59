"""Loads a step's LoRA adapters ahead of it, so that a bad one fails only its requests."""

from msgspec.structs import replace
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_plugin_zero.log import logger
from vllm_plugin_zero.worker import ranks


def load_adapters(runner: GPUModelRunner, step: SchedulerOutput) -> dict[str, str]:
    """Returns the requests whose adapter cannot be loaded, each with the cause.

    Until the scheduler ends them, the runner gives these the base model.
    """
    state, loaded = runner.lora_state, runner.list_loras()
    wanted = {
        request_id: adapter
        for request_id in step.num_scheduled_tokens
        if (adapter := state.lora_requests.get(request_id)) is not None
    }
    missing = {
        adapter.lora_int_id: adapter
        for adapter in wanted.values()
        if adapter.load_inplace or adapter.lora_int_id not in loaded
    }
    if not missing:
        return {}
    for adapter in wanted.values():
        if adapter.lora_int_id not in missing:
            runner.add_lora(adapter)  # Marks it as in use, or a load might evict it.
    causes = {}
    for number, adapter in missing.items():
        try:
            ranks.attempt(runner.add_lora, adapter)
        except Exception as error:  # A damaged checkpoint can raise anything.
            causes[number] = f"The adapter {adapter.lora_name} cannot be loaded: {error}"
            logger.warning("%s", causes[number])
            runner.remove_lora(number)  # Another rank may have succeeded.

    failed = {}
    for request_id, adapter in wanted.items():
        if adapter.lora_int_id in causes:
            failed[request_id] = causes[adapter.lora_int_id]
            state.remove_request(request_id)
            state.add_request(
                request_id, runner.req_states.req_id_to_index[request_id], None
            )
        elif adapter.load_inplace:  # vLLM would read its files again at every step.
            state.lora_requests[request_id] = replace(adapter, load_inplace=False)
    return failed
