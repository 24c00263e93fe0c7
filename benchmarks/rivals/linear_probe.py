"""The linear probe against scikit-learn's `RidgeClassifierCV`, from few rows to many."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import RidgeClassifierCV
from torch import Tensor, nn

import lightning_fk as fk
from benchmarks.rivals import data

ROWS_PER_FEATURE, TEST_ROWS = (0.5, 1, 2, 4, 8, 17), 1500
Pair = tuple[Tensor, Tensor]


def by_ours(train: Pair, test: Pair) -> float:
    model = nn.Sequential(nn.Identity())
    options = {"head": False, "layers": ["0"], "metrics": "linear_probe_accuracy", "alerts": False}
    tracker = fk.Tracker(model, probe=[train], **options)
    with tracker.watch("val", test):
        model(test[0])
    return tracker.report("val")["fk_val/0/linear_probe_accuracy"]


def by_scikit_learn(train: Pair, test: Pair) -> float:
    rows = train[0].double()
    ridges = np.logspace(-6, 3, 37) * float(len(rows) * rows.var(dim=0).mean())
    return RidgeClassifierCV(ridges).fit(rows.numpy(), train[1]).score(*test)


def table(cache: Path) -> Iterator[str]:
    images, texts = data.clothes(cache, data.RESNET_18), data.sayings(cache)
    sets = {f"ResNet-18, {x}": (images.layers[x], images.labels) for x in ("layer2.1", "layer4.1")}
    yield f"| features | {' | '.join(f'n = {x:g}·d' for x in ROWS_PER_FEATURE)} |"
    yield "| --- " * (len(ROWS_PER_FEATURE) + 1) + "|"
    for name, (rows, labels) in (sets | {"MiniLM": (texts.last, texts.labels)}).items():
        # scikit-learn would count a class that it never saw as a miss, so none is scored.
        cells = []
        for n in (int(share * rows.shape[1]) for share in ROWS_PER_FEATURE):
            is_tested = torch.isin(labels, labels[:n])
            is_tested[:-TEST_ROWS] = False
            splits = (rows[:n], labels[:n]), (rows[is_tested], labels[is_tested])
            routes = (by_ours, by_scikit_learn) if n + TEST_ROWS <= len(rows) else ()
            cells.append(" / ".join(f"{100 * route(*splits):.1f}" for route in routes))
        yield f"| {name}, d = {rows.shape[1]} | {' | '.join(cells)} |"
