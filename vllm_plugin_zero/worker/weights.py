"""Notices when a weight moves, since a recording would go on reading the old memory."""

from collections.abc import Callable, Iterable
from operator import getitem
from typing import Any

import torch
from torch.nn.modules import module as hooks


class WeightWatch:
    """Writes in place need no watching. `p.data = x` calls no hook, so it is polled."""

    def __init__(self, modules: Callable[[], Iterable[torch.nn.Module]]) -> None:
        self._modules = modules
        self._scan()
        self._hooks = [
            register(self._note_assignment)
            for register in (
                hooks.register_module_module_registration_hook,
                hooks.register_module_parameter_registration_hook,
                hooks.register_module_buffer_registration_hook,
            )
        ]

    def moved(self) -> bool:
        """Whether any tensor has another address than at the last call."""
        before = self._addresses
        try:
            if not self._assigned and self._poll() == before:
                return False
        except (KeyError, TypeError):  # A tensor was deleted, or set to None.
            pass
        self._scan()
        return self._addresses != before

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _note_assignment(self, module: torch.nn.Module, name: str, value: object) -> None:
        self._assigned = True

    def _scan(self) -> None:
        self._assigned = False
        places = [
            (table, name)
            for module in self._modules()
            for table in (module._parameters, module._buffers)
            for name, value in table.items()
            if value is not None
        ]
        self._tables, self._names = zip(*places, strict=True)
        self._addresses = self._poll()

    def _poll(self) -> list[int]:
        # This runs before every step. vLLM's parameter classes would add a Python call.
        with torch._C.DisableTorchFunction():
            tensors: list[Any] = list(map(getitem, self._tables, self._names))
            return list(map(torch.Tensor.data_ptr, tensors))
