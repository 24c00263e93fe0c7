"""A run's past reports: recorded as they come, or read back from TensorBoard's event files."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_fk import _figures as figures
from lightning_fk._messages import Warner, listed
from lightning_fk._output import overview
from lightning_fk._output.board import DASHBOARD, EIGENVALUES, FINDINGS, LOSSES, RESUMED_FROM
from lightning_fk._output.curves import SOURCES, Curves, Report, Spectrum, tag
from lightning_fk._output.findings import Finding, findings_in
from lightning_fk._stored import check_format_version

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FORMAT_VERSION = 2
_FILES = "*tfevents*"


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
        return cls(_read_run(folders, name), folders[-1].resolve().name)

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
            labels = [run._label for run in runs]
            if not all(labels) or len(set(labels)) < len(runs):
                labels = [f"run {number}" for number in range(1, len(runs) + 1)]
        if isinstance(labels, str) or len(labels) != len(runs):
            raise ValueError(f"`labels` must be a list with one for each of the {len(runs)} runs.")
        if any(run._curves == Curves() for run in runs):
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


class Record:
    """The reports that one monitor has made, over all its runs on one model."""

    def __init__(self, earlier_runs: Curves | None = None) -> None:
        self._earlier_runs = earlier_runs or Curves()
        self._this_run = Curves()
        # The log folder of a run that was resumed, and the step to read it up to.
        self._unread_log: tuple[Path, int] | None = None

    def begin_run(self) -> None:
        self._earlier_runs, self._this_run = self.curves(), Curves()

    def begin_training(self, step: int, earlier_log: str | None) -> None:
        """Training starts at `step`, perhaps from the checkpoint of a run in `earlier_log`."""
        if self._earlier_runs.steps("train"):
            self._earlier_runs = self._earlier_runs.before(step)
        if not self._earlier_runs.steps("train"):
            self._unread_log = None if earlier_log is None else (Path(earlier_log), step)

    def add(self, report: Report) -> None:
        self._this_run.add(report)

    def add_findings(self, step: int, findings: Sequence[Finding]) -> None:
        """From `step` on, these are all findings of the run."""
        self._this_run.findings.append((step, tuple(findings)))

    def curves(self) -> Curves:
        """The curves so far, without those of a log that has not been read."""
        return self._earlier_runs.followed_by(self._this_run)

    def history(self, name: str, warn: Warner) -> History:
        """All curves. The log of a resumed run is slow to read, so it is read only now."""
        if self._unread_log is not None:
            (folder, step), self._unread_log = self._unread_log, None
            try:
                earlier = _read_run([folder], name).before(step)
                self._earlier_runs = earlier.followed_by(self._earlier_runs)
            except (OSError, ValueError) as error:
                warn(f"The history starts at step {step}, where the run was resumed. {error}")
        return History(self.curves())


class _EventFile(NamedTuple):
    time: float
    curves: Curves
    resumed: tuple[Path, int] | None  # from which folder, and at which step


def _read_run(folders: Iterable[Path], name: str) -> Curves:
    """The curves of the monitor `name` in `folders`, and in those that they were resumed from."""
    files: dict[Path, list[_EventFile]] = {}
    for folder in folders:
        files |= _run_under(folder, name)
    waiting = [file for found in files.values() for file in found]
    while waiting:
        earlier, _ = waiting.pop().resumed or (None, 0)
        if earlier is not None and earlier not in files:
            files[earlier] = _files_in(earlier, name)
            waiting += files[earlier]
    curves = Curves()
    for file in sorted((file for found in files.values() for file in found), key=lambda f: f.time):
        if file.resumed is not None:
            earlier, step = file.resumed
            curves = curves.before(step)
            if not curves.scalars and not earlier.is_dir():
                Warner()(
                    f"This run was resumed from one in {earlier}, which is gone, so its start is "
                    "missing. If that folder has moved, pass both to `History.load`."
                )
        curves = curves.followed_by(file.curves)
    return curves


def _run_under(root: Path, name: str) -> dict[Path, list[_EventFile]]:
    if not root.is_dir():
        raise FileNotFoundError(f"{root} is no folder. Pass a run's, such as `trainer.log_dir`.")
    if own := _files_in(root, name):
        return {root.resolve(): own}
    folders = sorted({path.parent.resolve() for path in root.rglob(_FILES)})
    found = {folder: files for folder in folders if (files := _files_in(folder, name))}
    continued = {
        file.resumed[0]
        for folder, files in found.items()
        for file in files
        if file.resumed and file.resumed[0] != folder
    }
    runs = [str(folder) for folder in found if folder not in continued]
    if len(runs) > 1:
        raise ValueError(f"{root} holds {len(runs)} runs. Load one at a time: {', '.join(runs)}.")
    if not runs:
        raise ValueError(
            f"{root} holds no TensorBoard event file with curves called {name}_val/… or the like. "
            "The run needs a TensorBoard logger, and if its monitor had a `name=`, pass that too."
        )
    return found


def _files_in(folder: Path, name: str) -> list[_EventFile]:
    files = (_read(path, name) for path in folder.glob(_FILES) if path.is_file())
    return [file for file in files if file.curves != Curves() or file.resumed]


def _read(path: Path, name: str) -> _EventFile:
    # Importing this takes a while, and most runs never read their logs.
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    values: dict[str, list[tuple[int, Any]]] = defaultdict(list)
    time = 0.0
    for event in LegacyEventFileLoader(str(path)).Load():
        time = time or event.wall_time
        for value in event.summary.value:
            if value.tag.startswith(f"{name}_") and not value.HasField("image"):
                values[value.tag.removeprefix(f"{name}_")].append((event.step, value))
    resumed = None
    for step, value in values.get(f"{RESUMED_FROM}/text_summary", ()):
        resumed = (path.parent / value.tensor.string_val[0].decode().strip()).resolve(), step
    return _EventFile(time, _curves_of(values), resumed)


def _curves_of(values: dict[str, list[tuple[int, Any]]]) -> Curves:
    curves, places = Curves(), {source: (source, "") for source in SOURCES}
    kinds = {label: points[0][1].WhichOneof("value") for label, points in values.items()}
    for label, points in values.items():
        # Release 0.1 wrote histograms alone, and had no names for loaders.
        old = re.fullmatch(r"(\w+(?:/dataloader_\d+)?)(?:/(.+))?/(num_samples|spectrum)", label)
        if old and old[1].partition("/")[0] in SOURCES:
            places[tag(old[1], old[2])] = place = old[1], old[2] or ""
            if kinds[label] == "histo":
                curves.spectra[place] = [(step, _binned(value.histo)) for step, value in points]
    for label, points in values.items():
        new = re.fullmatch(rf"(.+?)/{EIGENVALUES}(?:/(.+))?", label)
        if new and kinds[label] == "tensor" and new[1].partition("/")[0] in SOURCES:
            curves.spectra.pop(places.get(tag(new[1], new[2]), ("", "")), None)
            places[tag(new[1], new[2])] = place = new[1], new[2] or ""
            places.setdefault(new[1], (new[1], ""))
            curves.spectra[place] = [
                (step, np.reshape(value.tensor.double_val, (-1, 2))) for step, value in points
            ]
    for label, points in values.items():
        if block := re.fullmatch(r"train/(.+)/weight_change", label):
            places.setdefault(f"train/{block[1]}", ("train", block[1]))
        if loss := re.fullmatch(rf"{DASHBOARD}/{LOSSES}/(.+?)_(.+)", label):
            curves.losses[tag(*loss.groups())] = [
                (step, value.simple_value) for step, value in points
            ]
        if label == f"{FINDINGS}/text_summary":
            texts = ((step, value.tensor.string_val[0].decode()) for step, value in points)
            curves.findings = [(step, findings_in(text)) for step, text in texts]
        start = label.rpartition("/")[0]
        while start and start not in places:  # A user's function may have a / in its name.
            start = start.rpartition("/")[0]
        if start and kinds[label] == "simple_value":
            key = *places[start], label.removeprefix(f"{start}/")
            curves.scalars[key] = [(step, value.simple_value) for step, value in points]
    return curves


def _binned(histogram: Any) -> Spectrum:
    """Each bin of log₁₀ λ gives its centre to the last of the eigenvalues in it."""
    counts, limits = np.array(histogram.bucket)[::-1], np.array(histogram.bucket_limit)[::-1]
    half = (limits[0] - limits[1]) / 2
    return np.column_stack([counts.cumsum(), 10 ** (limits - half)])[counts > 0]
