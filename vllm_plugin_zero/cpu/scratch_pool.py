"""Memory for the intermediate tensors of recordings, like a CUDA graph's pool."""

import weakref

import torch

_SMALLEST = 256


class ScratchPool:
    """Lends buffers that return when their tensor dies, and are never freed.

    Recordings replay one at a time, so all of them share the pool, and a round
    keeps reusing the few buffers that are already in the processor's cache.
    """

    def __init__(self) -> None:
        self._buffers: dict[int, torch.Tensor] = {}  # By address.
        self._free: list[torch.Tensor] = []

    @property
    def nbytes(self) -> int:
        return sum(buffer.numel() for buffer in self._buffers.values())

    def lend(self, like: torch.Tensor) -> torch.Tensor:
        """An uninitialised tensor with the dtype, shape and strides of `like`."""
        needed = max(like.untyped_storage().nbytes(), _SMALLEST)
        size = 1 << (needed - 1).bit_length()
        fits = [i for i, buffer in enumerate(self._free) if buffer.numel() >= size]
        if fits:
            buffer = self._free.pop(min(fits, key=lambda i: self._free[i].numel()))
        else:
            buffer = torch.empty(size, dtype=torch.uint8, device="cpu")
            self._buffers[buffer.data_ptr()] = buffer
        # The array lives exactly as long as the storage that is made from it.
        lease = buffer.numpy()
        weakref.finalize(lease, self._free.append, buffer).atexit = False
        return _view(torch.from_numpy(lease), like)

    def owns(self, storage: torch.UntypedStorage) -> bool:
        return storage.data_ptr() in self._buffers

    def pin(self, tensor: torch.Tensor) -> torch.Tensor:
        """An alias that keeps `tensor`'s address valid, without holding its lease."""
        buffer = self._buffers.get(tensor.untyped_storage().data_ptr())
        return tensor.detach() if buffer is None else _view(buffer, tensor)


def _view(buffer: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return buffer.view(like.dtype).as_strided(
        like.shape, like.stride(), like.storage_offset()
    )
