"""Gives closed kernels their results.

An operator's real host code runs, with its checks and allocations. If it launched a
closed kernel, a twin is queued on the same stream, and so into any graph being captured.
The twin works on CPU tensors that alias the raw addresses and, like a graph, own nothing.
"""

import ctypes
import traceback
from functools import partial
from itertools import count

import torch
import vllm.vllm_flash_attn  # noqa: F401  # Registers the operator that is patched below.
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from tests.mock_gpu import family_twins, marlin_twins  # noqa: F401  # Registers them.
from tests.mock_gpu.native import library, state, twinned
from tests.mock_gpu.ptx import compile_ptx
from tests.mock_gpu.twins import twin_of

# vLLM's operators that are Python inside, with the dispatch key that holds that code.
PYTHON_OPERATORS = {
    "vllm": torch._C.DispatchKey.CUDA,
    "vllm_ir": torch._C.DispatchKey.CompositeExplicitAutograd,
}
# The host reads these operators' results from the device before any twin has run.
READ_AT_ONCE = {"aten::nonzero", "aten::equal", "aten::masked_select", "aten::_unique2"}

_queued, _captured, _ids = {}, {}, count()


def alias(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if isinstance(value, torch.Generator):
        return torch.Generator().manual_seed(value.initial_seed())
    if not isinstance(value, torch.Tensor) or not value.is_cuda:
        return value
    storage = value.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device("cpu"), storage.nbytes()
    )
    empty = torch.empty(0, dtype=value.dtype, device="cpu")
    return empty.set_(storage, value.storage_offset(), value.shape, value.stride())


def on_device(args):
    return any(getattr(arg, "is_cuda", False) for arg in args)


def run_with_twin(operator, args, kwargs):
    before = state.closed_kernels
    with twinned():
        result = operator(*args, **kwargs)
    if state.closed_kernels == before or not state.computing:
        return result
    if (twin := twin_of(operator)) is None:
        library.mock_violation(f"{operator} has no twin".encode())
        raise NotImplementedError(f"{operator} has no twin on the mock GPU")
    submit(operator, twin, tree_leaves(result), args, kwargs)
    return result


def submit(name, twin, *arguments):
    kept = _captured if torch.cuda.is_current_stream_capturing() else _queued
    kept[twin_id := next(_ids)] = partial(twin, *tree_map(alias, arguments))
    if library.mock_submit_twin(torch._C._cuda_getCurrentRawStream(0), twin_id):
        raise RuntimeError(f"the twin of {name} failed")


def reads_at_once(operator, args):
    if operator._schema.name == "aten::index":  # A mask sets the size of the result.
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return operator._schema.name in READ_AT_ONCE


def run_on_host(operator, args, kwargs):
    torch.cuda.current_stream().synchronize()
    result = operator(*tree_map(alias, args), **kwargs)
    return tree_map(lambda x: x.cuda() if torch.is_tensor(x) else x, result)


class Twins(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls):
        return True

    @classmethod
    def _should_skip_dynamo(cls):
        return True

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        traced = any(kind.__module__.startswith("torch._subclasses") for kind in types)
        if traced or not isinstance(operator, torch._ops.OpOverload):
            return operator(*args, **kwargs)
        if operator.namespace in PYTHON_OPERATORS and on_device(args):
            with self:
                key = PYTHON_OPERATORS[operator.namespace]
                return operator._op_dk(key, *args, **kwargs)
        if reads_at_once(operator, args) and on_device(args):
            return run_on_host(operator, args, kwargs)
        return run_with_twin(operator, args, kwargs)


@ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_long)
def _run_twin(twin_id):
    try:
        with torch._C._DisableTorchDispatch(), torch.inference_mode():
            (_captured.get(twin_id) or _queued.pop(twin_id))()
    except IndexError:  # The real kernel would have touched an illegal address.
        library.mock_fault(f"a twin faulted: {traceback.format_exc()}".encode())
        return False
    except Exception:
        library.mock_violation(traceback.format_exc().encode())
        return False
    return True


_last_path = ctypes.create_string_buffer(4096)


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)
def _compile(ptx):
    try:
        _last_path.value = bytes(compile_ptx(ptx.decode()))
    except Exception:
        library.mock_violation(traceback.format_exc().encode())
        return None
    return ctypes.addressof(_last_path)


def install():
    # Its result holds undefined tensors, which a dispatch mode cannot pass on.
    attend = torch.ops._vllm_fa3_C.fwd.default
    torch.ops._vllm_fa3_C.fwd = _disable_current_modes()(
        lambda *args: run_with_twin(attend, args, {})
    )
    library.mock_set_callbacks(_compile, _run_twin)
    state.computing = True
    Twins().__enter__()

    # A dispatch mode belongs to a thread, and an unrecorded round may run on another.
    from vllm_plugin_zero.cuda.device import CudaDevice

    bind = CudaDevice.bind_thread
    CudaDevice.bind_thread = lambda device: (bind(device), Twins().__enter__())
