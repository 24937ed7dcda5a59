"""The engines that cannot burst. Each check names its reason, or returns None."""

from collections.abc import Mapping

from vllm import envs
from vllm.config import VllmConfig

from vllm_plugin_zero.engine.batch_sizes import batch_sizes
from vllm_plugin_zero.engine.setup import has_known_recurrence, has_our_scheduler

_METHODS = "ngram", "ngram_gpu", "suffix", "draft_model", "eagle", "eagle3", "mtp"


def first_reason(checks: Mapping[str, object]) -> str | None:
    return next((reason for reason, applies in checks.items() if applies), None)


def config_blocker(config: VllmConfig) -> str | None:
    """Why no step of this engine can be a burst."""
    model, parallel = config.model_config, config.parallel_config
    lora, recurrent = config.lora_config, model.is_hybrid or model.is_attention_free
    return first_reason(
        {
            "pooling model": model.runner_type != "generate",
            "diffusion model": config.diffusion_config is not None,
            "custom scheduler": not has_our_scheduler(config),
            "LoRA kernels for each adapter count": lora and lora.specialize_active_lora,
            "prompt embeddings": model.enable_prompt_embeds,
            "encoder-decoder model": model.is_encoder_decoder,
            "state-space model": recurrent and not has_known_recurrence(model),
            "speculation on a hybrid model": recurrent and config.speculative_config,
            "ReplaySSM": config.cache_config.use_replayssm,
            "reference sliding window": model.rswa_window is not None,
            "pipeline parallelism": parallel.pipeline_parallel_size > 1,
            "data-parallel experts": parallel.data_parallel_size > 1 and model.is_moe,
            "context parallelism": (
                parallel.decode_context_parallel_size > 1
                or parallel.prefill_context_parallel_size > 1
            ),
            "microbatching": parallel.use_ubatching,
            "expert load balancing": parallel.enable_eplb,
            "batch-sharded sampling": parallel.enable_batch_sharded_sampling,
            "KV connector": config.kv_transfer_config is not None,
            "encoder cache connector": config.ec_transfer_config is not None,
            "auxiliary outputs": config.aux_output_config.enabled,
            "weight prefetching": config.offload_config.prefetch.offload_group_size,
            "KV-sharing fast prefill": config.cache_config.kv_sharing_fast_prefill,
            "watermarking": config.watermark_config is not None,
            "trace replay": model.enable_trace_replay,
            "sampling masks": model.return_sampling_mask,
            "NaN counting": envs.VLLM_COMPUTE_NANS_IN_LOGITS,
            "no batch size to record": not batch_sizes(config),
        }
    ) or _speculation_blocker(config)


def _speculation_blocker(config: VllmConfig) -> str | None:
    if (speculation := config.speculative_config) is None:
        return None
    verifier = speculation.rejection_sample_method
    return first_reason(
        {
            f"speculative method {speculation.method}": speculation.method
            not in _METHODS,
            f"{verifier} rejection sampling": verifier != "standard",
            "adaptive verification": speculation.enable_adaptive_verification,
            "speculation lengths set by batch size": (
                speculation.num_speculative_tokens_per_batch_size
            ),
            "drafter that only prefills": speculation.prefill_context_kv_only,
            "eager drafter": (
                speculation.enforce_eager and not config.model_config.enforce_eager
            ),
        }
    )
