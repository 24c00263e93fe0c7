"""Find the samples whose labels their features speak against."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from operator import length_hint
from textwrap import fill, shorten
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_fk._analysis.loaders import (
    LoaderRunner,
    check_same_samples,
    check_steady_order,
    each_sample_once,
    one_module,
)
from lightning_fk._analysis.row_files import no_targets
from lightning_fk._arguments import check_count
from lightning_fk._features.batches import count_samples
from lightning_fk._features.capture import Calls
from lightning_fk._features.host import Forward, host_of
from lightning_fk._features.options import BatchFunction, Function, MaskOption, Pool, Transforms
from lightning_fk._figures import new_figure
from lightning_fk._messages import Warner
from lightning_fk._probe.drawing import Samples
from lightning_fk._stats.accumulator import Accumulator
from lightning_fk._stats.labels import (
    DEFAULT_MAX_CLASSES,
    LabelAccumulator,
    table_of_suspects,
    target_as_text,
)
from lightning_fk._stats.rows import DEFAULT_MAX_WIDTH, Rows
from lightning_fk._stats.sample import is_scorable
from lightning_fk._stats.supervised import LeaveOneOut
from lightning_fk._tracking.labels import why_unusable
from lightning_fk._tracking.options import TrackingOptions
from lightning_fk._tracking.probe_source import indices_by_batch

_COLUMNS = 6


def suspect_labels(
    model: nn.Module,
    loader: Iterable[Any],
    *,
    head: str | None = None,
    layer: str | None = None,
    targets: BatchFunction = None,
    prepare: Function | None = None,
    forward: Forward | None = None,
    transform: Transforms = None,
    mask: MaskOption = None,
    pool: Pool | None = "mean",
    ignore_index: int | None = None,
    max_classes: int = DEFAULT_MAX_CLASSES,
    max_width: int | None = DEFAULT_MAX_WIDTH,
    progress: bool = True,
) -> SuspectLabels:
    """Rank all samples by how likely their label is wrong, and suggest the right one.

    Each sample is judged by the linear probe that is fitted on all the others. Its score is the
    distance between its target and that fit's prediction, which for classes is first made a share
    for each class. The model runs twice over the loader, in eval mode, and no features are kept.

    The other arguments are those of `feature_kernel`.

    Args:
        model: The network. One that has not memorised these labels finds more of the wrong ones.
        loader: Its batches, such as a DataLoader or a list. A DataLoader may shuffle.
        targets: A function from a batch to its classes or floats. None finds plain class labels.
        prepare: A function from the loader's batch to the model's, such as one that tokenises it.
            The mask and the targets are taken from what it returns.
        ignore_index: A label that marks a sample as unlabelled, as negative labels do.
        max_classes: Labels must be below this.

    Returns:
        An object with `scores`, `labels` and `suggested` for each sample, the samples' `indices`
            with the most suspect first, and `plot(dataset)`. It prints as a table of the worst.

    Examples:
        >>> import torch, lightning_fk as fk
        >>> model = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Linear(2, 2))
        >>> inputs, labels = torch.eye(2).repeat(4, 1), torch.tensor([0, 1, 0, 1, 0, 0, 0, 1])
        >>> found = fk.analysis.suspect_labels(model, [(inputs, labels)], progress=False)
        >>> int(found.indices[0]), int(found.suggested[5])
        (5, 1)
    """
    options = TrackingOptions(
        **one_module(head, layer),
        targets=targets,
        transform=transform,
        mask=mask,
        pool=pool,
        ignore_index=ignore_index,
        max_classes=max_classes,
        max_width=max_width,
    )
    samples, warn = each_sample_once(loader), Warner()
    check_steady_order(samples)
    accumulator = Accumulator(labels=LabelAccumulator(max_classes, None))
    with closing(LoaderRunner(host_of(model, False), options, warn, forward, prepare)) as runner:

        def read(title: str, on_rows: Callable[[Rows], None]) -> int:
            def on_batch(calls: Calls, batch: Any, _: int) -> None:
                if own := list(chain(*calls.values())):
                    on_rows(_one_for_each_sample(own, batch, options))

            return runner.read(samples, on_batch, title if progress else None)

        runner.check_one_module()
        checksum = read("Fitting", lambda rows: accumulator.add([rows]))
        totals = accumulator.totals()
        if (reason := why_unusable(totals.labelled, options)) or totals.labelled is None:
            raise ValueError(f"These labels cannot be judged: {reason}.")
        warn.nonfinite_rows(int(totals.sample.nonfinite_rows), "`suspect_labels`")
        left_out, parts = LeaveOneOut(totals.labelled.paired()), []
        check_same_samples(read("Scoring", lambda x: parts.append(_judged(x, left_out))), checksum)
    columns = [torch.cat(column).squeeze(-1) for column in zip(*parts, strict=True)]
    return SuspectLabels(*_by_index(columns, samples))


def _one_for_each_sample(calls: list[Rows], batch: Any, options: TrackingOptions) -> Rows:
    """The rows of a batch's `calls`, given that they are its samples and have its targets."""
    shapes, count = [tuple(rows.features.shape) for rows in calls], count_samples(batch)
    if len(calls) > 1 or len(shapes[0]) > 2 or count not in (None, shapes[0][0]):
        raise ValueError(
            f"A batch of {count} samples must give one row for each, but gave features of shapes "
            f"{shapes}. Pass `pool='mean'`, or name a `layer=` that runs once on all samples."
        )
    if calls[0].targets is None:
        raise ValueError(f"A batch has no labels to judge: {why_unusable(None, options)}.")
    return calls[0].flat()


def _judged(rows: Rows, left_out: LeaveOneOut) -> tuple[Tensor, Tensor, Tensor]:
    """The score, the target and the suggested target of each of `rows`, on the CPU."""
    assert rows.targets is not None
    counts, given = is_scorable(rows), rows.targets.cpu()
    predicted, doubts = left_out(rows.features[counts.to(rows.features.device)], given[counts])
    scores, suggested = no_targets(len(given), doubts), no_targets(len(given), predicted)
    scores[counts], suggested[counts] = doubts.cpu(), predicted.cpu()
    return scores, given, suggested


def _by_index(columns: list[Tensor], samples: Samples) -> list[Tensor]:
    """`columns` with each row at its sample's index in the data set, if a DataLoader gave those."""
    indices = indices_by_batch(samples)
    if not indices:
        return columns
    places = torch.cat(indices)
    if len(places) != len(columns[0]):
        raise ValueError(
            f"The loader has {len(places):,} samples, but the model gave {len(columns[0]):,} rows. "
            "Use a `collate_fn` that keeps each sample, and a module that runs on every batch."
        )
    size = max(int(places.max()) + 1, length_hint(getattr(samples.loader, "dataset", ())))
    return [no_targets(size, column).index_copy(0, places, column) for column in columns]


@dataclass(frozen=True, eq=False, repr=False)
class SuspectLabels:
    """What `suspect_labels` returns. Entry i of each tensor is for sample i of the data set.

    Attributes:
        scores: Higher is more suspect. For classes they run from 0 to √2. A sample that has no
            label, or that the loader does not give, has NaN.
        labels: The targets that were given.
        suggested: The targets that the other samples speak for.
    """

    scores: Tensor
    labels: Tensor
    suggested: Tensor

    @property
    def indices(self) -> Tensor:
        """The samples that have a score, with the most suspect first."""
        order = self.scores.argsort(descending=True, stable=True)
        return order[~self.scores[order].isnan()]

    def plot(self, dataset: Any, count: int = 12, classes: Sequence[str] | None = None) -> Any:
        """Draw the most suspect samples as a grid of images, or as a table of texts.

        Args:
            dataset: Gives by index an image or a text, or a tuple or a dict that holds one.
            count: How many samples to draw.
            classes: The name of each label. None takes the data set's `classes`, if it has them.

        Returns:
            The matplotlib figure.
        """
        check_count("count", count, least=1)
        names = getattr(dataset, "classes", None) if classes is None else classes
        indices = self.indices[:count].tolist()
        shown = [_image_or_text(dataset[index]) for index in indices]

        def named(target: Tensor) -> str:
            if names is None or target.is_floating_point():
                return target_as_text(target)
            return str(names[int(target)])

        captions = [
            f"#{at}: {named(self.labels[at])}\n→ {named(self.suggested[at])}?" for at in indices
        ]
        figure = new_figure()
        (_draw_texts if isinstance(shown[0], str) else _draw_images)(figure, shown, captions)
        return figure

    def __repr__(self) -> str:
        indices = torch.arange(len(self.scores), device="cpu")
        table = table_of_suspects(indices, self.labels, self.suggested, self.scores)
        return table or "No label is suspect."


def _image_or_text(item: Any) -> Any:
    """The first text or image in a data set's `item`. An image is scaled to run from 0 to 1."""
    parts = item.values() if isinstance(item, Mapping) else item
    for part in parts if isinstance(item, Mapping | tuple | list) else [item]:
        if isinstance(part, str):
            return part
        image = part.detach().cpu().float().numpy() if isinstance(part, Tensor) else np.array(part)
        if image.ndim == 3 and image.shape[0] in (1, 3):
            image = image.transpose(1, 2, 0)
        if image.ndim == 2 or (image.ndim == 3 and image.shape[2] in (1, 3, 4)):
            image = image.astype(float) - image.min()
            return image / (image.max() or 1)
    raise TypeError(
        f"A sample of the data set, a {type(item).__name__}, holds no image and no text. Pass "
        "`plot` a list of the images or the texts themselves, in the data set's order."
    )


def _draw_images(figure: Any, images: list[Any], captions: list[str]) -> None:
    columns = min(len(images), _COLUMNS)
    lines = -(-len(images) // columns)
    figure.set(size_inches=(1.7 * columns, 2.1 * lines), layout_engine="constrained")
    for place, (image, caption) in enumerate(zip(images, captions, strict=True), start=1):
        axes = figure.add_subplot(lines, columns, place)
        axes.imshow(image, cmap="gray")
        axes.set_title(caption, size=10, parse_math=False, usetex=False)
        axes.set_axis_off()


def _draw_texts(figure: Any, texts: list[str], captions: list[str]) -> None:
    figure.set(size_inches=(10, 0.5 * len(texts)))
    for place, (text, caption) in enumerate(zip(texts, captions, strict=True)):
        height = 1 - (place + 0.5) / len(texts)
        look = {"va": "center", "size": 9, "parse_math": False, "usetex": False}
        figure.text(0.01, height, caption, weight="bold", **look)
        figure.text(0.22, height, fill(shorten(text, 190, placeholder=" …"), 105), **look)
