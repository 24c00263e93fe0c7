"""Put the signs and the reports of a run to the rules. Only the first rank does."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch.special import entr

from lightning_fk._diagnosis import collapse, labels
from lightning_fk._diagnosis.causes import extended
from lightning_fk._diagnosis.collapse import CollapseRule, Vitals
from lightning_fk._diagnosis.evidence import LEAST_BATCHES, Suspicion
from lightning_fk._diagnosis.exploding import exploding
from lightning_fk._diagnosis.generalisation import Comparison, overfitting, shift
from lightning_fk._diagnosis.labels import (
    ClassRule,
    SignalRule,
    is_above_chance,
    no_signal_in_tokens,
)
from lightning_fk._diagnosis.measured import Measured
from lightning_fk._diagnosis.not_learning import not_learning
from lightning_fk._diagnosis.scales import Origin, nonfinite
from lightning_fk._diagnosis.signs import Signs
from lightning_fk._features.capture import Capture
from lightning_fk._features.heads import count_outputs
from lightning_fk._features.taps import Tap
from lightning_fk._output.curves import tag
from lightning_fk._output.findings import KINDS, Finding, number
from lightning_fk._stats import supervised
from lightning_fk._stats.accumulator import Totals
from lightning_fk._stats.labels import Labelled

# What each kind needs before it can be checked, beside enough training batches.
_NEEDS = {
    "no_signal": f"{labels.LEAST_ROWS} training rows with class labels or `targets=`",
    "overfitting": "two validation passes with a loss or with labels",
    "shift": "a validation pass with the weights of training, and features that vary",
    "collapse": f"a report of {collapse.LEAST_ROWS} rows",
    "dead_units": f"a report of {collapse.LEAST_ROWS} rows",
    "class": "two reports with class labels",
}
_NEAR_CHANCE = 0.9
_NEED_BATCHES = "nonfinite", "exploding", "not_learning", "no_signal", "shift"


class Judge:
    """Holds each rule's latest suspicion for each source, and the findings that have been made."""

    def __init__(self, capture: Capture[Tap], signs: Signs, *, has_targets: bool) -> None:
        evidence = self._evidence = signs.course.evidence
        self.findings = list(evidence.findings)
        self._checked: set[str] = set()
        self.collapse = CollapseRule(capture, evidence)
        self._signal, self._classes = SignalRule(evidence), ClassRule(evidence)
        self._capture, self._signs, self._has_targets = capture, signs, has_targets
        self._suspicions: dict[tuple[str, str], Suspicion] = {}  # by rule and source
        self._training_reports = self._reports_with_classes = 0
        self._chance_loss = math.inf  # of a classifier that knows only the shares of its classes
        self._first_validation: str | None = None  # Further loaders may differ on purpose.

    def final_findings(self) -> list[Finding]:
        """What the findings will be if the run ends now."""
        return extended(self.findings, self._suspicions.values(), is_final=True)

    def unchecked(self) -> dict[str, str]:
        """The kinds that could not be checked, each with what it lacked."""
        lacks = dict.fromkeys(_NEED_BATCHES, f"{LEAST_BATCHES} training batches")
        lacks = lacks | _NEEDS if self._has_trained_enough else _NEEDS | lacks
        return {kind: lacks[kind] for kind in KINDS if kind not in self._checked}

    def quoted(self, source: str) -> dict[tuple[str, str], float]:
        """The curves of `source` that a finding quotes, by layer and name."""
        kinds = {finding.kind for finding in self.findings}
        own = (x for (_, at), x in self._suspicions.items() if at == source and x.kind in kinds)
        return {curve: value for suspicion in own for curve, value in suspicion.quoted.items()}

    def note_first_batch(self, prefix: str, totals: Totals) -> None:
        """Start from a source's first batch, as the features may collapse before its report."""
        alignment = 0.0
        if totals.labelled is not None:
            paired = totals.labelled.paired()
            # On few rows, much of the alignment is chance.
            chance = supervised.chance_alignment(paired)
            alignment = max(float(supervised.alignment(paired) - 2 * chance), 0.0)
            if prefix.partition("/")[0].endswith("_train"):
                self._evidence.began_with_signal |= is_above_chance(paired)
        if prefix not in self._evidence.best_vitals:
            self.collapse.note(prefix, Vitals.of(totals.unit or totals.sample, alignment))

    def on_batches(self) -> None:
        """Apply the rules that need no report."""
        course, scales = self._signs.course, self._signs.scales("train")
        if course.batches:
            self._checked |= {"nonfinite", "exploding"}
            self._mark("not_learning", self._has_trained_enough)
            if scales.has_nonfinite_loss or course.spoilt_block:
                self._note_nonfinite(scales.origin)
            head, starts_graph = self._capture.head, self._signs.watcher.starts_graph
            name = head.location.name if head else None
            idle = not_learning(
                course,
                starts_graph,
                name,
                self._training_reports,
                is_at_chance=self._is_at_chance(),
            )
            self._note("not_learning", "train", idle)
            self._note("exploding", "train", exploding(course, scales) or self._harmful_leap())
        self.findings = extended(self.findings, self._suspicions.values(), is_final=False)

    def on_report(
        self,
        source: str,
        modules: Sequence[Measured],
        origins: Mapping[str, Origin | None],
        comparison: Comparison | None,
    ) -> None:
        """`origins` are the earliest of any rank, by source. Validation has a `comparison`."""
        self._training_reports += source == "train"
        self._check_rows_are_finite(source, modules, origins)
        modules = [x for x in modules if x.kernel.moments.num_samples >= collapse.LEAST_ROWS]
        self._checked |= {"collapse", "dead_units"} if modules else set()
        follows_weights = len(self._signs.course.changes) > 1
        sick = [self.collapse.check(x, follows_weights=follows_weights) for x in modules]
        first = min(filter(None, sick), key=lambda found: not found.is_sure, default=None)
        self._note("collapse", source, first)
        if comparison is not None:
            self._first_validation = self._first_validation or source
        for module in filter(lambda module: module.location == self._signs.main, modules):
            if module.by_class is not None:
                self._check_classes(source, module, comparison)
            if module.labelled and (self._has_targets or self.is_classifier_of(module.labelled)):
                self._check_signal(source, module, module.labelled, comparison)
            if comparison is not None and source == self._first_validation:
                self._check_validation(source, module, comparison)
        self.on_batches()

    def is_classifier_of(self, labelled: Labelled | None) -> bool:
        """Whether the head has about one output for each class, so that these are its labels."""
        outputs = count_outputs(self._capture.host.model, self._capture.head)
        if labelled is None or labelled.classes is None or self.collapse.trains_on_views:
            return False
        classes = int(labelled.classes.sizes.nonzero().max()) + 1
        return outputs is not None and classes <= max(outputs, 2) <= 2 * classes

    @property
    def _has_trained_enough(self) -> bool:
        return self._evidence.batches >= LEAST_BATCHES

    def _mark(self, kind: str, was_checked: bool) -> None:
        if was_checked:
            self._checked.add(kind)

    def _note(self, rule: str, source: str, suspicion: Suspicion | None) -> None:
        self._suspicions.pop((rule, source), None)
        if suspicion is not None:
            self._suspicions[rule, source] = suspicion

    def _is_at_chance(self) -> bool:
        evidence, loss = self._evidence, self._signs.course.loss
        if loss is None and evidence.validations:
            _, loss, _ = evidence.validations[-1]
        return evidence.began_silent is False and (loss or 0) > _NEAR_CHANCE * self._chance_loss

    def _harmful_leap(self) -> Suspicion | None:
        """`exploding`, if it would explain what the features show. It is as sure as they are."""
        rules, evidence = {rule for rule, _ in self._suspicions}, self._evidence
        is_silent, had_signal = (
            "no_signal" in rules,
            evidence.began_with_signal or evidence.is_pretrained,
        )
        has_symptom = "collapse" in rules or (is_silent and had_signal)
        course, scales = self._signs.course, self._signs.scales("train")
        found = exploding(course, scales, has_symptom=has_symptom, is_silent=is_silent)
        return found and found._replace(is_sure=False)

    def _check_rows_are_finite(
        self, source: str, modules: Sequence[Measured], origins: Mapping[str, Origin | None]
    ) -> None:
        self._checked.add("nonfinite")
        scales, course = self._signs.scales("train"), self._signs.course
        if scales.has_nonfinite_loss or course.spoilt_block:
            self._note_nonfinite(origins["train"])
        elif bad := [module for module in modules if module.kernel.counts["nonfinite_rows"]]:
            count, step = bad[0].kernel.counts["nonfinite_rows"], bad[0].step
            side = "input" if bad[0].location.reads_input else "output"
            origin = origins[source] or Origin(step, bad[0].location.name, side)
            origin = origin if source == "train" else origin._replace(step=step)
            quote = f"{bad[0].prefix}/nonfinite_rows is {number(count)}"
            self._note("nonfinite", source, nonfinite(origin, source, quote))
        elif source == "train":
            scales.origin = None  # It did no harm, so it is not that of a later NaN.

    def _note_nonfinite(self, origin: Origin | None) -> None:
        course = self._signs.course
        block = course.spoilt_block or (self._signs.main.name if self._signs.main else "")
        origin = origin or Origin(course.step, block, "weights")
        found = nonfinite(origin._replace(block=origin.block or block), "train")
        quoted = found.module if found.module in course.changes else block
        earlier = self._suspicions.get(("nonfinite", "train"))
        if earlier is None or found.step < earlier.step:
            self._note("nonfinite", "train", course.quoting(found, quoted))
            # Another rank may have met it a step before it reached this one.
            self.findings = [
                x if x.kind != "nonfinite" or x.step <= found.step else self._moved(x, found)
                for x in self.findings
            ]

    def _moved(self, finding: Finding, found: Suspicion) -> Finding:
        (new,) = extended([], [found], is_final=True)
        return replace(finding, step=new.step) if finding.cause else new

    def _check_classes(self, source: str, module: Measured, comparison: Comparison | None) -> None:
        is_classifier, score = self.is_classifier_of(module.labelled), None
        if is_classifier and source == "train" and module.by_class is not None:
            self._chance_loss = float(
                entr(module.by_class.sizes / module.by_class.sizes.sum()).sum()
            )
        if is_classifier and comparison and comparison.scores:
            score = comparison.scores[1]
        # A classifier is judged by its own outputs, which only validation has.
        may_miss = score is not None or not is_classifier
        self._note("class", source, self._classes.check(module, score, may_miss=may_miss))
        self._reports_with_classes += 1
        self._mark("class", self._reports_with_classes > 1)

    def _check_signal(
        self, source: str, module: Measured, labelled: Labelled, comparison: Comparison | None
    ) -> None:
        if labelled.rows.num_samples >= labels.LEAST_ROWS:
            if source == "train":
                self._signal.note_training(module, labelled.paired())
                self._mark("no_signal", self._has_trained_enough)
            elif source == self._first_validation:
                score = comparison.scores[1] if comparison and comparison.scores else None
                self._signal.note_validation(module, labelled.paired(), score)
        # Features that have died or collapsed say nothing, whatever the labels are.
        is_sick = any(rule == "collapse" for rule, _ in self._suspicions)
        is_constant = not module.kernel.moments.variances().any()
        is_lost = is_sick and (self._evidence.began_with_signal or is_constant)
        self._note("no_signal", "train", None if is_lost else self._signal.check())

    def _check_validation(self, source: str, module: Measured, comparison: Comparison) -> None:
        evidence, blocks = self._evidence, self._signs.course.weights.blocks
        self._mark("shift", self._has_trained_enough and math.isfinite(comparison.feature_shift))
        has_lasted = ("shift", source) in self._suspicions
        is_memorising = bool(evidence.began_silent) and ("no_signal", "train") in self._suspicions
        found = shift(
            module, comparison, blocks, evidence, has_lasted=has_lasted, is_memorising=is_memorising
        )
        # Against training features that hardly vary, any difference is large.
        prefix = tag(f"{self._signs.course.name}_train", module.location.layer)
        highest = (
            Vitals(*evidence.best_vitals[prefix]).variance if prefix in evidence.best_vitals else 0
        )
        is_sick = ("collapse", "train") in self._suspicions
        is_sick |= collapse.has_shrunk(comparison.training_variance, highest)
        self._note("shift", source, None if is_sick else found)
        if (losses := comparison.best_losses) and math.isfinite(sum(losses)):
            # After a new best, the advice to keep earlier weights would do harm.
            if all(losses[1] < earlier for *_, earlier in evidence.validations):
                self.findings = [x for x in self.findings if "overfitting" not in (x.kind, x.cause)]
            evidence.validations.append((module.step, *losses))
            self._note("overfitting", source, overfitting(module, comparison, blocks, evidence))
            is_scored = bool(comparison.losses) or comparison.accuracy_gap is not None
            self._mark("overfitting", is_scored and len(evidence.validations) > 1)
        head = self._capture.head
        may_be_tokens = module.labelled is None or (head is not None and head.has_tokens)
        if may_be_tokens and comparison.scores and self._has_trained_enough:
            self._checked.add("no_signal")
            self._note("no_signal", source, no_signal_in_tokens(module, comparison.scores[0]))
