"""The rules about labels: `no_signal` and `class`."""

from collections import Counter

import torch

from lightning_fk._diagnosis.evidence import LEAST_BATCHES, Evidence, Suspicion
from lightning_fk._diagnosis.measured import Measured
from lightning_fk._diagnosis.rows import HeadScore
from lightning_fk._stats import supervised
from lightning_fk._stats.labels import LEAST_ROWS_OF_A_CLASS
from lightning_fk._stats.supervised import Paired

LEAST_ROWS = 200  # On fewer, chance could hide a signal that is plain.
_SURE_BATCHES = 300
_FAINT, _TIMES_CHANCE = 0.03, 6
_PLAIN_ALIGNMENT, _PLAIN_CORRELATION, _PLAIN_LOSS, _DEVIATIONS = 0.1, 0.25, 0.9, 3
# A class that is never recognised is news only once the others mostly are. A rare one is learnt
# last, so the run has to end that way or go on so for some reports.
_GOOD_RECALL, _LOW_SPREAD, _REPORTS, _SURE_REPORTS = 0.6, 1e-3, 2, 8
_LEAST_INFORMATION, _LEAST_VOCABULARY, _NEAR_ENTROPY = 0.05, 8, 0.3
_REMEDY = (
    "Check that each input keeps its label when the data is shuffled, split and batched, and that "
    "preprocessing leaves something of the inputs. If all is well, try another learning rate."
)


def is_above_chance(paired: Paired) -> bool:
    return float(supervised.alignment(paired)) > _chance(paired)


def _chance(paired: Paired) -> float:
    """Twice the mean alignment over all orders of the labels, plus 8/n.

    That is at least five standard deviations above the mean.
    """
    return float(2 * supervised.chance_alignment(paired) + 8 / paired.num_samples)


class SignalRule:
    """A network can memorise any labels, so only new rows can show that they mean something.

    Those are the training rows of the first report, and the validation rows.
    """

    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._training: Measured | None = None
        self._validation: Measured | None = None
        self._is_silent = self._is_faint = self._transfers = False  # in the last of those two
        self._reports = 0

    def note_training(self, module: Measured, paired: Paired) -> None:
        self._training, self._is_silent = module, not is_above_chance(paired)
        self._reports += 1
        self._is_faint = module.of_labels["alignment"] < min(
            _FAINT, _TIMES_CHANCE * _chance(paired)
        )
        if self._evidence.began_silent is None:
            self._evidence.began_silent = self._is_silent

    def note_validation(self, module: Measured, paired: Paired, score: HeadScore | None) -> None:
        """Whether the linear probe holds on these samples, or by its `score` the head itself."""
        if module.linear_probe is None:
            return
        chance = _DEVIATIONS / float(paired.num_samples) ** 0.5
        # Where the rows are in clusters, any direction is correlated with their labels somewhat.
        by_clusters = min(_PLAIN_CORRELATION, module.of_labels["alignment"] ** 0.5 / 2)
        correlation = float(module.linear_probe.correlation(paired))
        predicts = score is not None and score.cross_entropy < _PLAIN_LOSS * score.label_entropy
        self._validation = module
        self._transfers = predicts or correlation > max(chance, by_clusters)
        self._evidence.has_generalised |= self._transfers

    def check(self) -> Suspicion | None:
        evidence, module = self._evidence, self._training
        if module is None or self._transfers or evidence.batches < LEAST_BATCHES:
            return None
        alignment = module.of_labels["alignment"]
        never_holds = self._validation is not None and not evidence.has_generalised
        symptom, remedy = "the features say nothing about the labels", _REMEDY
        # Without validation, what little a network has memorised looks like a signal.
        is_faint = evidence.began_silent and self._validation is None and self._is_faint
        if not (self._is_silent or is_faint):
            if not (never_holds and (evidence.began_silent or alignment > _PLAIN_ALIGNMENT)):
                return None
            symptom = "nothing that the features say about the training labels holds in validation"
            remedy += " Check that both sets number their classes alike."
        is_sure = evidence.batches >= _SURE_BATCHES and self._reports > 1
        curves = {"alignment": alignment}
        return module.suspicion("no_signal", symptom, curves, remedy, is_sure=is_sure)


def no_signal_in_tokens(module: Measured, score: HeadScore) -> Suspicion | None:
    """A language model that has learnt how frequent each token is, and predicts that everywhere.

    Its labels need not be known for this. `score` is that on the last training rows.
    """
    vocabulary = len(score.labels.unique())
    is_few = len(score.labels) < LEAST_ROWS or vocabulary < _LEAST_VOCABULARY
    # A sample's entropy reads low by about half its distinct tokens over its size.
    entropy = score.label_entropy + vocabulary / len(score.labels)
    is_on_its_way = score.cross_entropy > entropy + _NEAR_ENTROPY
    if is_few or is_on_its_way or score.information > _LEAST_INFORMATION:
        return None
    symptom = "the features say nothing about the labels, and all tokens get the same prediction"
    # A model that starts from scratch passes through this state.
    curves = module.kernel.scalars(["effective_rank"])
    return module.suspicion("no_signal", symptom, curves, _REMEDY, is_sure=False)


class ClassRule:
    """Names the classes that are never recognised, or whose rows are all the same."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._streaks: dict[tuple[str, str], Counter[int]] = {}

    def check(
        self, module: Measured, score: HeadScore | None, *, may_miss: bool
    ) -> Suspicion | None:
        """The head's own `score` overrules the linear probe. Unless `may_miss`, neither counts."""
        if (classes := module.by_class) is None:
            return None
        labels, sizes, recalls = classes.labels, classes.sizes, classes.recalls
        judge, curve = "the linear probe", "linear_probe_worst_recall"
        known = module.linear_probe.classes if module.linear_probe else None
        is_new = ~torch.isin(labels, labels if known is None else known.cpu())
        if score is not None:
            size = int(max(labels.max(), score.labels.max())) + 1
            sizes = score.labels.bincount(minlength=size)[labels]
            hits = score.labels[score.is_right].bincount(minlength=size)[labels]
            # Where the linear probe finds the class, the head is merely late.
            recalls, judge = torch.fmax(hits / sizes, recalls), "the head"
        is_missed = (sizes >= LEAST_ROWS_OF_A_CLASS) & (recalls == 0) & may_miss
        others_are_known = recalls[recalls > 0].sum() >= _GOOD_RECALL * (len(recalls) - 1)
        # One report is enough for a class that training does not have.
        absent = (
            labels[is_missed & is_new].tolist() if self._evidence.batches >= LEAST_BATCHES else []
        )
        # Of two classes, a rare one is often never the likelier, however good the model is.
        is_missed &= others_are_known & (len(labels) > 2)
        is_a_point = (classes.sizes >= LEAST_ROWS_OF_A_CLASS) & (classes.spreads < _LOW_SPREAD)
        missed, reports = self._lasting(module.prefix, "missed", labels[is_missed].tolist())
        points, _ = self._lasting(module.prefix, "point", labels[is_a_point].tolist())
        if missed := missed or _in_words(absent):
            symptom, is_sure = f"{judge} never recognises {missed}", reports >= _SURE_REPORTS
            # The linear probe's recalls leave out a class that it was not fitted on.
            curve = curve if curve in module.of_labels and not absent else "alignment"
            remedy = (
                "Check that the training set has that class, under that label. If it is rare, draw "
                "it more often or give it more weight."
            )
        elif points:
            symptom, is_sure, curve = f"all rows of {points} are the same", True, "min_class_spread"
            remedy = "Look for duplicates among its samples, or for a cue that gives it away."
        else:
            return None
        curves = {curve: module.of_labels[curve]}
        return module.suspicion("class", symptom, curves, remedy, is_sure=is_sure)

    def _lasting(self, prefix: str, kind: str, labels: list[int]) -> tuple[str, int]:
        """Those of `labels` that the last report had too, as words, and the longest streak."""
        before = self._streaks.get((prefix, kind), Counter())
        streaks = self._streaks[prefix, kind] = Counter({x: before[x] + 1 for x in labels})
        lasting = [label for label in labels if streaks[label] >= _REPORTS]
        return _in_words(lasting), max(streaks.values(), default=0)


def _in_words(labels: list[int]) -> str:
    more = f" and {len(labels) - 5} more" if len(labels) > 5 else ""
    return " and ".join(f"class {label}" for label in labels[:5]) + more
