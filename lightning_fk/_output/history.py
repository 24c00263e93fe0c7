"""A run's past reports: recorded as they come, or read back from TensorBoard's event files."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from lightning_fk import _figures as figures
from lightning_fk._messages import Warner, listed
from lightning_fk._output import overview
from lightning_fk._output.board import Log
from lightning_fk._output.curves import Curves, tag
from lightning_fk._output.events import LogReader
from lightning_fk._output.findings import Finding
from lightning_fk._stored import check_format_version

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FORMAT_VERSION = 2


@dataclass(frozen=True, eq=False, repr=False)
class History:
    """Every scalar, spectrum and finding that one run has reported.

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
    _folder: str = ""

    @classmethod
    def load(
        cls, log_dir: str | os.PathLike[str], *more: str | os.PathLike[str], name: str = "fk"
    ) -> History:
        """Read a run from its TensorBoard event files, after it has ended or while it goes on.

        A resumed run reads as one with the run that wrote its checkpoint. Event files hold scalars
        in float32, so these have about seven digits. Release 0.1 logged its spectra only as
        histograms, so those are right to a factor of 1.33.

        Args:
            log_dir: The run's folder, such as "lightning_logs/version_0", or one above it that
                holds no other run. It may be a URL that fsspec can open, such as "s3://…".
            *more: The folders of the run's other parts, if they are not found by themselves.
            name: The `name` of the monitor.

        Returns:
            The history of that run.
        """
        return cls(*LogReader(name).read([os.fspath(folder) for folder in (log_dir, *more)]))

    @property
    def findings(self) -> list[Finding]:
        """What was found to be wrong with the run, with the likeliest cause first."""
        return list(self._curves.last_findings())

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
            labels: The runs' names in the picture. By default they are those of their folders.

        Returns:
            A matplotlib Figure. To keep it, call its `savefig("overview.pdf")`.
        """
        runs = self, *others
        if not all(isinstance(run, History) for run in runs):
            raise TypeError("`plot` takes each further run as an argument: `a.plot(b, c)`.")
        if labels is None:
            labels = _names([run._folder for run in runs])
        if isinstance(labels, str) or len(labels) != len(runs):
            raise ValueError(f"`labels` must be a list with one for each of the {len(runs)} runs.")
        if any(run._curves == Curves() for run in runs):
            raise ValueError(f"There is nothing to draw. {_IF_EMPTY}")
        figure = figures.new_figure()
        overview.draw(figure, [*zip(labels, (run._curves for run in runs), strict=True)])
        return figure

    def __getstate__(self) -> dict[str, Any]:
        return self._curves.as_data() | {"label": self._folder, "version": _FORMAT_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format_version("This History", state["version"], _FORMAT_VERSION)
        vars(self).update(_curves=Curves.from_data(state), _folder=state["label"])

    def __repr__(self) -> str:
        steps = self._curves.steps()
        span = f", steps {min(steps)} to {max(steps)}" if steps else ""
        return f"History({len(self._curves.scalars)} curves{span})"


def _names(folders: list[str]) -> list[str]:
    """The shortest ends that tell these folders apart. Runs that have none are numbered."""
    paths = [PurePath(folder).parts for folder in folders]
    length = 1
    while len({path[-length:] for path in paths}) < len(set(paths)):
        length += 1
    names = ["/".join(path[-length:]) for path in paths]
    return [
        name if name and names.count(name) == 1 else f"{name} run {number}".lstrip()
        for number, name in enumerate(names, start=1)
    ]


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


class Record:
    """The reports that one monitor has made, over all its runs on one model."""

    def __init__(self, earlier_runs: Curves | None = None) -> None:
        self._earlier_runs = earlier_runs or Curves()
        self.this_run = Curves()
        self._log: Log | None = None  # of these reports
        # The log of a run that was resumed, and the step to read it up to.
        self._unread_log: tuple[Log, int] | None = None

    def begin_run(self) -> None:
        self._earlier_runs, self.this_run = self.curves(), Curves()

    def begin_training(self, step: int, earlier: Log | None) -> None:
        """Training starts at `step`, perhaps from the checkpoint of the run in `earlier`."""
        if earlier and self._log and earlier != self._log:
            self._earlier_runs = Curves()
        has_start = earlier and earlier == self._log
        if has_start or self._earlier_runs.steps("train"):
            self._earlier_runs = self._earlier_runs.before(step)
        if not self._earlier_runs.steps(None if has_start else "train"):
            self._unread_log = (earlier, step) if earlier and step else None

    def note_log(self, source: str, log: str | None) -> None:
        """A report on `source` went to `log`. An evaluation elsewhere does not move the run."""
        if source == "train" or self._log is None:
            self._log = Log.parse(log) if log else None

    def curves(self) -> Curves:
        """The curves so far, without those of a log that has not been read."""
        return self._earlier_runs.followed_by(self.this_run)

    def history(self, name: str, warn: Warner) -> History:
        """All curves. The log of a resumed run is slow to read, so it is read only now."""
        if self._unread_log is not None:
            (log, step), self._unread_log = self._unread_log, None
            try:
                earlier = LogReader(name).read_log(log).before(step)
                self._earlier_runs = earlier.followed_by(self._earlier_runs)
            except Exception as error:  # Each file system has errors of its own.
                warn(f"The history starts at step {step}, where the run was resumed. {error}")
        return History(self.curves(), self._log.folder if self._log else "")
