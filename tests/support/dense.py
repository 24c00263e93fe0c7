"""Alignment, CKA, NC1 and the linear probe by their textbook routes, in NumPy and scikit-learn."""

import numpy as np
import torch
from sklearn.linear_model import Ridge, RidgeClassifier
from sklearn.metrics import r2_score


def cka(x, y):
    centring = np.eye(len(x)) - 1 / len(x)
    one, other = (centring @ a @ a.T @ centring for a in (np.asarray(x), np.asarray(y)))
    return np.sum(one * other) / np.linalg.norm(one) / np.linalg.norm(other)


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
        alpha = 1e-3 * len(x_fit) * x_fit.var(axis=0).mean()
        if is_class:
            values["linear_probe_accuracy"] = RidgeClassifier(alpha).fit(x_fit, y_fit).score(x, y)
        else:
            predicted = Ridge(alpha).fit(x_fit, y_fit).predict(x)
            values["linear_probe_r2"] = r2_score(y, predicted, multioutput="variance_weighted")
    return values


def _usable(features, targets):
    has_target = targets.isfinite() if targets.is_floating_point() else targets >= 0
    keep = has_target.reshape(len(targets), -1).all(dim=1) & torch.isfinite(features).all(dim=1)
    return features[keep].detach().double().numpy(), targets[keep].numpy()
