"""The rules that compare validation with training: `shift` and `overfitting`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from torch import nn

from lightning_fk._diagnosis.blocks import INPUT
from lightning_fk._diagnosis.evidence import LEAST_BATCHES, Evidence, Suspicion
from lightning_fk._diagnosis.measured import Measured
from lightning_fk._diagnosis.rows import (
    HeadScore,
    like_weights,
    shift_within_classes,
)
from lightning_fk._features.layers import has_running_statistics
from lightning_fk._output.findings import number
from lightning_fk._stats.head import Head
from lightning_fk._stats.rows import Rows

_SHIFT, _SHIFT_WITH_SCALE, _SHIFT_WITHOUT_SCORES, _SCALE_RATIO = 0.3, 0.1, 1.5, 1.5
_PLAIN_SHIFT = 5.0
_MARGIN, _MARGIN_WITH_SCALE = 0.1, 0.03
_SURE_BATCHES = 100  # BatchNorm's statistics lag behind the weights until about then.
_RISE, _LOSS_GAP, _ACCURACY_GAP = 0.1, 0.4, 0.15
_RISE_OF_MEMORISING, _GAP_OF_MEMORISING, _RISE_OF_THE_FIRST_LOSS = 0.05, 0.3, 0.03
_LEAST_BATCHES_TO_MEMORISE, _NEAR_THE_START = 25, 0.9
_PREDICTS = 0.3  # The head is about these labels if it gets this share of the training rows right.


class Comparison(NamedTuple):
    """A validation pass against the last training batches. Each pair has training first."""

    losses: tuple[float, float] | None  # the user's own
    scores: tuple[HeadScore, HeadScore] | None
    feature_shift: float
    unexplained_shift: float  # by other shares of the classes
    training_variance: float  # in total, of the latest rows
    scales: Mapping[str, tuple[float, float]]  # of each block's output, in the order of the calls

    @classmethod
    def of(
        cls,
        head: Head | None,
        shift: float,
        rows: tuple[Rows | None, Rows | None],
        losses: tuple[float | None, float | None],
        scales: tuple[Mapping[str, float], Mapping[str, float]],
    ) -> Comparison:
        """From whatever is known of either side."""
        latest, sample = rows
        first, second = HeadScore.of(head, latest), HeadScore.of(head, sample)
        unexplained, variance = shift, math.nan
        if latest and sample and math.isfinite(shift) and len(sample.features):
            unexplained = min(shift, shift_within_classes(latest, sample))
            variance = float(latest.features.double().var(dim=0, correction=0).sum())
        return cls(
            None if losses[0] is None or losses[1] is None else (losses[0], losses[1]),
            (first, second) if first and second else None,
            shift,
            unexplained,
            variance,
            {name: (x, scales[1][name]) for name, x in scales[0].items() if name in scales[1]},
        )

    @property
    def accuracy_gap(self) -> float | None:
        """The head's on training less that on validation, with like shares of the classes.

        None unless the head is seen to predict the labels.
        """
        if self.scores is None or self.scores[0].accuracy < _PREDICTS:
            return None
        first, second = self.scores
        weights = like_weights(first.labels, second.labels)
        return float(weights[0][first.is_right].sum() - weights[1][second.is_right].sum())

    @property
    def best_losses(self) -> tuple[float, float] | None:
        """The user's own, or else the head's cross-entropy."""
        if self.losses is not None or self.scores is None:
            return self.losses
        return self.scores[0].cross_entropy, self.scores[1].cross_entropy

    def is_validation_worse(self, margin: float) -> bool | None:
        """By `margin` in accuracy, or five times that share of the loss. None if neither is known.

        Under strong augmentation, validation is the better of the two.
        """
        if (gap := self.accuracy_gap) is not None:
            return gap > margin
        if self.losses is None:
            return None
        return self.losses[1] - self.losses[0] > 5 * margin * abs(self.losses[0])


def shift(
    module: Measured,
    comparison: Comparison,
    blocks: Mapping[str, nn.Module],
    evidence: Evidence,
    *,
    has_lasted: bool,
    is_memorising: bool,
) -> Suspicion | None:
    """Validation features that are unlike training's, not by their classes alone, and do worse.

    A model that `is_memorising` labels without meaning sets its training rows a little apart.
    """
    unlike = (
        name
        for name, scales in comparison.scales.items()
        if max(scales) > _SCALE_RATIO * min(scales)
    )
    first = next(unlike, None)
    least, margin = (_SHIFT_WITH_SCALE, _MARGIN_WITH_SCALE) if first == INPUT else (_SHIFT, _MARGIN)
    is_worse = comparison.is_validation_worse(margin)
    least = _SHIFT_WITHOUT_SCORES if is_worse is None else least
    # A network of ReLUs gets scaled inputs right, and only its confidence is off.
    least = _PLAIN_SHIFT if is_worse is False or (is_memorising and first != INPUT) else least
    if not comparison.unexplained_shift > least or evidence.batches < LEAST_BATCHES:
        return None
    names = [name for name in comparison.scales if name != INPUT] or list(blocks)
    norms = (name for name in names if name in blocks and has_running_statistics(blocks[name]))
    remedy, block = "Prepare the validation inputs as the training inputs are prepared.", first
    if first == INPUT:
        training, validation = map(number, comparison.scales[INPUT])
        remedy += f" Their root mean square is {validation}, against {training} in training."
        block = names[0]
    elif norm := next(norms, None):
        remedy += (
            f" If they are, the running statistics of BatchNorm are off, from {first or norm!r} on."
            " Check its momentum, and that training batches are shuffled and not tiny."
        )
    else:
        remedy += " If they are, look for code that acts differently in eval mode."
    symptom, curves = "validation is unlike training", {"feature_shift": comparison.feature_shift}
    is_sure = has_lasted and evidence.batches >= _SURE_BATCHES
    found = module.suspicion("shift", symptom, curves, remedy, is_sure=is_sure)
    return found._replace(module=block or found.module)


def overfitting(
    module: Measured, comparison: Comparison, blocks: Mapping[str, nn.Module], evidence: Evidence
) -> Suspicion | None:
    """The validation loss has risen from its best, while the training loss went on falling."""
    if len(passes := evidence.validations) < 2 or evidence.batches < _LEAST_BATCHES_TO_MEMORISE:
        return None
    step, training_then, best = min(passes, key=lambda point: point[2])
    _, training, validation = passes[-1]
    may_lag = evidence.batches < _SURE_BATCHES and any(map(has_running_statistics, blocks.values()))
    if may_lag and best > _NEAR_THE_START * (evidence.first_loss or passes[0][1]):
        return None  # Validation has yet to see what the model has learnt.
    least = max(_RISE * abs(best), _RISE_OF_THE_FIRST_LOSS * abs(evidence.first_loss or 0))
    is_apart = comparison.losses and validation - training > _LOSS_GAP * abs(validation)
    accuracies = ""
    if comparison.scores and (gap := comparison.accuracy_gap) is not None:
        is_apart = gap > _ACCURACY_GAP
        least = _RISE_OF_MEMORISING * abs(best) if gap > _GAP_OF_MEMORISING else least
        first, second = (f"{score.accuracy:.0%}" for score in comparison.scores)
        accuracies = f" The head gets {first} of training right, and {second} of validation."
    if not (is_apart and training < training_then and validation > best + least):
        return None
    loss = "loss" if comparison.losses else "cross-entropy"
    symptom = (
        f"Validation was best at step {step:,}. Its {loss} has since risen from {number(best)} to "
        f"{number(validation)}, while that of training fell to {number(training)}.{accuracies}"
    )
    quoted = {}
    if math.isfinite(comparison.feature_shift):
        quoted[module.location.layer, "feature_shift"] = comparison.feature_shift
        symptom += f" {module.prefix}/feature_shift is {number(comparison.feature_shift)}"
    remedy = (
        f"Keep the weights of step {step:,}, as early stopping does. To get further, add data, "
        "augmentation, dropout or weight decay, and look for wrong labels."
    )
    is_sure = passes[-2][0] > step and passes[-2][2] > best + least and not may_lag
    name = module.location.name
    return Suspicion("overfitting", name, step, symptom.rstrip("."), remedy, is_sure, quoted)
