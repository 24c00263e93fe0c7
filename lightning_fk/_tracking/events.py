"""Read a run's curves back from TensorBoard's event files."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lightning_fk._messages import Warner
from lightning_fk._tracking.curves import SOURCES, Curves, Spectrum
from lightning_fk._tracking.report import tag

_FILES = "*tfevents*"
# The tag PREFIX/eigenvalues/LAYER also tells where a source's name ends and a layer's begins.
EIGENVALUES = "eigenvalues"
RESUMED_FROM = "resumed_from"  # a text, at the first step of a run: the folder of the earlier one


class _File(NamedTuple):
    time: float
    curves: Curves
    resumed: tuple[Path, int] | None  # from which folder, and at which step


def read_run(folders: Iterable[Path], name: str) -> Curves:
    """The curves of the monitor `name` in `folders`, and in those that they were resumed from."""
    files: dict[Path, list[_File]] = {}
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


def _run_under(root: Path, name: str) -> dict[Path, list[_File]]:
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


def _files_in(folder: Path, name: str) -> list[_File]:
    files = (_read(path, name) for path in folder.glob(_FILES) if path.is_file())
    return [file for file in files if file.curves.scalars or file.resumed]


def _read(path: Path, name: str) -> _File:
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
    return _File(time, _curves_of(values), resumed)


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
