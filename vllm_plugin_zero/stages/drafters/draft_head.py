"""A 4-bit copy of the drafter's output head, which is often most of what a draft reads.

The copy only shortlists: the best few tokens get their logits from the real head, so the
draft is nearly always the real head's. The target never uses the copy.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from vllm.model_executor.layers.vocab_parallel_embedding import (
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)

from vllm_plugin_zero.executor.device import Device

# A head with a smaller share of the drafter's weights is not worth a copy.
_LEAST_SHARE = 1 / 6
# With more rows than this, arithmetic sets the pace and fewer bits gain nothing.
MOST_ROWS = 64


class DraftHead:
    def __init__(self, layers: list[Any], device: Device) -> None:
        """The `layers` share one weight."""
        self._layers, self._kernels = layers, device.kernels("draft_head")
        self._packed = self._kernels.pack_head(self._weight)
        # One value of each row, which shows that the weights have changed.
        self._sample = self._weight[:, 0].clone()

    @classmethod
    def for_runner(cls, runner: Any, device: Device) -> "DraftHead | None":
        """None unless the runner's drafter has one whole, unquantised, costly head."""
        model, config = runner.get_draft_model(), runner.model_config
        if model is None or config.head_dtype != config.dtype:
            return None
        # A block drafter reads its head only once, and may reorder the logits after it.
        if runner.speculator.num_query_per_req > 1:
            return None
        layers = {
            layer: None
            for name, layer in model.named_modules(remove_duplicate=False)
            if name.endswith("head") and isinstance(layer, VocabParallelEmbedding)
        }
        usable = all(
            type(layer.quant_method) is UnquantizedEmbeddingMethod
            and layer.org_vocab_size >= runner.vocab_size
            for layer in layers
        )
        if not usable or len({layer.weight.data_ptr() for layer in layers}) != 1:
            return None
        weight = next(iter(layers)).weight
        least = _LEAST_SHARE * (weight.nbytes + _body_bytes(model))
        if weight.nbytes < least or not device.kernels("draft_head").can_pack(weight):
            return None
        return cls([*layers], device)

    @property
    def nbytes(self) -> int:
        return self._sample.nbytes + sum(part.nbytes for part in _tensors(self._packed))

    def follow_weights(self) -> None:
        """Waits for the device. The copy stays in place, where recordings read it."""
        if not torch.equal(self._sample, self._weight[:, 0]):
            self._repack()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """The target may share these layers, so only a drafter may run meanwhile."""
        for layer in self._layers:
            layer.quant_method.apply = self._apply
        try:
            yield
        finally:
            for layer in self._layers:
                vars(layer.quant_method).pop("apply", None)

    @property
    def _weight(self) -> torch.Tensor:
        return self._layers[0].weight.data

    def _repack(self) -> None:
        packed = self._kernels.pack_head(self._weight)
        for old, new in zip(_tensors(self._packed), _tensors(packed), strict=True):
            old.copy_(new)
        self._sample.copy_(self._weight[:, 0])

    def _apply(
        self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        if len(x) > MOST_ROWS or x.dim() != 2 or bias is not None:
            return UnquantizedEmbeddingMethod.apply(layer.quant_method, layer, x, bias)
        return self._kernels.head_logits(x.contiguous(), self._packed, self._weight)


def _tensors(packed: tuple[Any, ...]) -> list[torch.Tensor]:
    return [part for part in packed if isinstance(part, torch.Tensor)]


def _body_bytes(model: torch.nn.Module) -> int:
    """Without embeddings and stacks of experts, of which a draft reads only a little."""
    return sum(
        weight.nbytes
        for module in model.modules()
        if not isinstance(module, VocabParallelEmbedding)
        for weight in module.parameters(recurse=False)
        if weight.dim() < 3
    )
