"""Refuses malformed stop sequences on vLLM's own platform, which lacks `admission`."""

import math
from typing import Any

from vllm.sampling_params import SamplingParams
from vllm.v1.engine.core import EngineCore

from vllm_plugin_zero.hijack import Original, patches
from vllm_plugin_zero.serving.stop_sequences import check_params


@patches(SamplingParams, "from_optional")
def _build(original: Original, *args: Any, **kwargs: Any) -> SamplingParams:
    """Check the stop sequences before a stream starts, if not against the vocabulary."""
    check_params(params := original(*args, **kwargs), math.inf)
    return params


@patches(SamplingParams, "verify")
def _verify(
    original: Original, self: Any, model_config: Any, *args: Any, **kwargs: Any
) -> None:
    original(self, model_config, *args, **kwargs)
    check_params(self, model_config.get_vocab_size())


@patches(EngineCore, "preprocess_add_request")
def _admit(original: Original, self: EngineCore, request: Any) -> Any:
    """Check the stop sequences that the Rust frontend lets through."""
    check_params(request.sampling_params, self.vllm_config.model_config.get_vocab_size())
    return original(self, request)
