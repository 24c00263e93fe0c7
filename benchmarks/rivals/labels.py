"""`suspect_labels` against cleanlab, at finding the tenth of the labels that were changed."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from statistics import mean

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score
from sklearn.model_selection import cross_val_predict
from sklearn.preprocessing import scale
from torch import Tensor, nn

import lightning_fk as fk
from benchmarks.rivals import data

ROWS, SHARE, SEEDS = 4000, 0.1, range(3)
NOISES = "any class", "the next class"
OURS = "ours"
Scored = Iterator[tuple[str, np.ndarray, float]]  # a setting, its scores and its seconds


def with_noise(labels: Tensor, noise: str, seed: int) -> Tensor:
    generator, classes = torch.Generator().manual_seed(seed), int(labels.max()) + 1
    is_changed = torch.rand(len(labels), generator=generator) < SHARE
    steps = torch.randint(1, classes, labels.shape, generator=generator)
    return (labels + is_changed * (steps if noise == "any class" else 1)) % classes


def timed(work: Callable[[], np.ndarray]) -> tuple[np.ndarray, float]:
    start = time.process_time()
    return work(), time.process_time() - start


def by_ours(features: Tensor, labels: Tensor) -> Scored:
    batches = list(zip(features.split(256), labels.split(256), strict=True))
    find = partial(fk.analysis.suspect_labels, nn.Sequential(nn.Identity()), batches, layer="0")
    yield OURS, *timed(lambda: find(progress=False).scores.numpy())


def by_cleanlab(features: Tensor, labels: Tensor) -> Scored:
    """On five-fold logistic regression as its manual advises, and by Datalab's neighbours."""
    from cleanlab import Datalab
    from cleanlab.rank import get_label_quality_scores

    x, y = features.numpy(), labels.numpy()
    fits = {"as they are, C = 1": (x, 1)}
    fits |= {f"standardised, C = {c:g}": (scale(x), c) for c in (1e-4, 1e-3, 1e-2, 1e-1)}
    for name, (rows, c) in fits.items():
        model = LogisticRegression(C=c, max_iter=400)
        shares, fitting = timed(partial(cross_val_predict, model, rows, y, method="predict_proba"))
        for method in ("self_confidence", "normalized_margin"):
            quality, scoring = timed(partial(get_label_quality_scores, y, shares, method=method))
            yield f"{name}, {method}", -quality, fitting + scoring

    def by_neighbours() -> np.ndarray:
        lab = Datalab({"label": y}, label_name="label", verbosity=0)
        lab.find_issues(features=x, issue_types={"label": {}})
        return -lab.get_issues("label")["label_score"].to_numpy()

    yield "Datalab on the features", *timed(by_neighbours)


def table(cache: Path) -> Iterator[str]:
    sets = {"images": data.clothes(cache, data.RESNET_18), "texts": data.sayings(cache)}
    precisions, seconds = defaultdict(lambda: defaultdict(list)), defaultdict(list)
    for (kind, known), noise, seed in product(sets.items(), NOISES, SEEDS):
        features, truth = known.last[:ROWS], known.labels[:ROWS]
        labels = with_noise(truth, noise, seed)
        for setting, scores, taken in (*by_ours(features, labels), *by_cleanlab(features, labels)):
            precision = average_precision_score(labels != truth, scores)
            precisions[setting][f"{kind}, {noise}"].append(precision)
            seconds[setting].append(taken)
    yield f"| setting | {' | '.join(precisions[OURS])} | mean | seconds |"
    yield "| --- " * 7 + "|"
    for setting, by_case in precisions.items():
        means = list(map(mean, by_case.values()))
        cells = " | ".join(f"{value:.3f}" for value in (*means, mean(means)))
        yield f"| {setting} | {cells} | {mean(seconds[setting]):.2f} |"
