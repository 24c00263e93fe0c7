"""Train one network with random settings, and return its last curves beside the truth."""

import random
import warnings
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pytorch_lightning as pl
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss, normalize

import lightning_fk as fk
from benchmarks.curves.data import CLASSES, Data, Split

NORMS = "rkhs_norm", "rademacher", "norm_residual", "norm_bound", "steady_residual", "steady_bound"
RANKS = "effective_rank", "rankme"
ON_VIEWS = "linear_probe_accuracy", "rankme"


class Outcome(NamedTuple):
    settings: dict[str, Any]
    truth: float
    curves: dict[str, float]
    jumps: dict[str, float]  # the largest factor between two reports in a row
    findings: list[fk.Finding]
    first_and_last_score: tuple[float, float]  # of the linear probe


class Classifier(pl.LightningModule):
    def __init__(self, pixels: int, width: int, lr: float, weight_decay: float) -> None:
        super().__init__()
        layers = nn.Linear(pixels, 2 * width), nn.ReLU(), nn.Linear(2 * width, width), nn.ReLU()
        self.backbone, self.head = nn.Sequential(nn.Flatten(), *layers), nn.Linear(width, CLASSES)
        self.settings = {"lr": lr, "weight_decay": weight_decay}

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.backbone(images))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch: list[Tensor]) -> None:
        self(batch[0])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), **self.settings)


class Siamese(Classifier):
    """SimCLR's loss with the temperature `knob`, or VICReg's with that weight on the covariance."""

    def __init__(self, pixels: int, method: str, knob: float, erased: float, **rest: Any) -> None:
        super().__init__(pixels, 64, **rest)
        self.head = nn.Sequential(
            nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 32)
        )
        self.method, self.knob, self.erased = method, knob, erased

    def view(self, images: Tensor) -> Tensor:
        moved = images.roll(torch.randint(-1, 2, (2,)).tolist(), dims=(1, 2))
        return moved * (torch.rand_like(moved) > self.erased) + 0.2 * torch.randn_like(moved)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        one, other = (self(self.view(batch[0])) for _ in range(2))
        if self.method == "SimCLR":
            cosines = normalize(one) @ normalize(other).T
            return cross_entropy(cosines / self.knob, torch.arange(len(one)))
        covariance = one.T.cov()
        spread = (1 - (covariance.diagonal() + 1e-4).sqrt()).relu().mean()
        return mse_loss(one, other) + spread + self.knob * covariance.triu(1).square().sum() / 16


def supervised(data: Data, seed: int, epochs: int) -> Outcome:
    """The truth is the network's training accuracy less its test accuracy."""
    pl.seed_everything(seed, verbose=False)
    rows, noise = (
        len(data.train.labels) // random.choice([1, 2, 4]),
        random.choice([0, 0, 0.1, 0.3]),
    )
    settings = {"width": random.choice([32, 64, 128]), **_optimizer_settings()}
    train, val, test = (split.with_random_labels(noise) for split in data)
    train, model = train.first(rows), Classifier(train.images[0].numel(), **settings)
    monitor = fk.FeatureKernelMonitor(probe=rows)
    _fit(model, [monitor], train.loader(64, shuffle=True), val.loader(1000), epochs)
    curve = monitor.history.curve
    curves = {name: curve("probe", name)[1][-1] for name in (*NORMS, *RANKS, "nc1")}
    for name in ("linear_probe_accuracy", "alignment"):
        curves[f"{name}, probe less val"] = curve("probe", name)[1][-1] - curve("val", name)[1][-1]
    curves |= {"norm of the head's weights": _norm(model.head), "norm of all weights": _norm(model)}
    jumps = {name: np.exp(abs(np.diff(np.log(curve("probe", name)[1]))).max()) for name in NORMS}
    gap = _accuracy(model, train) - _accuracy(model, test)
    scores = curve("probe", "linear_probe_accuracy")[1]
    settings |= {"rows": rows, "noise": noise}
    return Outcome(settings, gap, curves, jumps, monitor.findings, (scores[0], scores[-1]))


def self_supervised(data: Data, seed: int, epochs: int) -> Outcome:
    """The truth is the test accuracy of a logistic regression on the backbone's output."""
    pl.seed_everything(seed, verbose=False)
    method = "SimCLR" if seed % 2 else "VICReg"
    knob = random.choice([0.1, 0.5, 2] if method == "SimCLR" else [0, 0.01, 0.1])
    settings = {"method": method, "knob": knob, "erased": random.choice([0.1, 0.4, 0.7])}
    settings |= _optimizer_settings()
    model = Siamese(data.train.images[0].numel(), **settings)
    # `training_step` augments its batch, so only a probe that goes to `forward` sees plain images.
    monitor = partial(fk.FeatureKernelMonitor, probe=1024, probe_forward=_on_plain_images)
    plain = monitor(metrics=["default", "knn_accuracy", "lidar"])
    centred = monitor(metrics=RANKS, centered=True, alerts=False, name="c")
    augmented = monitor(
        probe_forward=None, metrics=ON_VIEWS, centered=True, alerts=False, name="augmented"
    )
    _fit(model, [plain, centred, augmented], data.train.loader(128, shuffle=True), None, epochs)
    curve, names = (
        plain.history.curve,
        ("linear_probe_accuracy", "knn_accuracy", "alignment", *RANKS),
    )
    curves = {name: curve("probe", name, "backbone")[1][-1] for name in names}
    curves |= {f"{n}, centred": centred.history.curve("probe", n, "backbone")[1][-1] for n in RANKS}
    for name in ON_VIEWS:
        curves[f"{name}, on views"] = augmented.history.curve("probe", name, "backbone")[1][-1]
    curves["lidar"] = curve("train", "lidar", "backbone")[1][-1]
    curves["rankme in the projector"] = curve("probe", "rankme")[1][-1]
    curves |= {"rkhs_norm": curve("probe", "rkhs_norm")[1][-1], "norm of all weights": _norm(model)}
    with torch.no_grad():
        train, test = ((model.backbone(x).numpy(), y.numpy()) for x, y in (data.train, data.test))
    fit = make_pipeline(StandardScaler(), LogisticRegression(max_iter=2000)).fit(*train)
    scores = curve("probe", "linear_probe_accuracy", "backbone")[1]
    return Outcome(settings, fit.score(*test), curves, {}, plain.findings, (scores[0], scores[-1]))


def _on_plain_images(model: nn.Module, batch: list[Tensor]) -> None:
    model(batch[0])


def _optimizer_settings() -> dict[str, float]:
    return {"lr": 10 ** random.uniform(-3.5, -1.7), "weight_decay": random.choice([0, 0.1, 1])}


def _fit(model: Classifier, monitors: list[Any], train: Any, val: Any, epochs: int) -> None:
    quiet = dict.fromkeys(
        ["enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    trainer = pl.Trainer(
        accelerator="cpu", callbacks=monitors, max_epochs=epochs, logger=False, **quiet
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trainer.fit(model, train, val)


@torch.no_grad()
def _accuracy(model: Classifier, split: Split) -> float:
    return float((model(split.images).argmax(dim=1) == split.labels).float().mean())


@torch.no_grad()
def _norm(module: nn.Module) -> float:
    return float(nn.utils.parameters_to_vector(module.parameters()).norm())
