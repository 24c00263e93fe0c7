"""Read a run back from TensorBoard's event files, through the parts that it was resumed from."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from lightning_fk._messages import Warner
from lightning_fk._output.board import DASHBOARD, EIGENVALUES, FINDINGS, LOSSES, RUN, Log
from lightning_fk._output.curves import SOURCES, Curves, Spectrum, tag
from lightning_fk._output.findings import findings_in
from lightning_fk._output.writers import UPLOADS, normal_form

Values = dict[str, list[tuple[int, Any]]]  # (step, a Summary's value), by tags with no monitor name


class _Part(NamedTuple):
    """The events from the start of a file, of a training run or of a purge, up to the next."""

    time: float
    folder: str
    curves: Curves
    run: str | None = None  # the identifier of the training run that starts here
    first_step: int | None = None  # From this step on, earlier parts do not count.
    origin: Log | None = None  # that of the checkpoint which the run starts from
    follows_purge: bool = False  # A writer's `purge_step` says that the folder's run goes on.


class LogReader:
    """The logs of the monitor `name`. TensorBoard's `gfile` opens them, and a URL by fsspec."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._parts: dict[str, list[_Part]] = {}  # by folder, oldest first

    def read(self, roots: Sequence[str]) -> tuple[Curves, str]:
        """The curves of the one run whose parts lie in or under `roots`, and its last folder."""
        folders = [self._run_under(root) for root in roots]
        chain = self._chains(folders, [part for at in folders for part in self._parts[at]])[0]
        return _joined(chain), chain[-1].folder

    def read_log(self, log: Log) -> Curves:
        """The curves of the run that wrote a checkpoint with this `log`."""
        if not (parts := _of_runs(self._parts_in(log.folder), log)):
            raise FileNotFoundError(f"The logs of the earlier run are no longer in {log.folder}.")
        return _joined(self._chain(parts[-1], []))

    def _run_under(self, root: str) -> str:
        folders = (folder.removesuffix(f"/{UPLOADS}") for folder, _ in _walk(root))
        if (top := next(folders, None)) is None:
            raise FileNotFoundError(
                f"{root} is no folder. Pass a run's, such as `trainer.log_dir`."
            )
        if self._has_run(top):
            return top
        chains = self._chains(filter(self._has_run, folders), [])
        runs = sorted(chain[-1].folder for chain in chains)
        if len(runs) > 1:
            raise ValueError(
                f"{root} holds {len(runs)} runs. Load one at a time: {', '.join(runs)}."
            )
        if not runs:
            raise ValueError(
                f"{root} holds no TensorBoard event file with curves called {self._name}_val/… or "
                "the like. The run needs a TensorBoard logger, and if its monitor had a `name=`, "
                "pass that too."
            )
        return runs[0]

    def _has_run(self, folder: str) -> bool:
        return any(part.origin or part.curves != Curves() for part in self._parts_in(folder))

    def _chains(self, folders: Iterable[str], given: list[_Part]) -> list[list[_Part]]:
        """The chain of each folder's last part, unless another chain passes through the folder."""
        chains = [self._chain(_last_of(self._parts[folder]), given) for folder in folders]
        chains.sort(key=lambda chain: (len({part.folder for part in chain}), chain[-1].time))
        kept: list[list[_Part]] = []
        for chain in reversed(chains):
            if not any(part.folder == chain[-1].folder for other in kept for part in other):
                kept.append(chain)
        return kept

    def _chain(self, last: _Part, given: list[_Part]) -> list[_Part]:
        """The parts of the run that ends with `last`. The user has `given` some as that run's."""
        chain = [last]
        while earlier := self._earlier(chain[-1], given):
            chain.append(max(earlier, key=attrgetter("time")))
        return chain[::-1]

    def _earlier(self, part: _Part, given: list[_Part]) -> list[_Part]:
        """The parts before `part`, of which it continues the last."""
        near, far = (
            [other for other in parts if other.time < part.time]
            for parts in (self._parts_in((part.origin or part).folder), given)
        )
        if part.origin:
            return _of_runs(near, part.origin) or _of_runs(far, part.origin)
        is_new = part.run and not part.follows_purge
        if is_new and any(other.run or other.curves.steps("train") for other in near):
            return []  # Another run has used this folder.
        return near or far

    def _parts_in(self, folder: str) -> list[_Part]:
        if folder not in self._parts:
            tops = (next(_walk(at), (at, [])) for at in (folder, f"{folder}/{UPLOADS}"))
            parts = (part for _, files in tops for at in files for part in self._read(folder, at))
            self._parts[folder] = sorted(parts, key=attrgetter("time"))
        return self._parts[folder]

    def _read(self, folder: str, path: str) -> Iterator[_Part]:
        # Importing this takes a while, and most runs never read their logs.
        from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

        prefix = f"{self._name}_"
        starts: list[tuple[float, dict[str, Any], Values]] = []
        for event in LegacyEventFileLoader(path).Load():
            start = _start_in(event, folder, prefix)
            if start.get("run") and starts and starts[-1][1].keys() == {"first_step"}:
                start["follows_purge"] = True
            if start or not starts:
                # A coarse clock must not make two parts of a file simultaneous.
                time = max(event.wall_time, starts[-1][0] + 1e-6 if starts else 0)
                starts.append((time, start, defaultdict(list)))
            for value in event.summary.value:
                if value.tag.startswith(prefix) and not value.HasField("image"):
                    starts[-1][2][value.tag.removeprefix(prefix)].append((event.step, value))
        for time, start, values in starts:
            if (curves := _curves_of(values)) != Curves() or start:
                yield _Part(time, folder, curves, **start)


def _walk(root: str) -> Iterator[tuple[str, list[str]]]:
    """For each folder from `root` down, its normal form and its event files."""
    from tensorboard.compat import tf

    for folder, _, names in tf.io.gfile.walk(root):
        files = [f"{folder}/{name}" for name in names if "tfevents" in name]
        yield normal_form(folder), files


def _start_in(event: Any, folder: str, prefix: str) -> dict[str, Any]:
    """The fields of the `_Part` that starts with `event`, if one does."""
    if event.session_log.status == event.session_log.START:  # A writer's `purge_step` writes this.
        return {"first_step": event.step}
    for value in event.summary.value:
        if value.tag == f"{prefix}{RUN}/text_summary":
            start = json.loads(_text(value))
        elif value.tag == f"{prefix}resumed_from/text_summary":  # of release 0.2
            start = {"resumed_from": [_text(value).strip(), []]}
        else:
            continue
        path, runs = start.get("resumed_from", (None, None))
        origin = path and Log(normal_form(f"{folder}/{path}"), tuple(runs))
        return {"run": start.get("id"), "first_step": event.step or None, "origin": origin}
    return {}


def _last_of(parts: list[_Part]) -> _Part:
    """Passing over a new run that has logged nothing, which would hide the one before."""
    return next(x for x in reversed(parts) if x.origin or x.first_step or x.curves != Curves())


def _of_runs(parts: list[_Part], log: Log) -> list[_Part]:
    """The `parts` that belong to a run in `log`. The runs of release 0.2 have no identifier."""
    found: list[_Part] = []
    runs: dict[str, str | None] = {}  # the latest in each folder
    for part in parts:
        run = runs[part.folder] = part.run or runs.get(part.folder)
        if run in (log.runs or [None]):
            found.append(part)
    return found


def _joined(chain: list[_Part]) -> Curves:
    if origin := chain[0].origin:
        Warner()(
            f"This run was resumed from one that is not in {origin.folder}, so its start is "
            "missing. If that run has moved, pass both folders to `History.load`."
        )
    curves = Curves()
    for part in chain:
        kept = curves if part.first_step is None else curves.before(part.first_step)
        curves = kept.followed_by(part.curves)
    return curves


def _text(value: Any) -> str:
    return str(value.tensor.string_val[0].decode())


def _curves_of(values: Values) -> Curves:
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
        numbers = [(step, value.simple_value) for step, value in points]
        if block := re.fullmatch(r"train/(.+)/weight_change", label):
            places.setdefault(f"train/{block[1]}", ("train", block[1]))
        if loss := re.fullmatch(rf"{DASHBOARD}/{LOSSES}/(.+?)_(.+)", label):
            curves.losses[tag(*loss.groups())] = numbers
        if label == f"{FINDINGS}/text_summary":
            curves.findings = [(step, findings_in(_text(value))) for step, value in points]
        start = label.rpartition("/")[0]
        while start and start not in places:  # A user's function may have a / in its name.
            start = start.rpartition("/")[0]
        if start and kinds[label] == "simple_value":
            curves.scalars[(*places[start], label.removeprefix(f"{start}/"))] = numbers
    return curves


def _binned(histogram: Any) -> Spectrum:
    """Each bin of log₁₀ λ gives its centre to the last of the eigenvalues in it."""
    counts, limits = np.array(histogram.bucket)[::-1], np.array(histogram.bucket_limit)[::-1]
    half = (limits[0] - limits[1]) / 2
    return np.column_stack([counts.cumsum(), 10 ** (limits - half)])[counts > 0]
