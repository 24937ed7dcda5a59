"""Which requests may burst: those whose every option somebody is known to serve."""

from functools import cache
from typing import Any

import msgspec
from vllm.config import VllmConfig
from vllm.v1.request import Request

from vllm_plugin_zero.log import logger
from vllm_plugin_zero.stages.options.logprobs import MAX_LOGPROBS
from vllm_plugin_zero.stages.options.rollout_outputs import MAX_MASK
from vllm_plugin_zero.stages.pipeline import STAGES
from vllm_plugin_zero.upstream import contract
from vllm_plugin_zero.upstream.names import DERIVED_FIELDS

# The fields of `SamplingParams` that no decode step reads.
OUTSIDE_ROUNDS = (
    # The front end's.
    *("n", "stop", "include_stop_str_in_output", "output_text_buffer_length"),
    *("detokenize", "skip_special_tokens", "spaces_between_special_tokens"),
    *("output_kind", "stream_interval", "skip_clone", "flat_logprobs"),
    # The scheduler's.
    *("repetition_detection", "skip_reading_prefix_cache"),
    # A prefill's.
    *("prompt_logprobs", "prompt_logprob_token_ids", "prompt_logprob_start"),
    "routed_experts_prompt_start",
    # Watermarking needs an engine option that rules out bursts.
    "watermarking",
)


def request_blocker(request: Request, config: VllmConfig) -> str | None:
    """Why the steps that this request takes part in must be stock steps."""
    params = request.sampling_params
    if request.resumable:
        return "streaming input"
    if config.model_config.return_sampling_mask and params.top_k > MAX_MASK:
        return f"sampling mask with top_k above {MAX_MASK}"
    for name, default in unclaimed_fields(params.__class__).items():
        value = getattr(params, name)
        if type(value) is not type(default) or value != default:
            return name
    fits = params.logprob_token_ids or 0 <= (params.logprobs or 0) <= MAX_LOGPROBS
    return None if fits else f"more than {MAX_LOGPROBS} logprobs"


@cache
def unclaimed_fields(kind: type[msgspec.Struct]) -> dict[str, Any]:
    """With their defaults. An option that a later vLLM adds ends up here."""
    claimed = {*OUTSIDE_ROUNDS, *(name for stage in STAGES for name in stage.fields)}
    derived = {name for name, option in DERIVED_FIELDS.items() if option in claimed}
    claimed = claimed - _fields_at_risk() | derived
    plain = kind()
    return {
        name: getattr(plain, name)
        for name in kind.__struct_fields__
        if name not in claimed
    }


def _fields_at_risk() -> set[str]:
    """Of the stages that rely on code which this vLLM has changed."""
    fields: set[str] = set()
    for entry in contract.changed("rounds"):
        for stage in STAGES:
            if entry.feature in (stage.name, *stage.needs):
                logger.warning(
                    "This vLLM has changed %s, so requests with %s take stock steps.",
                    entry,
                    " or ".join(stage.fields),
                )
                fields.update(stage.fields)
    return fields
