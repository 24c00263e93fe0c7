"""What a model and a batch declare of their tokens: padding, borders, and what is predicted."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from lightning_fk._features.batches import Batch, Mask
from lightning_fk._features.marks import Mark, fits
from lightning_fk._features.modules import is_within
from lightning_fk._features.taps import Tap

Turn = tuple[int, int]  # which of a batch's calls with rows of one shape this is, and how many
_LEAST_STEPS = 5  # Fewer calls may be views of the same samples.


class ModelTraits(NamedTuple):
    has_two_sequences: bool
    may_put_time_first: bool
    is_causal: bool  # whether it is a language model that predicts each next token
    prompt_length: int  # how many learned tokens peft puts before the data
    classifiers: dict[nn.Module, Any]  # the config of each sequence classifier, by its children

    @classmethod
    def of(cls, model: nn.Module) -> ModelTraits:
        modules: list[Any] = list(model.modules())
        configured = [module for module in modules if "config" in vars(module)]
        has_two = any(getattr(x.config, "is_encoder_decoder", False) for x in configured)
        generates = any(hasattr(x, "can_generate") and x.can_generate() for x in configured)
        prompts = [x.active_peft_config for x in modules if _has_prompt(x)]
        prompts = [x for x in prompts if "PREFIX" not in str(x.peft_type)]  # A prefix is no token.
        classifiers = {y: x.config for x in configured if _is_classifier(x) for y in x.children()}
        return cls(
            has_two,
            any(vars(module).get("batch_first") is False for module in modules),
            generates and not has_two,
            sum(prompt.num_virtual_tokens for prompt in prompts),
            classifiers,
        )


class SeveralMasksError(ValueError):
    """The model was given several masks that fit some rows, and nothing says which is theirs."""


@dataclass
class DeclaredPadding:
    """Finds the mask of one module's rows where the user has given none.

    In this order, it takes the batch's one `attention_mask`, the one that the model is given within
    the step, an Embedding's `padding_idx`, and the ignored labels. A decoder's tokens are made from
    the labels, so there the labels come before `padding_idx`.
    """

    tap: Tap
    traits: ModelTraits
    _embedding: str | None = None  # that alone has fitted the rows of an earlier batch
    _has_other_length: bool = False  # than the labels, in an earlier batch

    def mask(self, rows: torch.Size, batch: Batch, turn: Turn) -> Mask | None:
        has_two, own = self.traits.has_two_sequences, batch.mask
        is_sole = own is not None and not (own.has_rivals or has_two)
        if own is not None and is_sole and fits(own.values.shape, rows):
            return own
        call = self.call_of_stack(rows, batch, turn)
        if call is not None and call.attention_mask is not None:
            return Mask(call.attention_mask, f"given to {call.path}", is_of_batch=False)
        stacks = [mark.path for mark in batch.marks if mark.padding_idx is None]
        # The pairing says why the batch's mask does not serve, unless the calls have settled that.
        is_settled = not is_sole and (call is not None or (has_two and bool(stacks)))
        if own is not None and not is_settled:
            return own
        # The labels are those of the sequence that the model reads last.
        by_labels = (
            self._by_labels(rows, batch) if call is None or call.path == stacks[-1] else None
        )
        if has_two and by_labels is not None:
            return by_labels
        return self._by_padding_idx(rows, batch, turn) or by_labels

    def call_of_stack(self, rows: torch.Size, batch: Batch, turn: Turn) -> Mark | None:
        """The call that made the rows: the last around or within a layer, or before the head."""
        found = [x for x in batch.marks if x.padding_idx is None and fits(x.shape, rows)]
        if not found:
            return None
        path = self.tap.place.path
        related = [x for x in found if is_within(path, x.path) or is_within(x.path, path)]
        if self.tap.reads_input or related:
            last = (found if self.tap.reads_input else related)[-1]
            found = [mark for mark in found if mark.path == last.path]
        return self._in_turn(found, turn)

    def _by_padding_idx(self, rows: torch.Size, batch: Batch, turn: Turn) -> Mask | None:
        found = [x for x in batch.marks if x.padding_idx is not None and fits(x.shape, rows)]
        # One id for each sample is no sequence, unless the model goes through it step by step.
        if not len(found) == turn[1] >= _LEAST_STEPS:
            found = [mark for mark in found if len(mark.shape) > 1 and mark.shape[1] > 1]
        if len({mark.path for mark in found}) == 1:
            self._embedding = found[0].path
        found = [mark for mark in found if mark.path == self._embedding] or found
        if not found:
            return None
        mask = self._in_turn(found, turn).mask()
        return None if mask is None else Mask(mask, "padding_idx", is_of_batch=False)

    def _by_labels(self, rows: torch.Size, batch: Batch) -> Mask | None:
        """The tokens up to the last that is scored. Those before it, as in a prompt, are real."""
        if (is_scored := batch.scored) is None:
            return None
        self._has_other_length |= not fits(is_scored.shape, rows)
        if self._has_other_length:
            return None
        keep = is_scored.flip(1).cumsum(dim=1).flip(1) > 0
        # Labels with gaps, as for masked tokens, may be ignored on real tokens at the end too.
        has_gaps = ((is_scored.cumsum(dim=1) > 0) & keep & ~is_scored).any()
        if (positions := batch.positions) is not None and positions.shape == keep.shape:
            # Packed sequences are padded by one more sequence, of which nothing is scored.
            starts = torch.arange(keep.shape[1], device=keep.device) - positions.to(keep.device)
            has_gaps = has_gaps & (starts < keep.sum(dim=1, keepdim=True))
        return Mask(keep | has_gaps, "ignored labels", is_weak=True)

    def _in_turn(self, marks: Sequence[Mark], turn: Turn) -> Mark:
        index, count = turn
        is_of_one_module = len({mark.path for mark in marks}) == 1
        is_last = self.tap.reads_input and len(marks) > count
        if is_of_one_module and (len(marks) == count or is_last):
            return marks[index - count]
        first, *others = (mark.mask() for mark in marks)
        if all(_are_equal(first, other) for other in others):
            return marks[0]
        raise SeveralMasksError


def scored_tokens(mark: Mark | None, config: Any) -> Tensor | None:
    """The tokens of which a classifier of transformers scores the last, or None for all."""
    pad_id = config.get_text_config().pad_token_id
    return None if mark is None or mark.ids is None or pad_id is None else mark.ids != pad_id


def shift_of_labels(labels: Tensor, ids: Tensor) -> int | None:
    """0 if the scored `labels` (batch, tokens) are the `ids`, 1 if the next ids, and else None."""
    ids = ids.to(labels.device)
    for shift in (0, 1):
        own, later = labels[:, : labels.shape[1] - shift], ids[:, shift:]
        if ((own == later) | (own < 0)).all():
            return shift
    return None


def ids_of(batch: Batch, shape: torch.Size) -> Tensor | None:
    """The tokens of this `shape` that the model has read, if the batch or a call shows them."""
    found = batch.ids, *(mark.ids for mark in batch.marks)
    return next((ids for ids in found if ids is not None and ids.shape == shape), None)


def next_tokens(labels: Tensor) -> Tensor:
    return pad(labels[:, 1:], (0, 1), value=-1)


def _is_classifier(module: nn.Module) -> bool:
    """Whether `module` runs the `forward` of one of transformers' sequence classifiers."""
    forward = type(module).forward
    is_theirs = getattr(forward, "__module__", "").startswith("transformers.")
    return is_theirs and "ForSequenceClassification" in getattr(forward, "__qualname__", "")


def _has_prompt(module: nn.Module) -> bool:
    return "prompt_encoder" in module._modules and hasattr(module, "active_peft_config")


def _are_equal(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None or first is second:
        return first is second
    return torch.equal(first > 0, second.to(first.device) > 0)
