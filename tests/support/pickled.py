"""The public objects that tests/formats/pickles-*.pkl hold, each as its release built it.

The pickles name the functions and the class here, so these must keep their names.
"""

import torch

import lightning_fk as fk
from tests.support.models import PROBE, TRAIN, VAL, Net, fit, loader, trained

X = TRAIN.tensors[0]


class NotingMonitor(fk.FeatureKernelMonitor):
    def __init__(self, note):
        super().__init__(metrics="all", alerts=False, name="noted")
        self.note = note


def labels_of(batch):
    return batch[1]


def positive_rows(batch):
    return batch[0][:, 0] > -1


def doubled(output):
    return 2 * output


def width_of(kernel):
    return kernel.num_features


def frobenius(moment):
    return moment.square().sum()


def forward_on(module, batch):
    module(batch[0])


def monitors():
    full = fk.FeatureKernelMonitor(
        "head",
        layers=["body.0"],
        metrics=["default", "srank", width_of],
        targets=labels_of,
        ignore_index=7,
        max_classes=9,
        drift=True,
        max_drift_rows=6,
        transform={"body.0": doubled},
        mask=positive_rows,
        max_rows=3,
        max_width=99,
        probe=list(loader(PROBE)),
        probe_forward=forward_on,
        ridge=0.1,
        centered=True,
        normalize=True,
        every_n_steps=5,
        num_eigenvalues=2,
        figures=False,
        name="full",
    )
    few = fk.FeatureKernelMonitor(False, layers="body", metrics=["trace"], name="few")
    return {"plain": fk.FeatureKernelMonitor(), "full": full, "few": few, "own": NotingMonitor("a")}


def shapers():
    return {
        "capacity": fk.SpectralRegularizer(
            "capacity", 0.25, floor=0.1, mask=positive_rows, max_rows=5
        ),
        "power law": fk.SpectralRegularizer("power_law", 0.2, alpha=2, layers="body", warmup=3),
        "function": fk.SpectralRegularizer(frobenius, 0.1, head="head", centered=True, name="f"),
        "rank": fk.SpectrumController(effective_rank=4.5, centered=True),
        "cap": fk.SpectrumController(max_op_norm=0.1, layers=["body.0", "body"], max_width=99),
    }


def metrics():
    """Each has seen X, some of which still waits to be added."""
    spectra = {
        "spectrum": fk.FeatureKernelSpectrum(centered=True, normalize=True),
        "summary": fk.FeatureKernelSummary(["srank", "trace", width_of]),
    }
    norms = {
        "norm": fk.RKHSNorm(0.5, reduction="none"),
        "bound": fk.OperatorNormBound(relative_ridge=0.01),
    }
    for rows in X.split(10):
        for metric in spectra.values():
            metric.update(rows)
        for metric in norms.values():
            metric.update(rows, X[:2], X[0, :2])
        if len(rows) == 10:
            for metric in (spectra | norms).values():
                metric.compute()
    norms["bound"].update(VAL.tensors[0], X[:2], X[0, :2], holdout=True)
    return spectra | norms


def wide_features():
    """Wider than one band of a packed matrix, and nearly all 0, which keeps the file small."""
    features = torch.zeros(len(X), 520, dtype=torch.float64)
    features[:, [0, 511, 512, 519]] = X
    return features


def results():
    kernel = fk.feature_kernel(Net(), [X], progress=False)
    gaussian = fk.kernels.Gaussian() + fk.kernels.Linear()
    features = Net().body(X).detach()
    return {
        "kernel": kernel,
        "wide kernel": fk.FeatureKernel.from_features(wide_features()),
        "mercer features": fk.analysis.MercerFeatures(kernel, Net().requires_grad_(False), first=2),
        "extremes": fk.analysis.extreme_samples(kernel, features, 0),
        "mercer": fk.mercer(gaussian, X),
        "ridge fit": fk.kernels.ridge_regression(gaussian, X, X[:, 0], 0.1),
        "functions": (fk.mercer, fk.feature_kernel, fk.kernels.ridge_regression),
    }


def used_objects():
    """The callbacks after a run, and the rest."""
    watching, shaping = monitors(), shapers()
    fit(Net(), *watching.values())
    trained(Net(), *shaping.values())
    return watching | shaping | metrics() | results()
