"""Private names that other packages patch or list."""

CUSTOM_OPS = "vllm._custom_ops"

# Methods of `LLM`.
RUN_ENGINE = "_run_engine"
RUN_POOLING_ENGINE = "_run_tiling_engine"
ADD_REQUESTS = "_render_and_add_requests"
# Of the HTTP handlers.
LOG_INPUTS = "_log_inputs"
GENERATE_RESPONSE = "_generate_with_builtin_tools"
# Of `EngineArgs`.
SET_DEFAULT_BUDGETS = "_set_default_max_num_seqs_and_batched_tokens_args"
# In `vllm.model_executor.layers.activation`.
GELU_TANH_FACTORY = "_get_gelu_pytorch_tanh"
# Whether a plugin leaves the frontend alone.
IS_NEUTRAL = "_frontend_neutral"

BAD_WORD_IDS = "_bad_words_token_ids"
# Fields of `SamplingParams` that vLLM derives, and the option that each belongs to.
DERIVED_FIELDS = {
    "_all_stop_token_ids": "min_tokens",
    BAD_WORD_IDS: "bad_words",
    "_detokenize_logprobs": "detokenize",
    "_eos_token_id": "ignore_eos",
    "_stop_token_ids_set": "stop_token_ids",
    "_watermarking_skipped": "watermarking",
}
ALLOCATE_KV_BUFFER = "_allocate_kv_cache_buffer"
