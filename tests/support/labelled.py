"""Labelled data, a model whose features never move, and the scores to expect of them."""

import numpy as np
import scipy
import torch
from torch.nn.functional import normalize
from torch.utils.data import TensorDataset

import lightning_fk as fk
from tests.support.dense import with_labels
from tests.support.models import Net, fit, loader
from tests.support.reference import assert_matches

NAMES = {"alignment", "nc1", "linear_probe_accuracy", "linear_probe_r2"}


class Frozen(Net):
    """Its features never move, and its loss takes any batch."""

    def __init__(self):
        super().__init__(lr=0)

    def training_step(self, batch, batch_idx):
        return self(batch["x"] if isinstance(batch, dict) else batch[0]).sum()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.training_step(batch, batch_idx)

    test_step = validation_step


def classes(n, seed, labels=(0, 1, 2, 7)):
    """Unbalanced, overlapping, and with gaps in the labels."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(n, 4, generator=generator, dtype=torch.float64)
    scores = x + torch.randn(n, 4, generator=generator) + torch.tensor([0.6, 0, 0, -0.4])
    return x, torch.tensor(labels)[scores.argmax(dim=1)]


def amounts(n, seed):
    x, labels = classes(n, seed)
    return x, torch.stack([x[:, 0] + 1e4, labels * x[:, 1]], dim=1)


def tags(n, seed):
    """Multi-label targets, from a common label to a rare one."""
    x, _ = classes(n, seed)
    noise = torch.randn(n, 3, generator=torch.Generator().manual_seed(100 + seed))
    return x, (x[:, :3] + noise > torch.tensor([-0.5, 0.5, 1.5])).double()


def batches(pair, size=32):
    return loader(TensorDataset(*pair), size)


def run(train, val, model=None, settings=(), **options):
    train, val = (batches(d) if isinstance(d, tuple) else d for d in (train, val))
    monitor = fk.FeatureKernelMonitor(**options)
    settings = {"max_epochs": 1, **dict(settings)}
    return fit(model or Frozen(), monitor, train=train, val=val, **settings).callback_metrics


def check(logged, rows, fitted_on=None, prefix="fk_val/", features=None):
    features = features or Frozen().body
    fitted_on = fitted_on and (features(fitted_on[0]), fitted_on[1])
    truth = with_labels(features(rows[0]), rows[1], fitted_on)
    assert {name for name in NAMES if prefix + name in logged} == truth.keys()
    assert_matches(logged, truth, prefix)


TRAIN, VAL, PROBE = classes(1300, 1), classes(1100, 2), classes(60, 3)


def spoilt(pair, value, first):
    """From row `first` on, every third label is `value`."""
    labels = pair[1].clone()
    labels[first::3] = value
    return pair[0], labels


def features(pair, unit=False):
    rows = Frozen().body(pair[0]).detach()
    return (normalize(rows) if unit else rows).numpy(), pair[1].numpy()


def views(n, count=3):
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(count + 1, n, 4, generator=generator, dtype=torch.float64)
    return tuple(noise[0] + torch.tensor([0.1, 0.3, 1, 2]) * noise[1:])


class OnViews(Frozen):
    def training_step(self, batch, batch_idx):
        return sum(self(view).sum() for view in batch)


def lidar(all_views):
    """By the generalised eigenvalues of linear discriminant analysis."""
    rows = np.stack([Frozen().body(view).detach().numpy() for view in all_views])
    within = np.cov((rows - rows.mean(axis=0)).reshape(-1, rows.shape[-1]).T)
    values = scipy.linalg.eigvalsh(np.cov(rows.mean(axis=0).T), within)
    return np.exp(scipy.stats.entropy(values))
