"""The engines that cannot burst. Each check names its reason, or returns None."""

from vllm import envs
from vllm.config import CUDAGraphMode, VllmConfig

from vllm_plugin_zero.engine.batch_sizes import batch_sizes
from vllm_plugin_zero.engine.setup import has_our_scheduler
from vllm_plugin_zero.stages.drafters.registry import registration
from vllm_plugin_zero.upstream import contract
from vllm_plugin_zero.upstream.options import unlisted_option

# KV connectors that need nothing from inside a decode step, and that read a request's
# tokens and blocks from the scheduler's own counts.
_CONNECTORS = (
    *("NixlConnector", "NixlPullConnector", "OffloadingConnector"),
    *("ExampleConnector", "DecodeBenchConnector"),
)
_VERIFIERS = "standard", "block"


def config_blocker(config: VllmConfig) -> str | None:
    """Why no step of this engine can be a burst."""
    if entry := contract.breach("rounds", config):
        return f"this vLLM has changed {entry}"
    return _listed_option_blocker(config) or unlisted_option(config)


def graphs_blocker(config: VllmConfig) -> str | None:
    """For a GPU. With `--enforce-eager`, rounds run unrecorded."""
    model = config.model_config
    if model.enforce_eager and (model.is_hybrid or model.is_attention_free):
        # Their builders make metadata of a fixed shape only for sizes that have a graph.
        return "--enforce-eager with recurrent layers"
    full = config.compilation_config.cudagraph_mode.decode_mode() == CUDAGraphMode.FULL
    return None if full or model.enforce_eager else "full CUDA graphs are off"


def _listed_option_blocker(config: VllmConfig) -> str | None:
    """For the model, and for options of which only some values can burst."""
    model, speculation = config.model_config, config.speculative_config
    method = speculation and speculation.method
    verifier = speculation and speculation.rejection_sample_method
    connector = config.kv_transfer_config and config.kv_transfer_config.kv_connector
    drafter = registration(config).drafter
    checks = {
        "pooling model": model.runner_type != "generate",
        "diffusion model": config.diffusion_config is not None,
        "encoder-decoder model": model.is_encoder_decoder,
        "reference sliding window": model.rswa_window is not None,
        "--scheduler-cls": not has_our_scheduler(config),
        "--data-parallel-size with experts": (
            config.parallel_config.data_parallel_size > 1 and model.is_moe
        ),
        f"--speculative-config.method {method}": method and not drafter,
        f"--speculative-config.rejection_sample_method {verifier}": (
            verifier and verifier not in _VERIFIERS
        ),
        f"--kv-transfer-config.kv_connector {connector}": (
            connector and connector not in _CONNECTORS
        ),
        # vLLM also sets this flag for block drafters, which ignore it.
        "--speculative-config.parallel_drafting": (
            speculation
            and speculation.parallel_drafting
            and method not in ("dflash", "dspark")
        ),
        "--speculative-config.enforce_eager": (
            speculation and speculation.enforce_eager and not model.enforce_eager
        ),
        "VLLM_COMPUTE_NANS_IN_LOGITS": envs.VLLM_COMPUTE_NANS_IN_LOGITS,
        "no batch size to record": not all(batch_sizes(config).values()),
    }
    return next((reason for reason, applies in checks.items() if applies), None)
