"""Keeps the drafts of `ngram` and `suffix` within the text vocabulary.

Both copy tokens from the prompt, where an image's placeholder may lie outside it. vLLM
masks placeholders only in a prompt, so embedding such a draft would end the engine.
"""

from typing import Any

import torch
from vllm.v1.worker.gpu.spec_decode.ngram.speculator import NgramGPUSpeculator
from vllm.v1.worker.gpu.spec_decode.suffix.speculator import SuffixSpeculator

from vllm_plugin_zero.hijack import Original, patches


@patches(NgramGPUSpeculator, "propose")
@patches(SuffixSpeculator, "propose")
def _propose(original: Original, self: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    drafts, model = original(self, *args, **kwargs), self.vllm_config.model_config
    if model.is_multimodal_model:  # Any token will do, since the target verifies it.
        drafts.clamp_(0, model.get_vocab_size() - 1)
    return drafts
