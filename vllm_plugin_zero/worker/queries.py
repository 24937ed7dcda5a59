"""A request of vLLM's, as the executor sees it."""

from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_plugin_zero.executor.queries import QueryInfo
from vllm_plugin_zero.stop_sequences import stop_sequences


def as_query(
    runner: GPUModelRunner,
    request: NewRequestData,
    options: frozenset[str],
    cache_salt: str | None,
) -> QueryInfo:
    """For a request that the runner has added."""
    row = runner.req_states.req_id_to_index[request.req_id]
    params, states = request.sampling_params, runner.sampler.sampling_states
    stop_ids = [params.eos_token_id, *params.stop_token_ids_set]
    return QueryInfo(
        request_id=request.req_id,
        row=row,
        prompt_len=request.prompt_len,
        length_limit=min(request.prompt_len + params.max_tokens, runner.max_model_len),
        stop_ids=[t for t in stop_ids if t is not None and 0 <= t < runner.vocab_size],
        stop_sequences=stop_sequences(params.extra_args),
        temperature=params.temperature,
        top_k=params.top_k if 0 < params.top_k < runner.vocab_size else 0,
        top_p=params.top_p,
        seed=int(states.seeds.np[row]),  # vLLM draws one if the user gave none.
        min_tokens=params.min_tokens,
        options=options,
        cache_salt=cache_salt,
        params=params,
    )
