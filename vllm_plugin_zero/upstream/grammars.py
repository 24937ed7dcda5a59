"""The private parts of vLLM's manager of structured output."""

from copy import copy
from types import SimpleNamespace

import torch
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.structured_output.backend_types import (
    StructuredOutputBackend,
    StructuredOutputGrammar,
)


def backend_for(
    manager: StructuredOutputManager, request: Request, drafts: int
) -> StructuredOutputBackend:
    """A copy, because guidance keeps the grammar being compiled in its backend."""
    name = request.sampling_params.structured_outputs._backend
    backend = copy(manager._get_backend(name))
    if name == "outlines":
        # It can take back only as many tokens as the speculative config names.
        speculation = SimpleNamespace(num_speculative_tokens=drafts)
        backend.vllm_config = SimpleNamespace(speculative_config=speculation)
    return backend


def compile_grammar(
    backend: StructuredOutputBackend, request: Request
) -> StructuredOutputGrammar:
    return StructuredOutputManager._create_grammar(request, backend)


def still_reasons(manager: StructuredOutputManager, request: Request) -> bool:
    """Whether the grammar leaves the request's next token free."""
    return manager._get_constraint_bounds(request, ()).constraint_start > 0


def writing_to(
    manager: StructuredOutputManager, masks: torch.Tensor
) -> StructuredOutputManager:
    """A copy of `manager` whose `grammar_bitmask` fills the first rows of `masks`."""
    manager = copy(manager)
    manager._grammar_bitmask = masks
    return manager
