"""Makes a kernel fault when it reads outside of a tensor.

torch's allocator packs tensors together, so such a read would else find a neighbour.
"""

import ctypes
import mmap

import torch

_GUARD_BYTES = 1 << 20
_libc, _mappings = ctypes.CDLL(None), []


def guarded(tensor):
    """A copy of a device tensor that starts right after pages that may not be read."""
    size = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    _mappings.append(pages := mmap.mmap(-1, size + 2 * _GUARD_BYTES))
    start = ctypes.addressof(ctypes.c_char.from_buffer(pages)) + _GUARD_BYTES
    for guard in (start - _GUARD_BYTES, start + size):
        assert _libc.mprotect(ctypes.c_void_p(guard), _GUARD_BYTES, 0) == 0
    # Or Triton takes it for pageable host memory.
    torch.cuda.cudart().cudaHostRegister(start, size, 0)
    storage = torch._C._construct_storage_from_data_pointer(start, tensor.device, size)
    return tensor.new_empty(0).set_(storage, 0, tensor.shape).copy_(tensor)
