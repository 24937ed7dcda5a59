"""Keeps the scheduler's token counts right when one step returns many tokens.

Under async scheduling the next step is scheduled before a burst returns, and the runner
takes the counts as upper bounds. So all that a burst may yield is booked at its launch,
and its output settles the difference.
"""

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from vllm_plugin_zero.engine.messages import StepPlan


def book(scheduler: Scheduler, step: SchedulerOutput, plan: StepPlan) -> None:
    for request_id in plan.leaders or step.num_scheduled_tokens:
        request = scheduler.requests[request_id]
        scheduled = step.num_scheduled_tokens[request_id] if plan.replaces_step else 0
        plan.booked[request_id] = extra = max(plan.tokens - scheduled, 0)
        request.num_computed_tokens += extra
        request.num_in_flight_tokens += extra
        request.num_output_placeholders += extra
        # Each round yields at least one token, as each of vLLM's steps does.
        request.num_output_placeholder_steps += plan.rounds - plan.replaces_step


def settle(
    scheduler: Scheduler, step: SchedulerOutput, plan: StepPlan, output: ModelRunnerOutput
) -> None:
    """Make the counts what they would be had vLLM scheduled each returned token."""
    returned = dict(zip(output.req_ids, output.sampled_token_ids, strict=True))
    passes = plan.rounds + bool(plan.leaders)
    for request_id in plan.leaders or step.num_scheduled_tokens:
        # Left in the step, the drafts would make vLLM take all tokens for one
        # verification, and subtract its rejections a second time.
        drafts = step.scheduled_spec_decode_tokens.pop(request_id, ())
        if (request := scheduler.requests.get(request_id)) is None:
            continue
        booked = plan.booked.get(request_id, 0)
        request.num_in_flight_tokens -= booked
        if request.num_stale_output_tokens > 0:
            # Preempted since, which reset the other counts.
            request.num_stale_output_tokens -= booked
            continue
        if request.is_finished():  # A KV connector keeps it, and has read its counts.
            continue
        tokens = returned[request_id]
        surplus = 1 + len(drafts) + booked - len(tokens)
        request.num_computed_tokens -= surplus
        if request.num_output_placeholders > 0:
            request.num_output_placeholders -= surplus
            # vLLM counts off one more step, but only if there is a token.
            request.num_output_placeholder_steps -= passes - bool(tokens)


def withdraw(request: Request) -> None:
    """Count only the KV that a finished request is sure to have.

    Rounds skip a request that has ended, so the tokens in flight may never be computed.
    They stay in `num_in_flight_tokens`, since after an abort the device does go on.
    """
    written = max(request.num_prompt_tokens, request.num_tokens - 1)
    request.num_computed_tokens = min(request.num_computed_tokens, written)


def may_stop(request: Request, tokens: list[int], max_model_len: int) -> bool:
    """False only if vLLM's `check_stop` would pass each of `tokens`."""
    params = request.sampling_params
    return bool(
        params.eos_token_id in tokens
        or not params.stop_token_ids_set.isdisjoint(tokens)
        or request.num_output_tokens + len(tokens) >= request.max_tokens
        or request.num_tokens + len(tokens) >= max_model_len
        or params.repetition_detection is not None
        or params.extra_args  # Stop sequences.
    )
