"""What the user is told about a report: why a value is missing, or may mislead."""

from torch import Tensor, nn

from lightning_fk._features.capture import Capture
from lightning_fk._features.host import Host
from lightning_fk._features.layers import has_adapter
from lightning_fk._features.taps import Tap
from lightning_fk._messages import NEVER_RAN_REMEDY, Warner
from lightning_fk._stats.decomposition import Location
from lightning_fk._stats.labels import ClassSums, Labelled
from lightning_fk._stats.summaries import Need
from lightning_fk._tracking.analysis import Analysis, PooledModule
from lightning_fk._tracking.labels import LabelValues, LinearProbes, why_unusable
from lightning_fk._tracking.options import TrackingOptions
from lightning_fk._tracking.sources import Found

_UNSEEN_SHARE, _ROWS_TO_WARN_OF_UNSEEN = 0.1, 32
_FEW_EFFECTIVE_ROWS = 0.1
_MULTILABEL = "linear_probe_average_precision"


class Remarks:
    """Warns of what the user asked for and does not get. A lesser gap gets a line in the log."""

    def __init__(
        self, host: Host, capture: Capture[Tap], options: TrackingOptions, warn: Warner
    ) -> None:
        self._host, self._capture, self._options, self._warn = host, capture, options, warn
        self._selection = options.selection
        asked_for_labels = options.targets or options.selection.asked_for(Need.LABELS)
        self._say_of_labels = warn if asked_for_labels else warn.inform

    def on_idle_modules(self) -> None:
        """After one batch, say what would otherwise come out only at the first report."""
        for location, tap in self._capture.taps.items():
            if not tap.width.value and self._is_named(location):
                self._warn(
                    f"{location.name!r} has not run by the end of the first training batch. If it "
                    "has not run by the first report either, training will stop with an error."
                    + self._capture.those_that_ran()
                )

    def on_missing_modules(self, source: str, found: Found) -> None:
        """Raise for a named module that has never run, and warn of any other that `found` lacks.

        All ranks must call.
        """
        capture, warn = self._capture, self._warn
        is_probe, remedy = source == "probe", NEVER_RAN_REMEDY
        if is_probe:
            remedy += " If `forward` does not reach it, pass `probe_forward=`."
        if self._options.head is None and all(location.layer for location in capture.taps):
            problem = "No head was found, and no output to watch in its place."
            warn(f"{problem} {remedy}{capture.those_that_ran()}", topic="no head")
        for location, tap in capture.taps.items():
            if location in found or tap.failure is not None:
                continue
            # A named head must run in the probe itself, which exists to measure it.
            has_run = not is_probe and self._host.ranks.any(tap.width.value > 0)
            must_run = self._is_named(location) and (location.reads_input or not is_probe)
            subject = f"the {'head' if location.reads_input else 'layer'} {location.name!r}"
            advice = remedy + capture.those_that_ran(but=location.name)
            if must_run and not has_run:
                problem = f"Nothing to report in {source!r}: {subject} never ran."
                raise RuntimeError(f"{problem} {advice}")
            say = warn.inform if tap.is_optional and location.layer else warn
            say(
                f"Nothing is logged in {source!r} for {subject}, which did not run. {advice}",
                topic=f"{location.layer} did not run",
            )

    def on_module(
        self,
        source: str,
        location: Location,
        module: PooledModule,
        analysis: Analysis,
        linear_probes: LinearProbes | None,
    ) -> None:
        """Say what one module's values lack. `linear_probes` were scored on its rows."""
        prefix, totals, kernel = module.prefix, module.totals, analysis.kernel
        if totals.lidar is None and source == "train":
            reason = "a step must call the module once for each view, with a row for each sample"
            self._on_dropped(self._selection.asked_for(Need.VIEWS), prefix, reason)
        if kernel is not None and not location.layer and not location.reads_input:
            self._on_dropped(self._selection.asked_for(Need.NORMS), prefix, "the model has no head")
        if analysis.labels is not None and totals.labelled is not None:
            self._on_kind_of_labels(analysis.labels, totals.labelled, prefix)
            self._on_scores(module, linear_probes)
        elif self._options.targets is not False:
            self._on_unusable_labels(source, location, module)

    def on_head_without_norms(self, tap: Tap, reason: str) -> None:
        """Warn if the user has reason to expect the norms, and else only inform."""
        head, was_asked = tap.module, self._selection.asked_for(Need.HEAD)
        is_expected = was_asked or isinstance(head, nn.Linear) or has_adapter(head)
        say = self._warn if is_expected else self._warn.inform
        say(
            f"The head {tap.location.name!r} {reason}. The spectrum of its input is logged, but "
            "not its norms."
        )

    def on_overlap(self, source: str, count: int) -> None:
        self._warn(
            f"The probe holds {count:,} of the samples of {source!r}, so those are no test of "
            "it. The linear probe's score and the holdout are left out. Draw the probe from "
            "the training set, and validate on other samples.",
            topic=f"the probe overlaps {source}",
        )

    def on_no_probe(self) -> None:
        """When a probe that is drawn from the training set is due in a run that has none."""
        if isinstance(self._options.probe, int):
            self._warn.inform(
                f"`probe={self._options.probe}` is drawn when training starts, so this run has "
                "no probe. To have one without training, pass a DataLoader."
            )

    def on_no_validation(self) -> None:
        """At the end of a training that was never validated."""
        asked = self._selection.asked_for(Need.LINEAR_PROBE)
        if asked and self._options.probe is None:
            self._warn(f"`metrics` names {asked}, which needs validation or a `probe=`.")

    def _is_named(self, location: Location) -> bool:
        """Whether the user named this very module, and not a pattern or none."""
        head, layers = self._options.head, self._options.layers or ()
        return bool(head) if location.reads_input else location.name in layers

    def _on_dropped(self, asked: list[str], prefix: str, reason: str) -> None:
        if asked:
            message = f"`metrics` names {asked}, which {prefix} lacks: {reason}."
            self._warn(message, topic=f"{asked} dropped")

    def on_dominant_rows(self, share: float | None, prefix: str) -> None:
        if share is not None and share < _FEW_EFFECTIVE_ROWS:
            self._warn(
                f"About {100 * share:.2g}% of the rows in {prefix} hold its energy, so its ranks "
                "and CKA describe those alone. In a language model they are often first tokens. "
                "Pass `normalize=True` to weigh all rows alike, or leave those out with `mask=`.",
                topic="dominant rows",
            )

    def _on_unusable_labels(self, source: str, location: Location, module: PooledModule) -> None:
        options, asked_for = self._options, self._selection.asked_for
        if not (reason := why_unusable(module.totals.labelled, options)):
            return
        # With a probe, the training rows need labels only for what was asked of them.
        only_scores = asked_for(Need.LABELS) == asked_for(Need.CLASSIFIER) and not options.targets
        if source == "train" and only_scores and options.probe is not None:
            return
        if options.layers is None and location.layer:  # The table shows that of a backbone.
            return
        left_out = f"Alignment, NC1 and the linear probe are left out of {module.prefix}"
        self._say_of_labels(f"{left_out}: {reason}.", topic="labels")

    def _on_kind_of_labels(self, labels: LabelValues, labelled: Labelled, prefix: str) -> None:
        asked_for = self._selection.asked_for
        if labels.by_class is None:
            reason = "the targets are floats, and not classes"
            self._on_dropped(asked_for(Need.CLASSES), prefix, reason)
            if not labelled.is_multilabel and _MULTILABEL in self._selection.spelled_out:
                self._on_dropped([_MULTILABEL], prefix, "some targets are neither 0 nor 1")
            return
        self._on_dropped(asked_for(Need.FLOATS), prefix, "the targets are classes, not floats")
        if "min_class_spread" in self._selection.spelled_out - labels.scalars.keys():
            self._on_dropped(["min_class_spread"], prefix, "no class has 8 rows that vary")

    def _on_scores(self, module: PooledModule, linear_probes: LinearProbes | None) -> None:
        """Say why a score on these rows, by classifiers fitted on others, is missing or low."""
        prefix, labelled = module.prefix, module.totals.labelled
        is_wanted = self._selection.needs(Need.CLASSIFIER) and module.totals.kept is None
        if linear_probes is None or not linear_probes.why_missing or not is_wanted:
            return
        fit, neighbours, _ = module.classifiers or (None, None, None)
        if module.totals.were_fitted_on:
            say = self._warn if self._selection.asked_for(Need.CLASSIFIER) else self._warn.inform
            say(
                f"The linear probe is left out of {prefix}: it was fitted on the training samples, "
                "and these are among them. A `probe=` is scored with each sample left out in turn.",
                topic="validation on the training set",
            )
        elif fit is None:
            left_out = f"The linear probe is left out of {prefix}: {linear_probes.why_missing}"
            self._say_of_labels(f"{left_out}. Pass a labelled `probe=`.", topic="linear probe")
        elif fit.classes is not None and labelled and labelled.classes:
            self._on_unseen_classes(labelled.classes, fit.classes, prefix)
            if neighbours is None:
                asked = self._selection.asked_for(Need.NEIGHBOURS)
                self._on_dropped(asked, prefix, "the probe has no labels")

    def _on_unseen_classes(self, classes: ClassSums, seen: Tensor, prefix: str) -> None:
        sizes = classes.sizes
        unseen = 1 - int(sizes[seen[seen < len(sizes)]].sum()) / (rows := int(sizes.sum()))
        if unseen > _UNSEEN_SHARE and rows >= _ROWS_TO_WARN_OF_UNSEEN:
            self._warn(
                f"The linear probe's scores leave out {unseen:.0%} of the rows in {prefix}, which "
                "have a class that it was not fitted on. Pass a `probe=` with all classes.",
                topic="unseen classes",
            )
