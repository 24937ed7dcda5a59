"""Numba stand-ins for the Triton kernels that vLLM's runner launches.

Triton's interpreter costs milliseconds for each launch and cannot be recorded. It
remains for rare request options, and as the oracle in tests.
"""

import warnings
from functools import cache

from vllm.triton_utils.dispatcher import register_kernels

from vllm_plugin_zero.cpu.stand_ins import (  # noqa: F401  # They fill STAND_INS.
    blocks,
    draft_models,
    inputs,
    logprobs,
    ngram,
    options,
    recurrent,
    sampling,
    suffix,
    thinking_budget,
    verification,
)
from vllm_plugin_zero.cpu.stand_ins.adapter import STAND_INS


@cache
def install() -> None:
    with warnings.catch_warnings():
        # It looks at every loaded object, deprecated ones included.
        warnings.simplefilter("ignore", FutureWarning)
        register_kernels(STAND_INS)
