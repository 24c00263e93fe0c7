"""Measure several models on the same samples, one model at a time."""

from __future__ import annotations

import gc
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeAlias, TypeVar

from torch import nn
from tqdm.auto import tqdm

from lightning_fk._analysis.comparison import Comparison
from lightning_fk._analysis.loaders import LoaderRunner, check_same_samples, each_sample_once
from lightning_fk._analysis.row_files import RowFile, cka_of_all
from lightning_fk._arguments import check_count
from lightning_fk._features.capture import Calls
from lightning_fk._features.heads import snapshot_head
from lightning_fk._features.host import Forward, host_of
from lightning_fk._features.options import BatchFunction, Function, HeadName, MaskOption, Pool
from lightning_fk._features.taps import Tap
from lightning_fk._messages import Warner, listed
from lightning_fk._output.curves import Scalars, tag
from lightning_fk._probe.drawing import Samples
from lightning_fk._ranks import Ranks
from lightning_fk._stats.decomposition import Decomposition, Location
from lightning_fk._stats.similarity import LEAST_POINTS
from lightning_fk._tracking.analysis import PooledModule, analyse
from lightning_fk._tracking.options import TrackingOptions
from lightning_fk._tracking.remarks import Remarks
from lightning_fk._tracking.sources import Source

T = TypeVar("T")
ByModel: TypeAlias = T | Mapping[str, T]
_OF_THE_MONITOR = "metrics transform centered normalize ridge relative_ridge num_eigenvalues"
_OF_THE_MONITOR += " ignore_index max_classes max_width"


def compare(
    models: Mapping[str, nn.Module | Callable[[], nn.Module]],
    loader: Iterable[Any],
    *,
    layers: ByModel[Sequence[str] | None] = "auto",
    head: ByModel[HeadName] = None,
    pool: ByModel[Pool | None] = "mean",
    mask: ByModel[MaskOption] = None,
    targets: ByModel[BatchFunction] = None,
    prepare: ByModel[Function | None] = None,
    forward: ByModel[Forward | None] = None,
    max_kept_rows: int = 10_000,
    progress: bool = True,
    **options: Any,
) -> Comparison:
    """Measure each layer of several models on the same samples, and how alike their layers are.

    Each model runs once over the loader, in eval mode and on its own device, and is left as it was.
    Each argument from `layers` to `forward` may be a dict with a value for some models, by name.

    Args:
        models: By name, each model, or a function that loads it when its turn has come.
        loader: The batches, such as a DataLoader or a list. A DataLoader may shuffle.
        layers: The modules whose outputs are read, as for `FeatureKernelMonitor`.
        head: The module whose input is read. None finds it, and False leaves it out.
        pool: Makes one row of each sequence: the "mean", "first" or "last" of its real tokens. With
            None each token is a row.
        mask: Which rows count, as for `FeatureKernelMonitor`.
        targets: A function from a batch to its classes or floats. None finds plain class labels.
        prepare: A function from the loader's batch to the model's, such as one that tokenises it.
            The mask and the targets are taken from what it returns.
        forward: A function (model, batch) that runs the model. None calls it on the batch's inputs.
        max_kept_rows: The CKA is computed, and the linear probe is scored, on an even draw of at
            most this many rows. They wait in a temporary folder, at 4 bytes for each feature.
        progress: Shows progress bars.
        **options: `metrics`, `transform`, `centered`, `normalize`, `ridge`, `relative_ridge`,
            `num_eigenvalues`, `ignore_index`, `max_classes` and `max_width`, as for the monitor.

    Returns:
        A comparison, which prints as a table. It has `to_dataframe()`, `cka(first, second)`,
            `plot()`, and the names of each model's `layers`.

    Examples:
        >>> import torch, lightning_fk as fk
        >>> models = {"plain": torch.nn.Identity(), "clipped": torch.nn.Hardtanh(-9, 9)}
        >>> models = {name: torch.nn.Sequential(layer) for name, layer in models.items()}
        >>> batches = [torch.randn(64, 3)]
        >>> comparison = fk.compare(models, batches, layers="0", head=False, progress=False)
        >>> comparison.cka("plain", "clipped").round(decimals=3).tolist()
        [[1.0]]
    """
    if not (isinstance(models, Mapping) and models and all(map(callable, models.values()))):
        raise TypeError(
            "`models` must be a dict from names to models, or to functions that load them, as in "
            "`{'before': model, 'after': lambda: load('last.ckpt')}`."
        )
    if unknown := sorted(options.keys() - set(_OF_THE_MONITOR.split())):
        raise TypeError(f"`compare` has no argument {listed(unknown)}.")
    check_count("max_kept_rows", max_kept_rows, least=LEAST_POINTS)
    by_model = {
        "layers": _for_each(models, "layers", layers, "auto"),
        "head": _for_each(models, "head", head, None),
        "pool": _for_each(models, "pool", pool, "mean"),
        "mask": _for_each(models, "mask", mask, None),
        "targets": _for_each(models, "targets", targets, None),
    }
    settings = {
        # Some `metrics` need a probe, and here the loader is one.
        name: TrackingOptions(probe=(), **options, **{x: by_model[x][name] for x in by_model})
        for name in models
    }
    prepares = _for_each(models, "prepare", prepare, None)
    forwards = _for_each(models, "forward", forward, None)
    with TemporaryDirectory(prefix="lightning_fk-") as folder:
        session = _Session(each_sample_once(loader), Path(folder), max_kept_rows, progress)
        for name, model in models.items():
            session.measure(name, model, settings[name], forwards[name], prepares[name])
            if not isinstance(model, nn.Module):
                gc.collect()  # Hooks form cycles, which would keep this model beside the next.
        return session.comparison()


def _for_each(models: Mapping[str, Any], argument: str, value: Any, default: Any) -> dict[str, Any]:
    """The `value` of an `argument` for each model."""
    if not isinstance(value, Mapping):
        return dict.fromkeys(models, value)
    if unknown := [name for name in value if name not in models]:
        raise ValueError(
            f"`{argument}` names {listed(unknown)}, but the models are {listed(list(models))}."
        )
    return {name: value.get(name, default) for name in models}


class _TimedTap(Tap):
    """Notes when its module last ran, since a model may define its layers in any order."""

    ran_at, _clock = -1, count()

    def keep(self, value: Any) -> None:
        self.ran_at = next(self._clock)
        super().keep(value)


class _Session:
    """What is kept from one model to the next: values, and rows in the files of `folder`."""

    def __init__(self, samples: Samples, folder: Path, most_rows: int, progress: bool) -> None:
        self._samples, self._most_rows, self._progress = samples, most_rows, progress
        self._paths = (folder / str(number) for number in count())
        self._values: dict[str, dict[str, Scalars]] = {}  # by model and layer
        self._files: list[RowFile] = []  # in the same order
        self._checksums: list[int] = []
        self._warn = Warner()

    def measure(
        self,
        name: str,
        model: nn.Module | Callable[[], nn.Module],
        options: TrackingOptions,
        forward: Forward | None,
        prepare: Function | None,
    ) -> None:
        host, warn = host_of(model if isinstance(model, nn.Module) else model(), False), self._warn
        files: dict[Location, RowFile] = defaultdict(
            lambda: RowFile(next(self._paths), self._most_rows)
        )
        with closing(LoaderRunner(host, options, warn, forward, prepare, _TimedTap)) as runner:
            capture = runner.capture
            source, remarks = Source(capture, options, warn), Remarks(host, capture, options, warn)

            def on_batch(calls: Calls, _: Any, number: int) -> None:
                source.add(calls, (number,))
                for location, own in calls.items():
                    for rows in own:
                        files[location].add(rows)

            title = str(name) if self._progress else None
            self._checksums.append(runner.read(self._samples, on_batch, title))
            check_same_samples(self._checksums[-1], self._checksums[0])
            found = source.totals(Ranks())
            remarks.on_missing_modules(name, found)
            head = snapshot_head(capture.head, remarks.on_head_without_norms)
        taps: Any = capture.taps
        in_order = sorted(found, key=lambda at: taps[at].ran_at)
        layers = {"" if at.reads_input else at.name: at for at in in_order}
        self._values[name], is_silent = {}, not self._progress
        for layer, at in tqdm(layers.items(), f"{name}: layers", disable=is_silent, leave=False):
            totals = found.pop(at)._replace(kept=files[at].labelled())
            its_head, ridge = head if at.reads_input else None, options.projection
            kernel = Decomposition(
                totals.sample, its_head, None, ridge, options.centered, totals.unit
            )
            module = PooledModule(tag(str(name), layer), totals, kernel, None)
            self._values[name][layer] = self._values_of(at, module, options, remarks)
            del totals, module
            files[at].centre(normalize=options.normalize)
            self._files.append(files[at])

    def comparison(self) -> Comparison:
        if len({file.layout for file in self._files}) > 1:
            self._warn(
                "Some layers have other rows than others, such as tokens against samples, so the "
                "CKA between them is NaN. Pass `pool='mean'` for one row for each sample."
            )
        return Comparison(self._values, cka_of_all(self._files, progress=self._progress))

    def _values_of(
        self, location: Location, module: PooledModule, options: TrackingOptions, remarks: Remarks
    ) -> Scalars:
        """The values of one layer, with the monitor's remarks on them."""
        (analysis,) = analyse({location: module}, options, Ranks()).values()
        prefix, sample, warn = module.prefix, module.totals.sample, self._warn
        for doing, cause in analysis.failures:
            warn(f"{doing} failed ({cause}), so those values are missing.", topic=cause)
        if sample.nonfinite_rows:
            warn(
                f"{int(sample.nonfinite_rows):,} rows in {prefix} held NaN or inf. They are left "
                "out of the layer's values, and can make its CKA NaN. Check the model and inputs.",
                topic="nonfinite_rows",
            )
        remarks.on_module("probe", location, module, analysis, None)
        remarks.on_dominant_rows(module.totals.effective_rows, prefix)
        options.selection.warn_of_few_rows(int(sample.num_samples), sample.width, prefix, warn)
        return analysis.scalars
