"""A 4-bit copy of the drafter's output head, which is often most of what a draft reads.

The copy only shortlists: the best few tokens get their logits from the real head, so the
draft is nearly always the real head's. The target never uses the copy.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from vllm.model_executor.layers.vocab_parallel_embedding import (
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)

from vllm_plugin_zero.executor.device import Device
from vllm_plugin_zero.hijack import Original, hijacked
from vllm_plugin_zero.log import logger

# A seed's tokens depend on the drafts, so rounds with this option use the real head.
SEEDED = "seeded"
# A head with a smaller share of the drafter's weights is not worth a copy.
_LEAST_SHARE = 1 / 6
# Relative to the logits' size. Four bits are off by about 0.1, a wrong kernel by over 1.
_MOST_ERROR = 0.5


class DraftHead:
    def __init__(self, layers: list[Any], device: Device) -> None:
        """The `layers` share one weight."""
        self._layers, self._kernels = layers, device.kernels("draft_head")
        self._packed = self._kernels.pack_head(self._weight)
        # One value of each row, which shows that the weights have changed.
        self._sample = self._weight[:, 0].clone()
        # The device writes here whether they have, and the host never waits for that.
        self._stale = device.host_buffer(torch.tensor(False, device="cpu")).zero_()
        self._try_product()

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
        parts = self._sample, *self._packed
        return sum(part.nbytes for part in parts if isinstance(part, torch.Tensor))

    def follow_weights(self, may_have_changed: bool) -> None:
        """Call in each step. Until the copy has followed, fewer drafts are accepted."""
        try:
            if may_have_changed:
                changed = (self._sample != self._weight[:, 0]).any()
                self._stale.copy_(changed, non_blocking=True)
            if self._stale:
                self._stale.zero_()
                self._repack()
        except Exception as error:
            logger.warning("The 4-bit draft head keeps its old weights: %s", error)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """The target may share these layers, so only a drafter may run meanwhile."""
        patch, reason = self._apply, "draft with a 4-bit copy of the head"
        with ExitStack() as stack:
            for method in (layer.quant_method for layer in self._layers):
                stack.enter_context(
                    hijacked(method, "apply", patch, mode="wrap", reason=reason)
                )
            yield

    @property
    def _weight(self) -> torch.Tensor:
        return self._layers[0].weight.data

    def _try_product(self) -> None:
        """vLLM's wheel lacks Marlin's machine code for some cards and dtypes."""
        layer, weight = self._layers[0], self._weight
        x = torch.randn(4, weight.shape[1], generator=torch.Generator(), device="cpu")
        x = x.to(weight)
        logits = self._kernels.head_logits(x, self._packed, weight).float()
        exact = layer.quant_method.apply(layer, x).float()
        error, size = float((logits - exact).norm()), float(exact.norm())
        if not error <= _MOST_ERROR * size:  # Also if either is NaN.
            raise ValueError(f"4-bit logits are off by {error:.3g}, in {size:.3g}")

    def _repack(self) -> None:
        """In place, since recordings hold the copy's address."""
        self._kernels.repack_head(self._packed, self._weight)
        self._sample.copy_(self._weight[:, 0])

    def _apply(
        self, original: Original, layer: Any, x: torch.Tensor, bias: Any = None
    ) -> torch.Tensor:
        if len(x) > self._kernels.MOST_ROWS or x.dim() != 2 or bias is not None:
            return original(layer, x, bias)
        return self._kernels.head_logits(x.contiguous(), self._packed, self._weight)


def _body_bytes(model: torch.nn.Module) -> int:
    """Without embeddings and stacks of experts, of which a draft reads only a little."""
    return sum(
        weight.nbytes
        for module in model.modules()
        if not isinstance(module, VocabParallelEmbedding)
        for weight in module.parameters(recurse=False)
        if weight.dim() < 3
    )
