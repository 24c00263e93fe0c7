"""Pair each row of features with its mask and its target, or say why that cannot be done.

Rows can then be made fewer: one for each sequence, no repeated call, and a cap.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightning_fk._features.batches import (
    Batch,
    Mask,
    are_lengths,
    check_affordable_targets,
    fitted_targets,
    signs_of_padding,
)
from lightning_fk._features.declared import (
    DeclaredPadding,
    ModelTraits,
    SeveralMasksError,
    Turn,
    next_tokens,
    scored_tokens,
    sequence_lengths,
    shift_of_labels,
)
from lightning_fk._features.options import CaptureOptions
from lightning_fk._features.order import Order
from lightning_fk._features.taps import Tap
from lightning_fk._features.values import unpacked
from lightning_fk._messages import Warner
from lightning_fk._stats.rows import Rows

# Looking for padding under another name makes a GPU's host wait, so it is done ever more rarely.
_CALLS_ALWAYS_SEARCHED = 16


class UnpairedError(ValueError):
    """Says why a layer's rows are left out."""


@dataclass
class Pairing:
    """For the calls of one module. What one call shows of the order of its rows holds for all."""

    tap: Tap
    options: CaptureOptions
    traits: ModelTraits
    warn: Warner
    samples_moved: bool = False
    tokens_moved: bool = False
    is_time_first: bool = False
    mask_name: str = ""  # of the latest mask that was found
    _order: Order | None = None  # of the next call, if a trace has followed it
    _needs_swapped_mask: bool = False
    _has_misfit: bool = False
    _has_other_tokens: bool = False  # than those that the mask is for, as in an image tower
    _unmasked_calls: int = 0
    _has_lengths_for_labels: bool | None = None
    _label_shift: int | None = -1  # see `shift_of_labels`, and −1 until it is known
    _counts_without_repeats: set[int] = field(default_factory=set)

    def __post_init__(self) -> None:
        self._declared = DeclaredPadding(self.tap, self.traits)

    def note_order(self, order: Order | None) -> None:
        self._order = order

    def without_repeated_calls(self, calls: list[Rows]) -> list[Rows]:
        """Comparing makes a GPU's host wait, so it is not tried again where it found nothing."""
        if len(calls) < 2 or self.tap.keeps_graph or len(calls) in self._counts_without_repeats:
            return calls
        if len(found := distinct(calls)) == len(calls):
            self._counts_without_repeats.add(len(calls))
        return found

    def paired(self, calls: list[Rows], batch: Batch) -> list[Rows]:
        """The rows of a batch's `calls`, which come with a mask only if they were packed."""
        if self._order and self._order.is_shared and not self.tap.keeps_graph:
            raise UnpairedError(
                "The model calls it at several depths, whose features would be mixed. Name the "
                "layers before it in `layers=`, and pass its function as `transform=`."
            )
        shapes = [call.features.shape for call in calls]
        turns = ((shapes[:i].count(shape), shapes.count(shape)) for i, shape in enumerate(shapes))
        return [
            self._paired(x, batch, turn, len(calls)) for x, turn in zip(calls, turns, strict=True)
        ]

    def _paired(self, rows: Rows, batch: Batch, turn: Turn, calls: int) -> Rows:
        was_packed, pool = rows.keep is not None, self.options.pool
        if prompt := self._length_of_prompt(rows.features, batch):
            rows = rows._replace(features=rows.features[:, prompt:])
        leading, mask = rows.features.shape[:-1], batch.mask
        if self.options.mask is None and not was_packed:
            mask = self._declared_mask(leading, batch, turn)
        self._learn_order(rows.features, batch, mask)
        if mask is not None:
            rows, self.mask_name = self._masked(rows, mask), mask.name
        is_unmarked = batch.mask is None and (mask is None or mask.is_weak)
        if self.options.mask is None and not was_packed and is_unmarked:
            self._look_for_padding(rows.features, batch)
        if not (pool or self.options.mask) and len(leading) == 2 and self.tap.location.reads_input:
            rows = self._scored(rows, batch, turn)
        if pool and rows.features.ndim > 2:
            rows, was_packed = pooled(self._by_sequence(rows, batch), pool), False
        if batch.targets is None:
            return rows
        targets = batch.targets.values
        if self._has_lengths_for_labels is None:
            is_automatic = self.options.targets is None
            self._has_lengths_for_labels = is_automatic and are_lengths(targets, batch.data)
        if self._has_lengths_for_labels:
            return rows
        if was_packed and targets.ndim > 1:
            targets = targets[:, : rows.features.shape[1]]
        if targets.ndim == 2 and not targets.is_floating_point() and batch.ids is not None:
            if (predicted := self._predicted(targets, batch.ids)) is None:
                return rows
            targets = predicted
        return Rows(rows.features, rows.keep, self._targets_for(rows.features, targets, calls))

    def _length_of_prompt(self, features: Tensor, batch: Batch) -> int:
        """How many of the tokens in `features` are those of a learned prompt, and no data."""
        prompt, tokens = self.traits.prompt_length, batch.ids
        if not prompt or features.ndim != 3 or tokens is None:
            return 0
        return prompt if features.shape[1] == prompt + tokens.shape[1] else 0

    def _declared_mask(self, rows: torch.Size, batch: Batch, turn: Turn) -> Mask | None:
        try:
            return self._declared.mask(rows, batch, turn)
        except SeveralMasksError:
            problem = "the model is given several masks of its shape"
            self._warn_of_padding(problem, "`mask=`, a function from the batch to their mask")
            return None

    def _scored(self, rows: Rows, batch: Batch, turn: Turn) -> Rows:
        """Of a head's rows (batch, tokens, d), those whose outputs the model does not discard."""
        if (config := self.traits.classifiers.get(self.tap.module)) is not None:
            mark = self._declared.call_of_stack(rows.features.shape[:-1], batch, turn)
            keep = scored_tokens(mark, config)
            keep = keep if keep is None else keep.to(rows.features.device)
            return pooled(Rows(rows.features, keep), "last")
        if self.tap.token is not None:
            self.warn(
                f"The model uses {self.tap.location.name!r} at one token of each sequence, but all "
                "tokens count, since nothing says which. Pass `pool='last'` with a `mask=` that "
                "ends at that token."
            )
        return rows

    def _by_sequence(self, rows: Rows, batch: Batch) -> Rows:
        """Token `rows` with one sequence at each index of the first axis."""
        features, keep = rows.features, _mask_of(rows)
        if self.is_time_first:
            features, keep = features.transpose(0, 1), keep.transpose(0, 1)
        positions = batch.positions
        if positions is not None and (lengths := sequence_lengths(positions, keep)):
            keep = unpacked(keep.flatten()[:, None], lengths).features[..., 0]
            return Rows(unpacked(features.flatten(0, 1), lengths).features, keep)
        return Rows(features, None if rows.keep is None else keep)

    def _predicted(self, labels: Tensor, ids: Tensor) -> Tensor | None:
        """What the model predicts at each token, if `labels` for the tokens `ids` can show it."""
        if labels.shape != ids.shape or self.traits.has_two_sequences:
            return labels
        if self._label_shift == -1 and bool((labels >= 0).any()):
            self._label_shift = shift_of_labels(labels, ids)
        if self.traits.is_causal and self._label_shift == 0:
            return next_tokens(labels)
        # The inputs themselves may be shifted by the step, and other labels by a causal model.
        is_unclear = self._label_shift == (None if self.traits.is_causal else 0)
        return None if is_unclear and self.options.targets is None else labels

    def _learn_order(self, features: Tensor, batch: Batch, found: Mask | None) -> None:
        order, self._order, leading = self._order, None, features.shape[:-1]
        mask = None if found is None or found.is_lengths else found.values
        if len(leading) == 2 and leading[0] != leading[1]:
            self.is_time_first |= bool(order and order.is_time_first)
            if self.is_time_first or self.traits.may_put_time_first:
                self.is_time_first = leading[1] == batch.count_samples()
        elif len(leading) == 2 and order is not None:
            self.is_time_first = order.is_time_first
        if order is None:
            return
        if mask is not None and not self.traits.has_two_sequences:
            self._has_other_tokens = mask.shape in order.other_tokens
        if mask is not None and leading == (mask.numel(),):
            leading = mask.shape
        moved = [length in order.shuffled_lengths for length in leading[:2]]
        is_rearranged = order.is_rearranged and not (order.is_time_first and features.ndim == 3)
        self.samples_moved = moved[-1 if self.is_time_first else 0]
        self.tokens_moved = any(moved) or (len(leading) == 2 and is_rearranged)

    def _masked(self, rows: Rows, found: Mask) -> Rows:
        features, own, _ = rows
        is_automatic, is_flat = self.options.mask is None, features.ndim == 2
        if is_automatic and (own is not None or self._has_other_tokens):
            return rows
        mask = self._mask_for(features, found)
        mask = mask if own is None or mask.ndim < 2 else mask[:, : own.shape[1]]
        if is_flat and mask.ndim > 1 and not self._has_misfit:
            if len(features) == mask.numel():
                features = features.reshape(*mask.shape, -1)
            elif len(features) in (len(mask), len(found.values)):
                self._warn_of_an_unmasked_mean(mask)
                return rows  # The model has pooled the tokens.

        fits = mask.shape == features.shape[:-1][: mask.ndim]
        has_moved = self.tokens_moved if mask.ndim > 1 else self.samples_moved
        is_named = found.is_of_batch and not found.is_weak
        if is_automatic and is_named and (found.has_rivals or self.traits.has_two_sequences):
            problem = "the batch or model has several sequences, and no one `attention_mask`"
        elif is_automatic and is_flat and mask.ndim > 1 and self.traits.may_put_time_first:
            problem = "its tokens are flattened, and the model may have put time before batch"
        elif not fits:
            self._has_misfit = is_flat and len(features) != int((mask > 0).sum())
            shapes = tuple(rows.features.shape), tuple(found.values.shape)
            problem = "its shape {} does not fit a mask {}".format(*shapes)
        elif has_moved and is_automatic:
            problem = "the model reorders its rows, so the mask may not be in their order"
        else:
            if has_moved:
                self._warn_of_moved_rows("`mask=` is applied as it is, so give it in their order")
            keep = (mask.to(features.device) > 0)[(..., *[None] * (features.ndim - 1 - mask.ndim))]
            keep = keep.expand(features.shape[:-1])
            return Rows(features, keep if own is None else keep & own)
        real = int((mask > 0).sum())
        # A model may drop the padding itself, and a batch may have none.
        is_harmless = real == mask.numel() or (is_automatic and is_flat and real == len(features))
        if found.has_rivals or not is_harmless:
            self._warn_of_padding(problem, "`mask=`, a function from the batch to their mask")
        return Rows(features, own)

    def _mask_for(self, features: Tensor, found: Mask) -> Tensor:
        """With its axes as those of `features` are, if that can be told."""
        leading, is_found = features.shape[:-1], not callable(self.options.mask)
        is_found &= found.is_of_batch
        tokens = leading[0] // len(found.values) if len(leading) == 1 else leading[1]
        mask = found.for_tokens(leading[0] if self.is_time_first else tokens)
        if is_found and mask.ndim > 2 and mask.shape != leading[: mask.ndim]:
            mask = mask.flatten(end_dim=-2)  # (batch, choices, tokens) or (batch, 1, 1, tokens)
        if not self.is_time_first or mask.ndim != 2 or len(leading) != 2:
            return mask
        if leading[0] != leading[1]:
            self._needs_swapped_mask = mask.shape != leading
        return mask.T if is_found or self._needs_swapped_mask else mask

    def _look_for_padding(self, features: Tensor, batch: Batch) -> None:
        count = self._unmasked_calls = self._unmasked_calls + 1
        if features.ndim > 3 or (count > _CALLS_ALWAYS_SEARCHED and count.bit_count() > 1):
            return
        if names := signs_of_padding(batch.data, features.shape[:-1]):
            remedy = (
                f"`mask={names[0]!r}` if that holds the lengths of sequences padded at the end, or "
                "is true for real tokens. Otherwise pass a function from the batch to such a mask"
            )
            self._warn_of_padding(f"the batch's {' or '.join(map(repr, names))} marks some", remedy)

    def _targets_for(self, features: Tensor, targets: Tensor, calls: int) -> Tensor | None:
        rows, is_automatic = features.shape[:-1], self.options.targets is None
        if is_automatic:
            # Other calls may be on other samples, as with the negatives of a triplet.
            fitted = targets if calls == 1 and targets.shape == rows else None
        else:
            fitted = fitted_targets(targets, rows, may_be_swapped=self.traits.may_put_time_first)
        if fitted is not None and fitted.is_floating_point():
            check_affordable_targets(fitted.shape[-1], self.options.max_width)
        if fitted is None or not (self.tokens_moved if len(rows) > 1 else self.samples_moved):
            return fitted
        if not is_automatic:
            self._warn_of_moved_rows("`targets=` is applied as it is, so give them in their order")
            return fitted
        self._warn_of_moved_rows("They get no labels. Pass `targets=` in their order, or False")
        return None

    def _warn_of_an_unmasked_mean(self, mask: Tensor) -> None:
        shape = self.tap.shape
        is_sequence_map = shape is not None and len(shape) == 3 and shape[2] == mask.shape[-1]
        if is_sequence_map and self.tap.is_averaged and not bool((mask > 0).all()):
            remedy = "`transform=lambda out: out.mT` with `pool='mean'`"
            self._warn_of_padding("its features are the mean over the whole length", remedy)

    def _warn_of_padding(self, problem: str, remedy: str) -> None:
        name = self.tap.location.name
        is_backbone = self.options.layers is None and self.tap.location.layer
        if is_backbone and self.options.mask is not None:
            raise UnpairedError(f"`mask=` is not for its rows: {problem}.")
        self.warn(
            f"Padding counts as rows at {name!r}: {problem}. Pass {remedy}, or `mask=False` if "
            "there is no padding.",
            topic=f"padding: {problem}",
        )

    def _warn_of_moved_rows(self, consequence: str) -> None:
        name = self.tap.location.name
        self.warn(
            f"The model reorders the rows at {name!r}, as by sorting its batch. {consequence}."
        )


def pooled(rows: Rows, pool: str) -> Rows:
    """From (batch, tokens, ..., d), the "mean", "first" or "last" of each sequence's real rows.

    A sequence that has none does not count.
    """
    features = rows.features.flatten(1, -2)
    keep = _mask_of(rows).flatten(1)
    if pool == "mean":
        dtype = torch.promote_types(features.dtype, torch.float32)
        total = torch.where(keep[..., None], features, 0).sum(dim=1, dtype=dtype)
        features = total / keep.sum(dim=1, keepdim=True).clamp(min=1)
    else:
        places = torch.arange(1, keep.shape[1] + 1, device=keep.device)
        index = (keep * (places if pool == "last" else places.flip(0))).argmax(dim=1)
        features = features[torch.arange(len(features), device=keep.device), index]
    return Rows(features, None if rows.keep is None else keep.any(dim=1))


def distinct(calls: list[Rows]) -> list[Rows]:
    """`calls`, less each whose features are those of an earlier one."""
    kept: dict[tuple[torch.Size, float], list[Rows]] = {}
    found = []
    for call in calls:
        alike = kept.setdefault((call.features.shape, float(call.features.sum())), [])
        if not any(torch.equal(call.features, other.features) for other in alike):
            alike.append(call)
            found.append(call)
    return found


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
    lots = lots.to(keep.device, non_blocking=not keep.is_mps)
    return [rows.at((lots + 2 * keep).topk(max_rows).indices)]


def _mask_of(rows: Rows) -> Tensor:
    features, keep, _ = rows
    return features.new_ones(features.shape[:-1], dtype=torch.bool) if keep is None else keep
