"""The diagnosis of one run: what a tracked run calls, and how the ranks come to agree.

Unless the weights are sharded, there is no collective between reports, since ranks may run
different numbers of batches. The first rank warns at once of what it sees, and on several ranks
`findings` changes only at a report.
"""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from lightning_fk._diagnosis.course import Course
from lightning_fk._diagnosis.evidence import Evidence
from lightning_fk._diagnosis.exploding import exploding
from lightning_fk._diagnosis.generalisation import Comparison
from lightning_fk._diagnosis.judge import Judge
from lightning_fk._diagnosis.measured import Measured
from lightning_fk._diagnosis.rows import feature_shift, joined
from lightning_fk._diagnosis.signs import Loss, Share, Signs
from lightning_fk._diagnosis.weights import Weights
from lightning_fk._features.capture import Calls, Capture, Step
from lightning_fk._features.layers import has_running_statistics
from lightning_fk._features.taps import Tap
from lightning_fk._messages import Warner
from lightning_fk._output.curves import Scalars, is_validation, tag
from lightning_fk._output.findings import Finding, text_of
from lightning_fk._output.outputs import Outputs
from lightning_fk._stats.accumulator import Totals
from lightning_fk._stats.decomposition import Location

_DOING = "Diagnosing the run"


class Wishes(NamedTuple):
    """What the user's arguments ask of the diagnosis."""

    name: str  # of the monitor
    findings: bool
    curves: tuple[str, ...]
    has_targets: bool
    normalize: bool


class Extras(NamedTuple):
    """What the diagnosis adds to a report."""

    scalars: dict[str, Scalars]  # by layer
    losses: Scalars  # by names such as "val/loss"


class Diagnosis:
    """Does nothing before `begin`. No error in it ends the run. All ranks must call `report`."""

    def __init__(
        self, capture: Capture[Tap], wishes: Wishes, outputs: Outputs, warn: Warner
    ) -> None:
        self._capture, self._wishes, self._outputs, self._warn = capture, wishes, outputs, warn
        self._ranks, self._step = capture.host.ranks, 0
        self.has_begun = False
        self._first_batches: dict[str, Totals] = {}  # by prefix, until the judge has seen them
        self._start_from(Evidence())

    @property
    def gives_findings(self) -> bool:
        return self.has_begun and self._wishes.findings

    @property
    def suspects_a_fault(self) -> bool:
        """Whether the run would end with a finding, or its weights are leaping."""
        course, scales = self._signs.course, self._signs.scales("train")
        is_leaping = self._is_judge and exploding(course, scales, has_symptom=True)
        return bool(self._evidence.final_findings or is_leaping)

    def begin(self, evidence: Evidence, step: int) -> None:
        """Training begins at `step`, and adds to the `evidence` of any run that it resumes."""
        self.has_begun, self._step = True, step
        self._start_from(evidence)
        if self.gives_findings and (evidence.findings or evidence.batches):
            self._outputs.write_findings(evidence.findings, step)

    def watch(self, step: Step, source: str, only_if: Callable[[], bool] | None) -> None:
        """Have `step` also note what the main blocks return."""
        if self.has_begun:
            with self._warn.instead_of_failing(_DOING):
                if source == "train":
                    self._signs.before_training_batch()
                step.attach_too(
                    self._signs.watcher, lambda: self._signs.watcher.start_step(only_if)
                )

    def note_first_batch(
        self, source: str, totals: Callable[[], Mapping[Location, Totals]]
    ) -> None:
        if self._wishes.findings and self._ranks.is_first:
            with self._warn.instead_of_failing(_DOING):
                for at, own in totals().items():
                    self._first_batches[tag(f"{self._wishes.name}_{source}", at.layer)] = own
                while self.has_begun and self._first_batches:
                    self._judge.note_first_batch(*self._first_batches.popitem())

    def count(self, source: str, calls: Calls, batch: Any, step: int | None, loss: Loss) -> None:
        """At the end of a batch with these rows. Its `step` is by default the batches trained."""
        if not self.has_begun:
            return
        step = self._batches if step is None else step
        self._batches += source == "train"
        with self._warn.instead_of_failing(_DOING):
            has_read = self._signs.add(source, step, loss)
            if source == "train" or is_validation(source):
                self._signs.add_rows(source, calls, batch)
            if source == "train" and self._is_judge:
                self._judge.collapse.note_training_calls(calls)
                if has_read:
                    self._judge.on_batches()
        if self._judge.findings != self._said:
            self._say(self._judge.findings, step)

    def discard(self, source: str) -> None:
        if source != "train":
            self._signs.forget(source)

    def report(
        self,
        source: str,
        step: int,
        modules: Sequence[Measured],
        loss: float | None,
        *,
        has_same_weights: bool,
    ) -> Extras:
        """`loss` is one that the loop has for the whole pass on this rank."""
        if not self.has_begun:
            return Extras({}, {})
        share, extras, self._step = None, Extras({}, {}), step
        with self._warn.instead_of_failing(_DOING):
            share = self._signs.share(source)
            share = share if loss is None else share._replace(losses=[loss])
            share = share if has_same_weights else share._replace(recent={}, latest=None)
        shares: list[Share | None] = [None]
        with self._warn.instead_of_failing(_DOING):
            shares = self._ranks.gather_objects(share)
        final = self._evidence.final_findings
        if self._ranks.is_first and all(shares):
            with self._warn.instead_of_failing(_DOING):
                extras = self._judged(source, modules, list(filter(None, shares)))
                final = self._judge.final_findings()
        self.discard(source)
        agreed = Extras({}, {}), self._evidence.findings, self._evidence.final_findings
        with self._warn.instead_of_failing(_DOING):
            agreed = self._ranks.from_first((extras, self._judge.findings, final))
        extras, findings, self._evidence.final_findings = agreed
        self._judge.findings = list(findings)
        self._say(findings, step, is_agreed=True)
        return extras

    def end(self) -> None:
        """Count what was only suspected. It makes no collective."""
        if not self.gives_findings:
            return
        final = self._evidence.final_findings
        if self._ranks.is_alone and not self._signs.course.weights.is_sharded:
            with self._warn.instead_of_failing(_DOING):
                self._signs.catch_up("train")
                self._judge.on_batches()
                final = self._judge.final_findings()
        self._say(final, self._step, is_agreed=True)
        if not final and self._evidence.batches:
            self._outputs.write_findings([], self._step)

    def unchecked(self) -> dict[str, str]:
        """The kinds that could not be checked, each with what it lacked."""
        found = {finding.kind for finding in self._said}
        return {kind: lack for kind, lack in self._judge.unchecked().items() if kind not in found}

    def moves_by_statistics_alone(self, location: Location) -> bool:
        """Whether no weight before these features has moved, but a norm there keeps statistics."""
        course = self._signs.course
        blocks = course.blocks_until(location.name)[: -1 if location.reads_input else None]
        has_statistics = any(has_running_statistics(course.weights.blocks[x]) for x in blocks)
        return bool(course.batches) and has_statistics and not course.moved.intersection(blocks)

    def _start_from(self, evidence: Evidence) -> None:
        capture, wishes = self._capture, self._wishes
        course = Course(capture.host, Weights(capture.host.model), evidence, wishes.name)
        self._evidence, self._said = evidence, list(evidence.findings)
        self._batches = evidence.batches
        self._signs = Signs(capture, course, watches_blocks=wishes.findings)
        self._judge = Judge(capture, self._signs, has_targets=wishes.has_targets)
        self._is_judge = wishes.findings and self._ranks.is_first

    def _judged(self, source: str, modules: Sequence[Measured], shares: list[Share]) -> Extras:
        """On the first rank: measure the signs of a report, and put them to the rules."""
        signs, wishes, comparison = self._signs, self._wishes, None
        values = [loss for share in shares for loss in share.losses]
        losses = {f"{source}/loss": statistics.fmean(values)} if values else {}
        changes = signs.course.changes if source == "train" else {}
        curves = {(block, "weight_change"): change for block, change in changes.items()}
        for module in modules if is_validation(source) else ():
            recent = joined([share.recent.get(module.location) for share in shares])
            moments = module.kernel.moments
            size = feature_shift(recent, moments.mean, normalize=wishes.normalize)
            size = size if moments.num_samples else math.nan
            if math.isfinite(size):
                curves[module.location.layer, "feature_shift"] = size
            if module.location == signs.main:
                is_classifier = self._judge.is_classifier_of(module.labelled)
                comparison = Comparison.of(
                    module.kernel.head if is_classifier or not module.labelled else None,
                    size,
                    (
                        joined([x.latest for x in shares]),
                        joined([x.sample for x in shares]),
                    ),
                    (signs.course.loss, losses.get(f"{source}/loss")),
                    (signs.scales("train").latest, signs.scales(source).latest),
                )
                if is_classifier and not comparison.losses:
                    for name, score in zip(
                        ("train", source), comparison.scores or (), strict=False
                    ):
                        losses[f"{name}/head_cross_entropy"] = score.cross_entropy
        logged = {curve: value for curve, value in curves.items() if curve[1] in wishes.curves}
        if self._is_judge:
            origins = {
                "train": min(filter(None, (x.training_origin for x in shares)), default=None),
                source: min(filter(None, (x.origin for x in shares)), default=None),
            }
            self._judge.on_report(source, modules, origins, comparison)
            logged = self._judge.quoted(source) | logged
        scalars: dict[str, Scalars] = {}
        for (layer, name), value in logged.items():
            scalars.setdefault(layer, {})[name] = value
        return Extras(scalars, losses)

    def _say(self, findings: list[Finding], step: int, *, is_agreed: bool = False) -> None:
        """Write `findings` if they have changed, and warn of each new cause."""
        known, has_changed = {finding.kind for finding in self._said}, findings != self._said
        self._said = list(findings)
        if (is_agreed or self._ranks.is_alone) and findings != self._evidence.findings:
            self._evidence.findings, has_changed = list(findings), True
        if has_changed:
            self._outputs.write_findings(findings, step)
        for cause in findings:
            if cause.cause is None and cause.kind not in known:
                self._warn(text_of([x for x in findings if cause.kind in (x.kind, x.cause)]))
