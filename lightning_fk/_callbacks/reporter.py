"""Turn the totals of one source into results, and those into scalars and alerts."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import pytorch_lightning as pl
import torch
from torch import Tensor

from lightning_fk._callbacks.publisher import Publisher
from lightning_fk._callbacks.recorder import HEAD, Recorder
from lightning_fk._capture.snapshot import Snapshot
from lightning_fk._messages import Warner
from lightning_fk._reporting.alerts import Alerts
from lightning_fk._reporting.board import prefix_of
from lightning_fk._stats import summaries, supervised
from lightning_fk._stats.accumulator import Totals
from lightning_fk._stats.decomposition import Decomposition
from lightning_fk._stats.head import Head, Ridge
from lightning_fk._stats.kernel import FeatureKernel, decomposition_of
from lightning_fk._stats.labels import Labelled
from lightning_fk._stats.moments import Moments
from lightning_fk._stats.summaries import OF_HEAD, OF_LABELS, OF_LINEAR_PROBE, Selection
from lightning_fk._stats.supervised import LinearProbe, Paired

_UNSEEN_SHARE, _ROWS_TO_WARN_OF_UNSEEN = 0.1, 32
_NO_LABELS = (
    "its rows do not plainly have one integer class each. Pass `targets=`, a function from a batch "
    "to classes or to floats, or `targets=False`"
)
_NO_TARGETS = (
    "`targets` gave none that fit its rows. For features (..., d), return classes (...), or floats "
    "(...) or (..., k), with the axes in the model's own order"
)


@dataclass(frozen=True)
class Reported:
    """The monitor's arguments that say what to make of the rows."""

    selection: Selection
    ridge: Ridge
    centered: bool
    num_eigenvalues: int
    alerts: bool
    figures: bool
    has_probe: bool
    name: str


@dataclass
class Memory:
    """What a monitor keeps from one run to the next."""

    latest: dict[str, FeatureKernel] = field(default_factory=dict)
    warn: Warner = field(default_factory=Warner)
    start: Snapshot | None = None  # what drift is measured from


class Reporter:
    def __init__(
        self, trainer: pl.Trainer, recorder: Recorder, reported: Reported, memory: Memory
    ) -> None:
        self._trainer = trainer
        self._recorder = recorder
        self._reported = reported
        self._latest, self._warn = memory.latest, memory.warn
        self._warn_on_rank_zero = memory.warn.only_if(trainer.is_global_zero)
        self.publisher = Publisher(trainer, reported.name, reported.figures, memory.warn)
        self.why_no_fit: str | None = None  # of the linear probe
        self._alerts: Alerts | None = None
        if reported.alerts and trainer.state.fn == "fit" and trainer.is_global_zero:
            self._alerts = Alerts(recorder.count_outputs())

    def note_first_batch(self) -> None:
        """The features may have collapsed by the first report already."""
        if self._alerts is None:
            return
        with self._warn.instead_of_failing("Looking for a collapse"):
            for key in self._recorder.keys:
                sample, unit, labelled = self._recorder.own_totals("train", key)
                self._alerts.note_first_batch(
                    self._recorder.module_of(key), unit or sample, labelled
                )

    def report(
        self,
        source: str,
        found: Mapping[str, Totals],
        head: Head | None,
        *,
        holdout: Moments | None = None,
        extras: Mapping[str, Mapping[str, float]] | None = None,
    ) -> None:
        """`extras` are further scalars, by layer."""
        self._recorder.explain_missing(source, found)
        if not found:
            return
        logged_as, selection = f"{self._reported.name}_{source}", self._reported.selection
        kernels, alignments = {}, {}
        scalars = {key: dict(named) for key, named in (extras or {}).items()}
        for key, (sample, unit, labelled) in found.items():
            prefix = prefix_of(logged_as, key)
            kernel = self._latest[prefix_of(source, key)] = FeatureKernel(
                Decomposition(
                    sample,
                    head if key == HEAD else None,
                    holdout if key == HEAD else None,
                    self._reported.ridge,
                    self._reported.centered,
                    unit,
                    self._recorder.source_of(key),
                )
            )
            named = scalars.setdefault(key, {})
            with self._warn.instead_of_failing(f"Computing {prefix}"):
                named |= self._of_kernel(kernel, prefix)
                kernels[key] = kernel
            if self._recorder.watched.targets is not False:
                with self._warn.instead_of_failing(f"Comparing {prefix} with its labels"):
                    values = self._of_labels(labelled, source, key)
                    alignments[key] = values.get("alignment", 0.0)
                    named |= {name: values[name] for name in selection.names if name in values}

        self.publisher.log(logged_as, scalars)
        # One kind of source is drawn, since the pictures of the others would look the same.
        is_evaluated = self._trainer.state.fn != "fit" or self._trainer.enable_validation
        stand_in = "probe" if self._reported.has_probe else "train"
        draws = source not in ("train", "probe") if is_evaluated else source == stand_in
        self.publisher.show(logged_as, kernels, draws=draws, has_norms=selection.has_any(OF_HEAD))
        self._look_for_collapse(logged_as, kernels, alignments)

    def _of_kernel(self, kernel: FeatureKernel, prefix: str) -> dict[str, float]:
        selection = self._reported.selection
        scalars = (
            decomposition_of(kernel).scalars(selection.names) | decomposition_of(kernel).counts
        )
        leading = kernel.eigenvalues[: self._reported.num_eigenvalues].tolist()
        scalars |= {f"eigenvalue_{i}": value for i, value in enumerate(leading, start=1)}
        for name, function in selection.functions.items():
            with self._warn.instead_of_failing(f"The function {name!r} in `metrics`"):
                scalars[name] = summaries.call(name, function, kernel)
        if self._trainer.is_global_zero:
            self._warn.nonfinite_rows(int(scalars["nonfinite_rows"]), prefix)
            if not self._trainer.fast_dev_run:  # type: ignore[attr-defined]
                rows, width = kernel.num_samples, kernel.num_features
                selection.warn_of_few_rows(rows, width, prefix, self._warn)
        return scalars

    def _of_labels(self, labelled: Labelled | None, source: str, key: str) -> dict[str, float]:
        """With the alignment even if it was not picked, since the alerts need it."""
        prefix = prefix_of(f"{self._reported.name}_{source}", key)
        if reason := self.why_unusable(labelled):
            self._say(f"Alignment, NC1 and the linear probe are left out of {prefix}: {reason}.")
            return {}
        assert labelled is not None
        paired, selection = labelled.paired(), self._reported.selection
        values = {"alignment": supervised.alignment(paired)}
        if labelled.classes is not None and "nc1" in selection.names:
            values["nc1"] = supervised.nc1(paired)
        if source.startswith("val") and selection.has_any(OF_LINEAR_PROBE):
            values |= self._score(self._recorder.linear_probes.get(key), labelled, paired, prefix)
        return {name: float(value) for name, value in values.items()}

    def _score(
        self, probe: LinearProbe | None, labelled: Labelled, paired: Paired, prefix: str
    ) -> dict[str, Tensor]:
        if probe is None or (probe.classes is None) != (labelled.classes is None):
            reason = self.why_no_fit or "the rows to fit it on had no such labels"
            self._say(
                f"The linear probe is left out of {prefix}: {reason}. Pass a labelled `probe=`.",
                topic="linear probe",
            )
            return {}
        if probe.classes is None or paired.classes is None or labelled.classes is None:
            return {"linear_probe_r2": probe.r_squared(paired)}
        unseen = paired.target_mean[~torch.isin(paired.classes, probe.classes)].sum()
        if unseen > _UNSEEN_SHARE and paired.num_samples >= _ROWS_TO_WARN_OF_UNSEEN:
            self._warn_on_rank_zero(
                f"The linear probe reads low: {unseen:.0%} of the rows in {prefix} have a class "
                "that it was not fitted on. Pass a `probe=` with all classes of this task.",
                topic="unseen classes",
            )
        accuracy = labelled.classes.correct.double() / paired.num_samples
        return {"linear_probe_accuracy": accuracy}

    def why_unusable(self, labelled: Labelled | None) -> str | None:
        watched = self._recorder.watched
        if labelled is None:
            return _NO_TARGETS if watched.targets else _NO_LABELS
        if labelled.classes is None:
            return None
        if labelled.classes.over_limit:
            return (
                f"some labels are not below `max_classes={watched.max_classes}`. Raise it, at "
                f"{8 * labelled.width:,} bytes a class, or pass `ignore_index=`"
            )
        if labelled.classes.counts.count_nonzero() < 2:
            return "all rows have one class"
        if watched.targets is None and labelled.classes.counts.max() < 2:
            return "no label occurs twice, so they may be indices. If not, pass `targets=`"
        return None

    def _say(self, message: str, topic: str = "labels") -> None:
        """Once: as a warning if the user asked for the label values, and else in the log."""
        if self._recorder.watched.targets or self._reported.selection.spelled_out & {*OF_LABELS}:
            self._warn_on_rank_zero(message, topic=topic)
        elif self._trainer.is_global_zero:
            self._warn.inform(message, topic=topic)

    def _look_for_collapse(
        self,
        logged_as: str,
        kernels: Mapping[str, FeatureKernel],
        alignments: Mapping[str, float],
    ) -> None:
        if self._alerts is None:
            return
        messages = []
        with self._warn.instead_of_failing("Looking for a collapse"):
            for key, kernel in kernels.items():
                module = self._recorder.module_of(key)
                # Training on several views is not about the labels, so they excuse no collapse.
                alignment = 0.0 if self._recorder.trains_on_views else alignments.get(key, 0.0)
                prefix = prefix_of(logged_as, key)
                if message := self._alerts.check(
                    prefix, module, decomposition_of(kernel).moments, alignment
                ):
                    messages.append(message)
        if messages:
            self.publisher.alert(messages)
