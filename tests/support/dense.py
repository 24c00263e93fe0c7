"""Alignment, CKA, NC1 and the linear probe by their textbook routes, in NumPy and scikit-learn."""

import numpy as np
import torch
from sklearn.linear_model import Ridge, RidgeClassifier
from sklearn.metrics import r2_score


def cka(x, y):
    centring = np.eye(len(x)) - 1 / len(x)
    one, other = (centring @ a @ a.T @ centring for a in (np.asarray(x), np.asarray(y)))
    return np.sum(one * other) / np.linalg.norm(one) / np.linalg.norm(other)


def unbiased_cka(x, y):
    """By the n×n formula for HSIC₁ of Song et al. 2012."""
    n, (x, y) = len(x), (np.asarray(a, dtype=float) for a in (x, y))
    one, other = (a @ a.T * (1 - np.eye(n)) for a in (x, y))

    def hsic(a, b):
        crossed = a.sum(axis=0) @ b.sum(axis=0)
        return np.sum(a * b) + a.sum() * b.sum() / (n - 1) / (n - 2) - 2 * crossed / (n - 2)

    return hsic(one, other) / np.sqrt(hsic(one, one) * hsic(other, other))


def ridge(kind, x, y):
    """scikit-learn's `kind` with the linear probe's ridge, chosen here by n×n hat matrices."""
    (n, d), x = x.shape, x - x.mean(axis=0)
    y = (y[:, None] == np.unique(y) if y.dtype.kind == "i" else y.reshape(n, -1)).astype(float)

    def error(alpha):
        hat = 1 / n + x @ np.linalg.solve(x.T @ x + alpha * np.eye(d), x.T)
        return np.square(y - hat @ y).sum() / (1 - np.trace(hat) / n) ** 2

    unit = np.square(x).sum() / d
    return kind(1e-3 * unit if n > 16 * d else min(np.logspace(-5, 1.5, 27) * unit, key=error))


def nc1(x, labels):
    means = {c: x[labels == c].mean(axis=0) for c in np.unique(labels)}
    within = x - np.stack([means[c] for c in labels])
    between = np.cov(np.stack(list(means.values())).T, bias=True)
    return np.trace(within.T @ within / len(x) @ np.linalg.pinv(between, 1e-12)) / len(means)


def with_labels(features, targets, fitted_on=None):
    """What is to be logged for these rows, with a probe fitted on other (features, targets)."""
    x, y = _usable(features, targets)
    is_class = y.dtype.kind == "i"
    values = {
        "alignment": cka(x, y[:, None] == np.unique(y) if is_class else y.reshape(len(y), -1))
    }
    if is_class:
        values["nc1"] = nc1(x, y)
    if fitted_on is not None:
        x_fit, y_fit = _usable(*fitted_on)
        fit = ridge(RidgeClassifier if is_class else Ridge, x_fit, y_fit).fit(x_fit, y_fit)
        if is_class:
            is_seen = np.isin(y, y_fit)
            values["linear_probe_accuracy"] = fit.score(x[is_seen], y[is_seen])
        else:
            predicted = fit.predict(x)
            values["linear_probe_r2"] = r2_score(y, predicted, multioutput="variance_weighted")
    return values


def _usable(features, targets):
    has_target = targets.isfinite() if targets.is_floating_point() else targets >= 0
    keep = has_target.reshape(len(targets), -1).all(dim=1) & torch.isfinite(features).all(dim=1)
    return features[keep].detach().double().numpy(), targets[keep].numpy()
