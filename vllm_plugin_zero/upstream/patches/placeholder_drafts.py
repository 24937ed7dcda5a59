"""Keeps the drafts of `ngram` and `suffix` within the text vocabulary.

Both copy tokens from the prompt, where an image's placeholder may lie outside it. vLLM
masks placeholders only in a prompt, so embedding such a draft would end the engine.
"""

from collections.abc import Callable
from typing import Any

import torch
from vllm.v1.worker.gpu.spec_decode.ngram.speculator import NgramGPUSpeculator
from vllm.v1.worker.gpu.spec_decode.suffix.speculator import SuffixSpeculator

from vllm_plugin_zero.hijack import apply_hijack


def apply() -> None:
    """For workers only, which import the speculators anyway."""
    reason = "draft no placeholder that lies outside the text vocabulary"
    apply_hijack(NgramGPUSpeculator, "propose", _propose, mode="wrap", reason=reason)
    apply_hijack(SuffixSpeculator, "propose", _propose, mode="wrap", reason=reason)


def _propose(
    original: Callable[..., torch.Tensor], self: Any, *args: Any, **kwargs: Any
) -> torch.Tensor:
    drafts, model = original(self, *args, **kwargs), self.vllm_config.model_config
    if model.is_multimodal_model:  # Any token will do, since the target verifies it.
        drafts.clamp_(0, model.get_vocab_size() - 1)
    return drafts
