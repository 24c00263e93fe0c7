"""Choose the rows of a batch that count: no padding tokens, and no more than a cap."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

# To a tensor or None. Given that type, LightningCLI would refuse a function with no annotations.
MaskFunction = Callable[[Any], Any]

_LEAVES = frozenset([Tensor, str, bytes, int, float, bool])


class Rows(NamedTuple):
    """Features (..., d), and which of their rows count. Indexing would make a GPU's host wait."""

    features: Tensor
    keep: Tensor | None  # (..., 1) of bool, or None for all
    targets: Tensor | None = None  # labels (...), or floats (..., k)

    def flat(self) -> tuple[Tensor, Tensor]:
        """The features (n, d) and a mask (n, 1)."""
        features = self.features.flatten(end_dim=-2)
        if self.keep is None:
            return features, features.new_ones(len(features), 1, dtype=torch.bool)
        return features, self.keep.flatten(end_dim=-2)

    def first(self, count: int) -> Rows:
        """Those of the first `count` samples."""
        return Rows(*(None if part is None else part[:count] for part in self))  # type: ignore[arg-type]

    def kept(self) -> Tensor:
        return self.features if self.keep is None else self.features[self.keep[..., 0]]


class RowPicker:
    """Give it each batch with `look_at`, before the step can change it."""

    def __init__(
        self,
        model: nn.Module,
        mask: MaskFunction | Literal[False] | None,
        max_rows: int | None,
        warn: Callable[..., None],
    ) -> None:
        self._mask_function = mask
        self._max_rows = max_rows
        self._warn = warn
        configs = (vars(module).get("config") for module in model.modules())
        self._has_two_sequences = any(getattr(c, "is_encoder_decoder", False) for c in configs)
        self._may_put_time_first = may_put_time_first(model)
        self._masks: list[Tensor] = []
        self._seed = 0

    def look_at(self, batch: Any, place: tuple[int, ...]) -> None:
        """`place` seeds the choice under the cap, so that a resumed run makes the same one."""
        self._seed = hash(place)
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
            return Rows(features, None)
        mask, shape = self._masks[0], tuple(features.shape)
        is_automatic, is_flat = self._mask_function is None, features.ndim == 2 and mask.ndim > 1
        if is_automatic and mask.ndim > 2 and mask.shape != features.shape[:-1][: mask.ndim]:
            mask = mask.flatten(end_dim=-2)  # (batch, choices, tokens) or (batch, 1, 1, tokens)
        if is_flat and len(features) == mask.numel():
            features = features.reshape(*mask.shape, -1)
        elif is_flat and len(features) in (len(mask), len(self._masks[0])):
            return Rows(features, None)  # The model has pooled the tokens.

        if is_automatic and (len(self._masks) > 1 or self._has_two_sequences):
            problem = "the batch or model has several sequences, and no one `attention_mask`"
        elif is_automatic and is_flat and self._may_put_time_first:
            problem = "its tokens are flattened, and the model may have put time before batch"
        elif mask.shape != features.shape[:-1][: mask.ndim]:
            problem = f"its shape {shape} does not fit a mask {tuple(self._masks[0].shape)}"
        else:
            keep = (mask.to(features.device) > 0)[(..., *[None] * (features.ndim - mask.ndim))]
            return Rows(features, keep.expand(*features.shape[:-1], 1))
        self._warn(
            f"Padding counts as rows at {name!r}: {problem}. Pass `mask=`, a function from the "
            "batch to a mask of these rows, or `mask=False` if there is no padding.",
            topic=f"mask at {name}",
        )
        return Rows(features, None)

    def capped(self, calls: list[Rows]) -> list[Rows]:
        """At most `max_rows` of the rows that count in `calls`, drawn evenly."""
        if self._max_rows is None:
            return calls
        total = sum(call.features.shape[:-1].numel() for call in calls)
        if total <= self._max_rows:
            return calls
        features, keep = map(torch.cat, zip(*(call.flat() for call in calls), strict=True))
        lots = torch.rand(
            total,
            generator=torch.Generator().manual_seed(self._seed),
            device="cpu",
            dtype=torch.float32,
        )
        lots = lots.to(keep.device, non_blocking=keep.is_cuda)
        chosen = (lots + 2 * keep[:, 0]).topk(self._max_rows).indices
        targets = [
            call.targets.flatten(end_dim=call.features.ndim - 2).to(keep.device)
            for call in calls
            if call.targets is not None
        ]
        paired = torch.cat(targets)[chosen] if len(targets) == len(calls) else None
        return [Rows(features[chosen], keep[chosen], paired)]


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
