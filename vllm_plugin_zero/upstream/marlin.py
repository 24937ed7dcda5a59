"""The part of Marlin that vLLM keeps in a private module."""

from vllm._custom_ops import gptq_marlin_repack

__all__ = ["gptq_marlin_repack"]
