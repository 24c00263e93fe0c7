"""Pair each row of features with its mask and its target, or say why that cannot be done."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count

import torch
from torch import Tensor

from lightning_fk._features.batches import (
    Batch,
    Mask,
    are_lengths,
    check_affordable_targets,
    entries_of,
    fitted_targets,
    padding_token,
    signs_of_padding,
)
from lightning_fk._features.declared import (
    DeclaredPadding,
    ModelTraits,
    SeveralMasksError,
    Turn,
    ids_of,
    next_tokens,
    scored_tokens,
    shift_of_labels,
)
from lightning_fk._features.fewer_rows import by_sequence, distinct, moved, pooled
from lightning_fk._features.options import CaptureOptions
from lightning_fk._features.order import Order
from lightning_fk._features.taps import Tap
from lightning_fk._messages import Warner
from lightning_fk._stats.rows import Rows

# Looking at a batch's values for padding makes a GPU's host wait, so it is done ever more rarely.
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
    _calls: int = 0
    _are_lengths_too_long: bool = False
    _has_lengths_for_labels: bool | None = None
    _label_shift: int | None = -1  # see `shift_of_labels`, and −1 until it is known
    _distinct: dict[int, list[int]] = field(default_factory=dict)  # by the number of calls

    def __post_init__(self) -> None:
        self._declared = DeclaredPadding(self.tap, self.traits)

    @property
    def _may_wait(self) -> bool:
        return self._calls <= _CALLS_ALWAYS_SEARCHED or self._calls.bit_count() == 1

    def note_order(self, order: Order | None) -> None:
        self._order = order

    def without_repeated_calls(self, calls: list[Rows]) -> list[Rows]:
        """Comparing makes a GPU's host wait, so it is not tried again where it found nothing.

        Where it keeps finding repeats, a GPU's later steps are taken to have the same ones.
        """
        if len(calls) < 2 or self.tap.keeps_graph:
            return calls
        kept = self._distinct.get(len(calls), [])
        if len(kept) < len(calls) and (not kept or self._may_wait or calls[0].features.is_cpu):
            kept = self._distinct[len(calls)] = distinct(calls)
        return [calls[index] for index in kept]

    def paired(self, calls: list[Rows], batch: Batch) -> list[Rows]:
        """The rows of a batch's `calls`, which come with a mask only if they were packed."""
        if self._order and self._order.is_shared and not self.tap.keeps_graph:
            raise UnpairedError(
                "The model calls it at several depths, whose features would be mixed. Name the "
                "layers before it in `layers=`, and pass its function as `transform=`."
            )
        found = []
        for call, turn in zip(calls, _turns(calls), strict=True):
            self._calls += 1
            rows = self._real_rows(call, batch, turn)
            is_cut = call.keep is not None and rows.features.ndim > 2
            found.append(self._with_targets(rows, batch, len(calls), is_cut=is_cut))
        return found

    def _real_rows(self, rows: Rows, batch: Batch, turn: Turn) -> Rows:
        """One call's `rows` with their mask, or pooled to one for each sequence."""
        finds_mask, pool = self.options.mask is None and rows.keep is None, self.options.pool
        if self.traits.prompt_length:
            rows, batch = self._without_prompt(rows, batch)
        leading, mask = rows.features.shape[:-1], batch.mask
        if finds_mask and batch.declares_padding:
            mask = self._declared_mask(leading, batch, turn)
        self._learn_order(rows.features, batch, mask)
        if mask is not None:
            rows, self.mask_name = self._masked(rows, mask), mask.name
        if finds_mask and (mask is None or mask.is_weak):
            self._look_for_padding(rows, batch)
        if not pool and len(leading) == 2 and self.tap.location.reads_input:
            return self._scored(rows, batch, turn)
        if not pool or rows.features.ndim == 2:
            return rows
        if self.is_time_first:
            keep = None if rows.keep is None else rows.keep.transpose(0, 1)
            rows = Rows(rows.features.transpose(0, 1), keep)
        return pooled(by_sequence(rows, batch.positions), pool)

    def _with_targets(self, rows: Rows, batch: Batch, calls: int, *, is_cut: bool) -> Rows:
        """`is_cut` says that the rows were packed, and so end with their longest sequence."""
        if batch.targets is None:
            return rows
        targets = batch.targets.values
        if self._has_lengths_for_labels is None:
            is_automatic = self.options.targets is None
            self._has_lengths_for_labels = is_automatic and are_lengths(targets, batch.data)
        are_tokens = targets.ndim == 2 and not targets.is_floating_point()
        predicted = self._predicted(targets, batch) if are_tokens else targets
        if predicted is None or self._has_lengths_for_labels:
            return rows
        if is_cut and predicted.ndim > 1:
            predicted = predicted[:, : rows.features.shape[1]]
        return Rows(rows.features, rows.keep, self._targets_for(rows.features, predicted, calls))

    def _without_prompt(self, rows: Rows, batch: Batch) -> tuple[Rows, Batch]:
        """Less the tokens of a learned prompt, which are no data."""
        shape, tokens = rows.features.shape[:-1], 0 if batch.ids is None else batch.ids.shape[1]
        if not tokens or shape[1:] != (self.traits.prompt_length + tokens,):
            return rows, batch
        marks = [mark.of_last(tokens) if mark.shape == shape else mark for mark in batch.marks]
        return Rows(rows.features[:, -tokens:]), batch._replace(marks=marks)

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
            try:
                mark = self._declared.call_of_stack(rows.features.shape[:-1], batch, turn)
            except SeveralMasksError:
                raise UnpairedError(
                    "The model is given several masks of its shape, so the scored token of each "
                    "sequence is not known. Pass `pool='last'`, with their mask as `mask=`."
                ) from None
            keep = scored_tokens(mark, config)
            keep = None if keep is None else moved(keep, rows.features.device)
            if self.options.mask and rows.keep is not None:
                keep = rows.keep if keep is None else keep & rows.keep
            return pooled(Rows(rows.features, keep), "last")
        if self.tap.token is not None and rows.keep is not None and not self.options.mask:
            self.warn(
                f"The model uses {self.tap.location.name!r} at one token of each sequence, but all "
                "tokens count, since nothing says which. Pass `pool='last'` with a `mask=` that "
                "ends at that token."
            )
        return rows

    def _predicted(self, labels: Tensor, batch: Batch) -> Tensor | None:
        """What the model predicts at each token, if `labels` (batch, tokens) can show it."""
        is_given, ids = self.options.targets is not None, ids_of(batch, labels.shape)
        if self.traits.has_two_sequences:  # A layer may be the encoder's.
            return labels if is_given or self.tap.location.reads_input else None
        if ids is None:
            return labels if is_given else None
        if self._label_shift == -1 and bool((labels >= 0).any()):
            self._label_shift = shift_of_labels(labels, ids)
        if self.traits.is_causal and self._label_shift == 0:
            return next_tokens(labels)
        # The inputs themselves may be shifted by the step, and other labels by a causal model.
        is_unclear = self._label_shift == (None if self.traits.is_causal else 0)
        return labels if is_given or not is_unclear else None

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
        are_moved = [length in order.shuffled_lengths for length in leading[:2]]
        is_rearranged = order.is_rearranged and not (order.is_time_first and features.ndim == 3)
        self.samples_moved = are_moved[-1 if self.is_time_first else 0]
        self.tokens_moved = any(are_moved) or (len(leading) == 2 and is_rearranged)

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

        is_fitting = mask.shape == features.shape[:-1][: mask.ndim]
        has_moved = self.tokens_moved if mask.ndim > 1 else self.samples_moved
        is_named = found.is_of_batch and not found.is_weak
        if is_automatic and is_named and (found.has_rivals or self.traits.has_two_sequences):
            problem = "the batch or model has several sequences, and no one `attention_mask`"
        elif is_automatic and is_flat and mask.ndim > 1 and self.traits.may_put_time_first:
            problem = "its tokens are flattened, and the model may have put time before batch"
            features = rows.features  # In the mask's shape, they would be paired with its targets.
        elif not is_fitting:
            if self._may_wait:
                self._has_misfit = is_flat and len(features) != int((mask > 0).sum())
            shapes = tuple(rows.features.shape), tuple(found.values.shape)
            problem = "its shape {} does not fit a mask {}".format(*shapes)
        elif has_moved and is_automatic:
            problem = "the model reorders its rows, so the mask may not be in their order"
        else:
            if has_moved:
                self._warn_of_moved_rows("`mask=` is applied as it is, so give it in their order")
            keep = (moved(mask, features.device) > 0)[
                (..., *[None] * (features.ndim - 1 - mask.ndim))
            ]
            keep = keep.expand(features.shape[:-1])
            return Rows(features, keep if own is None else keep & own)
        if not self._may_wait:
            return Rows(features, own)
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
        tokens = leading[0] if self.is_time_first else tokens
        mask = found.for_tokens(tokens, is_checked=self._calls == 1 or self._are_lengths_too_long)
        self._are_lengths_too_long |= found.is_lengths and mask.shape[1] > tokens
        if is_found and mask.ndim > 2 and mask.shape != leading[: mask.ndim]:
            mask = mask.flatten(end_dim=-2)  # (batch, choices, tokens) or (batch, 1, 1, tokens)
        if (found.is_of_batch and not self.is_time_first) or (mask.ndim, len(leading)) != (2, 2):
            return mask
        if leading[0] != leading[1]:
            self._needs_swapped_mask = mask.shape != leading
        return mask.T if is_found or self._needs_swapped_mask else mask

    def _look_for_padding(self, rows: Rows, batch: Batch) -> None:
        features, keep, _ = rows
        if features.ndim > 3 or not self._may_wait or not (keep is None or keep.all()):
            return
        data = batch.data
        if batch.mask is not None:  # It and its tokens are those of another sequence.
            others = "attention_mask", "input_ids"
            data = {name: x for name, x in entries_of(data) if not name.endswith(others)}
        if names := signs_of_padding(data, features.shape[:-1]):
            remedy = (
                f"`mask={names[0]!r}` if that holds the lengths of sequences padded at the end, or "
                "is true for real tokens. Otherwise pass a function from the batch to such a mask"
            )
            self._warn_of_padding(f"the batch's {' or '.join(map(repr, names))} marks some", remedy)
        elif (token := padding_token(data, features.shape[:-1])) is not None:
            remedy = f"`mask=`, a function from the batch to `tokens != {token}`"
            self._warn_of_padding(f"sequences end in runs of the token {token}", remedy)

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
        if (
            is_sequence_map
            and self.tap.is_averaged
            and self._may_wait
            and not bool((mask > 0).all())
        ):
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


def _turns(calls: list[Rows]) -> list[Turn]:
    """For each of `calls`, its place among those of its shape, and how many those are."""
    if len(calls) == 1:
        return [(0, 1)]
    shapes = [call.features.shape for call in calls]
    counts, places = Counter(shapes), defaultdict[torch.Size, Iterator[int]](count)
    return [(next(places[shape]), counts[shape]) for shape in shapes]
