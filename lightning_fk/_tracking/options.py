"""The arguments of the monitor and of all that track like it, checked in one place."""

from __future__ import annotations

import copy
import difflib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from lightning_fk._arguments import check_count
from lightning_fk._features.host import Forward
from lightning_fk._features.options import BatchFunction, CaptureOptions
from lightning_fk._output.pictures import PictureOptions
from lightning_fk._probe.drawing import check_probe
from lightning_fk._stats.head import DEFAULT_RELATIVE_RIDGE, Ridge
from lightning_fk._stats.labels import DEFAULT_MAX_CLASSES
from lightning_fk._stats.summaries import CURVES, Metrics, Need, Selection

DEFAULT_MAX_DRIFT_ROWS = 2048


@dataclass(kw_only=True)
class TrackingOptions(CaptureOptions):
    """`FeatureKernelMonitor` describes each."""

    layers: Sequence[str] | None = None
    metrics: Metrics = None
    targets: BatchFunction = None
    max_classes: int = DEFAULT_MAX_CLASSES
    drift: bool = False
    max_drift_rows: int = DEFAULT_MAX_DRIFT_ROWS
    alerts: bool = True
    probe: int | Iterable[Any] | None = None
    probe_forward: Forward | None = None
    ridge: float | None = None
    relative_ridge: float = DEFAULT_RELATIVE_RIDGE
    centered: bool = False
    normalize: bool = False
    every_n_steps: int | None = None
    num_eigenvalues: int = 3
    figures: bool = True
    name: str = "fk"

    selection: Selection = field(init=False)
    projection: Ridge = field(init=False)

    @classmethod
    def of(cls, owner: str, **options: Any) -> TrackingOptions:
        """From the keyword arguments that a user gave to `owner`."""
        known = [option.name for option in fields(cls) if option.init]
        for name in options.keys() - set(known):
            near = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean {near[0]!r}?" if near else "It takes those of the monitor."
            raise TypeError(f"{owner} has no argument {name!r}. {hint}")
        return cls(**options)

    def without_probe(self) -> TrackingOptions:
        """These options for a run that has no probe, whatever `metrics` names."""
        options = copy.copy(self)
        options.probe, options.probe_forward, options.drift = None, None, False
        return options

    def pictures(self, *, will_evaluate: bool) -> PictureOptions | None:
        """What to draw in a run, or None. A validation or test pass is drawn if one will come."""
        source = "val" if will_evaluate else "train" if self.probe is None else "probe"
        return PictureOptions(source, self.selection.needs(Need.HEAD)) if self.figures else None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.probe is not None:
            check_probe(self.probe)
        elif self.probe_forward is not None:
            raise ValueError("`probe_forward` has no batches to run on. Pass `probe=` too.")
        elif self.drift:
            raise ValueError("`drift` compares features on fixed rows. Pass those as `probe=`.")
        check_count("max_drift_rows", self.max_drift_rows, least=2)
        check_count("max_classes", self.max_classes, least=2)
        check_count("num_eigenvalues", self.num_eigenvalues, least=0)
        if self.every_n_steps is not None:
            check_count("every_n_steps", self.every_n_steps, least=1)
        self.projection = Ridge(self.ridge, self.relative_ridge)
        self.selection = Selection.of(self.metrics, tuple(CURVES))
        for needs, argument in ((Need.NORMS, "head"), (Need.LABELS, "targets")):
            asked = self.selection.asked_for(needs)
            if asked and getattr(self, argument) is False:
                raise ValueError(
                    f"`metrics` names {asked}, which `{argument}=False` rules out. Drop one."
                )
        asked = self.selection.asked_for(Need.HOLDOUT | Need.NEIGHBOURS)
        if asked and self.probe is None:
            raise ValueError(f"`metrics` names {asked}, which needs a probe. Pass `probe=` too.")
        if not self.selection.needs(Need.LABELS):
            self.targets = False
