"""Compiles the stock step's kernels at start-up, so that no request waits for them.

A kernel has a version for each combination of dtypes, and these steps reach them all.
vLLM's own warm-up fills the largest batch, which takes a CPU many seconds.
"""

import numpy as np
from vllm import PoolingParams, SamplingParams
from vllm.model_executor.layers.linear import LinearBase
from vllm.utils.math_utils import cdiv
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput

from vllm_plugin_zero.cpu.kernels.linear import compile_linear
from vllm_plugin_zero.upstream import names
from vllm_plugin_zero.worker.runner import ZeroModelRunner
from vllm_plugin_zero.worker.self_check.made_up import (
    decode_step,
    new_request,
    prefill_step,
)
from vllm_plugin_zero.worker.worker import ZeroWorker

_REQUEST = "warm-up"
_PROMPT_LEN = 2


def warm_up(worker: ZeroWorker) -> None:
    runner = worker.model_runner
    _compile_linear_layers(runner)
    runner.kv_connector.set_disabled(True)
    if runner.is_pooling_model:
        task = runner.model_config.get_pooling_task(runner.get_supported_tasks())
        pooling = PoolingParams(task=task)
        pooling.verify(runner.model_config)
        worker.execute_model(_prefill(runner, pooling))
    else:
        for params in _sampling_params():
            _generate(worker, params)
    step = SchedulerOutput.make_empty()
    step.finished_req_ids = {_REQUEST}
    worker.execute_model(step)
    if runner.speculator is not None:
        runner.speculator.reset_state()  # Some drafters learn from finished requests.
    runner.kv_connector.set_disabled(False)


def _compile_linear_layers(runner: ZeroModelRunner) -> None:
    """The number of rows picks their kernel, so a short prompt would miss some."""
    models = filter(None, (runner.get_model(), runner.get_draft_model()))
    layers = [m for model in models for m in model.modules() if isinstance(m, LinearBase)]
    kinds = {(layer.params_dtype, layer.bias is not None) for layer in layers}
    for dtype, has_bias in kinds | {(runner.model_config.dtype, False)}:  # The LM head.
        compile_linear(dtype, has_bias)


def _sampling_params() -> list[SamplingParams]:
    """One request leaves the logits in the model's dtype; the other needs float32."""
    everything = SamplingParams(
        temperature=0.5,
        top_k=2,
        top_p=0.5,
        min_p=0.1,
        presence_penalty=1.0,
        logit_bias={0: 1.0},
        logprobs=1,
        logprob_token_ids=[1],
        thinking_token_budget=1,
        prompt_logprobs=1,
    )
    setattr(everything, names.BAD_WORD_IDS, [[1, 1]])  # Needs no tokenizer.
    return [SamplingParams(temperature=0, logprob_token_ids=[1]), everything]


def _generate(worker: ZeroWorker, params: SamplingParams) -> None:
    runner = worker.model_runner
    worker.execute_model(step := _prefill(runner, params))
    worker.sample_tokens(_grammar_that_allows_all(runner))

    computed, drafts = step.total_num_scheduled_tokens, step.num_spec_tokens_to_schedule
    if 0 < drafts < min(_token_budget(runner), runner.max_model_len - computed - 1):
        worker.execute_model(decode_step(runner, {_REQUEST: computed}, drafts))
        worker.sample_tokens(None)


def _prefill(
    runner: ZeroModelRunner, params: SamplingParams | PoolingParams
) -> SchedulerOutput:
    length = min(_PROMPT_LEN, _token_budget(runner), max(runner.max_model_len - 1, 1))
    null_blocks = tuple([0] for _ in runner.kv_cache_config.kv_cache_groups)
    return prefill_step(
        runner, [new_request(_REQUEST, [0] * length, null_blocks, params)]
    )


def _grammar_that_allows_all(runner: ZeroModelRunner) -> GrammarOutput | None:
    if not runner.is_last_pp_rank:
        return None
    shape = runner.decode_query_len, cdiv(runner.vocab_size, 32)
    return GrammarOutput([_REQUEST], np.full(shape, -1, dtype=np.int32))


def _token_budget(runner: ZeroModelRunner) -> int:
    speculation = runner.speculative_config
    reserved = speculation.max_num_new_slots_for_drafting if speculation else 0
    return runner.max_num_tokens - reserved
