"""Numba stand-ins for the Triton kernels that vLLM's runner launches.

Triton's interpreter costs milliseconds for each launch and cannot be recorded. It
remains for rare request options, and as the oracle in tests.
"""

import warnings
from functools import cache

from vllm.triton_utils.dispatcher import register_kernels
from vllm.utils.import_utils import resolve_obj_by_qualname

from vllm_plugin_zero.cpu.stand_ins import (  # noqa: F401  # They fill STAND_INS.
    block_drafts,
    blocks,
    draft_models,
    inputs,
    logprobs,
    multi_module,
    ngram,
    options,
    recurrent,
    sampling,
    suffix,
    thinking_budget,
    verification,
)
from vllm_plugin_zero.cpu.stand_ins.adapter import STAND_INS
from vllm_plugin_zero.upstream import contract


@cache
def install() -> None:
    # An engine that needs one of the changed originals has been refused by now.
    changed = set(map(str, contract.changed("cpu")))
    ours = {
        name: fit(resolve_obj_by_qualname(name))
        for name, fit in STAND_INS.items()
        if name not in changed
    }
    with warnings.catch_warnings():
        # `register_kernels` looks at every loaded object, deprecated ones included.
        warnings.simplefilter("ignore", FutureWarning)
        register_kernels(ours)
