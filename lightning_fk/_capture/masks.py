"""Choose the rows of a batch that count: no padding tokens, and no more than a cap."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_fk._capture.options import BatchFunction
from lightning_fk._messages import Warner
from lightning_fk._stats.rows import Rows

_LEAVES = frozenset([Tensor, str, bytes, int, float, bool])


class MaskFinder:
    """Finds the mask of each batch that it is given to `look_at`, and fits it to features."""

    def __init__(self, model: nn.Module, mask: BatchFunction, warn: Warner) -> None:
        self._mask_function = mask
        self._warn = warn
        configs = (vars(module).get("config") for module in model.modules())
        self._has_two_sequences = any(getattr(c, "is_encoder_decoder", False) for c in configs)
        self._may_put_time_first = may_put_time_first(model)
        self._masks: list[Tensor] = []

    def look_at(self, batch: Any) -> None:
        if self._mask_function is None:
            self._masks = _attention_masks(batch)
            return
        mask = self._mask_function(batch) if self._mask_function else None
        if not isinstance(mask, Tensor | None):
            raise TypeError(
                f"`mask` returned {type(mask).__name__}. Return a tensor (batch, tokens) or "
                "(batch,) that is true for the rows that count, or None if all do."
            )
        self._masks = [] if mask is None else [mask]

    def masked(self, name: str, features: Tensor) -> Rows:
        """The rows of one call of the module `name`."""
        if not self._masks:
            return Rows(features)
        mask, shape = self._masks[0], tuple(features.shape)
        is_automatic, is_flat = self._mask_function is None, features.ndim == 2 and mask.ndim > 1
        if is_automatic and mask.ndim > 2 and mask.shape != features.shape[:-1][: mask.ndim]:
            mask = mask.flatten(end_dim=-2)  # (batch, choices, tokens) or (batch, 1, 1, tokens)
        if is_flat and len(features) == mask.numel():
            features = features.reshape(*mask.shape, -1)
        elif is_flat and len(features) in (len(mask), len(self._masks[0])):
            return Rows(features)  # The model has pooled the tokens.

        if is_automatic and (len(self._masks) > 1 or self._has_two_sequences):
            problem = "the batch or model has several sequences, and no one `attention_mask`"
        elif is_automatic and is_flat and self._may_put_time_first:
            problem = "its tokens are flattened, and the model may have put time before batch"
        elif mask.shape != features.shape[:-1][: mask.ndim]:
            problem = f"its shape {shape} does not fit a mask {tuple(self._masks[0].shape)}"
        else:
            keep = (mask.to(features.device) > 0)[(..., *[None] * (features.ndim - 1 - mask.ndim))]
            return Rows(features, keep.expand(features.shape[:-1]))
        self._warn(
            f"Padding counts as rows at {name!r}: {problem}. Pass `mask=`, a function from the "
            "batch to a mask of these rows, or `mask=False` if there is no padding.",
            topic=f"mask at {name}",
        )
        return Rows(features)


def capped(calls: list[Rows], max_rows: int, seed: int) -> list[Rows]:
    """At most `max_rows` of the rows that count in `calls`, drawn evenly."""
    total = sum(call.features.shape[:-1].numel() for call in calls)
    if total <= max_rows:
        return calls
    calls = [call.flat() for call in calls]
    features = torch.cat([call.features for call in calls])
    keep = torch.cat([_mask_of(call).to(features.device) for call in calls])
    targets = [call.targets.to(keep.device) for call in calls if call.targets is not None]
    rows = Rows(features, keep, torch.cat(targets) if len(targets) == len(calls) else None)
    generator = torch.Generator().manual_seed(seed)
    lots = torch.rand(total, generator=generator, device="cpu", dtype=torch.float32)
    lots = lots.to(keep.device, non_blocking=keep.is_cuda)
    return [rows.at((lots + 2 * keep).topk(max_rows).indices)]


def _mask_of(rows: Rows) -> Tensor:
    features, keep, _ = rows
    return features.new_ones(features.shape[:-1], dtype=torch.bool) if keep is None else keep


def may_put_time_first(model: nn.Module) -> bool:
    return any(vars(module).get("batch_first") is False for module in model.modules())


def _attention_masks(batch: Any) -> list[Tensor]:
    """Each tensor in `batch` whose key or attribute has "attention_mask" in it."""
    if type(batch) in (list, tuple):
        return [
            mask for part in batch if type(part) not in _LEAVES for mask in _attention_masks(part)
        ]
    if hasattr(batch, "_asdict"):
        batch = batch._asdict()
    elif is_dataclass(batch):
        batch = {field.name: getattr(batch, field.name) for field in fields(batch)}
    elif hasattr(batch, "attention_mask") and not isinstance(batch, Mapping):
        batch = {"attention_mask": batch.attention_mask}
    if isinstance(batch, Mapping):
        own = [value for key, value in batch.items() if "attention_mask" in str(key)]
        masks = [mask for mask in own if isinstance(mask, Tensor) and mask.ndim > 1]
        return masks + _attention_masks(list(batch.values()))
    if isinstance(batch, Sequence) and not isinstance(batch, str | bytes):
        return _attention_masks(list(batch))
    return []
