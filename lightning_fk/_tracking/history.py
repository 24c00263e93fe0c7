"""A run's past reports, for tables and figures."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from lightning_fk import _figures as figures
from lightning_fk._capture.modules import listed
from lightning_fk._messages import check_format_version
from lightning_fk._tracking import overview
from lightning_fk._tracking.curves import Curves
from lightning_fk._tracking.events import read_run
from lightning_fk._tracking.report import tag

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FORMAT_VERSION = 1


@dataclass(frozen=True, eq=False, repr=False)
class History:
    """Every scalar and spectrum that one run has reported.

    Get one from `History.load`, or as the `history` of a monitor, a Tracker or the Hugging Face
    callback. The constructor is private.

    Examples:
        >>> import torch, lightning_fk as fk
        >>> model = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Linear(2, 3))
        >>> tracker = fk.Tracker(model)
        >>> for scale in (1.0, 2.0):
        ...     with tracker.watch("val"):
        ...         outputs = model(scale * torch.eye(2))
        ...     values = tracker.report("val")
        >>> steps, traces = tracker.history.curve("val", "trace")
        >>> steps.tolist(), traces.tolist()
        ([0, 1], [1.0, 4.0])
        >>> tracker.close()
    """

    __module__ = "lightning_fk"
    _curves: Curves
    _label: str = ""

    @classmethod
    def load(
        cls, log_dir: str | PathLike[str], *more: str | PathLike[str], name: str = "fk"
    ) -> History:
        """Read a run from its TensorBoard event files, after it has ended or while it goes on.

        A resumed run reads as one with the run that wrote its checkpoint. Event files hold scalars
        in float32, so these have about seven digits. Release 0.1 logged its spectra only as
        histograms, so those are right to a factor of 1.33.

        Args:
            log_dir: The run's folder, such as "lightning_logs/version_0", or one above it that
                holds no other run.
            *more: The folders of the run's other parts, if they are not found by themselves.
            name: The `name` of the monitor.

        Returns:
            The history of that run.
        """
        folders = [Path(folder) for folder in (log_dir, *more)]
        return cls(read_run(folders, name), folders[-1].resolve().name)

    def curve(
        self, source: str, name: str, layer: str = ""
    ) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """The curve that was logged as `fk_SOURCE/NAME`, or for a layer as `fk_SOURCE/LAYER/NAME`.

        Args:
            source: "train", "val", "test" or "probe".
            name: The name of the value, such as "rankme".
            layer: The name of a watched layer, or "" for the head's input.

        Returns:
            Two arrays, the steps and the values.
        """
        steps, values = zip(*_entry(self._curves.scalars, source, layer, name), strict=True)
        return np.array(steps), np.array(values)

    def spectra(
        self, source: str, layer: str = ""
    ) -> list[tuple[int, NDArray[np.int64], NDArray[np.float64]]]:
        """The eigenvalues of each report.

        Zeros are left out. Of more than 128 eigenvalues at most that many are kept, evenly on a log
        axis, so that a report takes bounded room however wide the layer is.

        Args:
            source: "train", "val", "test" or "probe".
            layer: The name of a watched layer, or "" for the head's input.

        Returns:
            A tuple (step, indices, eigenvalues) for each report. The largest has the index 1.
        """
        spectra = _entry(self._curves.spectra, source, layer)
        return [(step, points[:, 0].astype(int), points[:, 1].copy()) for step, points in spectra]

    def to_dataframe(self) -> Any:
        """All scalars as a table. This needs pandas.

        Returns:
            A DataFrame with one row for each value, and the columns step, source, layer, name and
                value. The layer is "" at the head's input.
        """
        try:
            import pandas
        except ModuleNotFoundError as error:
            remedy = "Run `pip install pandas`, or use `curve`."
            raise ModuleNotFoundError(f"`to_dataframe` needs pandas. {remedy}") from error
        curves = self._curves.scalars
        rows = [(step, *key, value) for key, points in curves.items() for step, value in points]
        rows.sort(key=lambda row: row[0])
        return pandas.DataFrame(rows, columns=["step", "source", "layer", "name", "value"])

    def plot(self, *others: History, labels: Sequence[str] | None = None) -> Figure:
        """Draw the overview picture. This needs matplotlib.

        Args:
            *others: More runs to lay over this one.
            labels: The runs' names in the legend. By default they are those of their folders.

        Returns:
            A matplotlib Figure. To keep it, call its `savefig("overview.pdf")`.
        """
        runs = self, *others
        if not all(isinstance(run, History) for run in runs):
            raise TypeError("`plot` takes each further run as an argument: `a.plot(b, c)`.")
        if labels is None:
            labels = [run._label for run in runs]
            if not all(labels) or len(set(labels)) < len(runs):
                labels = [f"run {number}" for number in range(1, len(runs) + 1)]
        if isinstance(labels, str) or len(labels) != len(runs):
            raise ValueError(f"`labels` must be a list with one for each of the {len(runs)} runs.")
        if not all(run._curves.scalars for run in runs):
            raise ValueError(f"There is nothing to draw. {_IF_EMPTY}")
        figure = figures.new_figure()
        overview.draw(
            figure, [(label, run._curves) for label, run in zip(labels, runs, strict=True)]
        )
        return figure

    def __getstate__(self) -> dict[str, Any]:
        return self._curves.as_data() | {"label": self._label, "version": _FORMAT_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format_version("This History", state["version"], _FORMAT_VERSION)
        vars(self).update(_curves=Curves.from_data(state), _label=state["label"])

    def __repr__(self) -> str:
        steps = self._curves.steps()
        span = f", steps {min(steps)} to {max(steps)}" if steps else ""
        return f"History({len(self._curves.scalars)} curves{span})"


_IF_EMPTY = (
    "This history is empty. If a copy of the monitor ran, as under `ddp_spawn`, read the logs "
    "with `fk.History.load(log_dir)`."
)


def _entry(entries: dict[Any, Any], *key: str) -> Any:
    if key in entries:
        return entries[key]
    # Those that share the most with `key` come first.
    known = sorted(entries, key=lambda other: -len({*other} & {*key}))
    hint = f"It has {listed([tag(*other) for other in known])}." if known else _IF_EMPTY
    raise KeyError(f"This history has no {tag(*key)!r}. {hint}")
