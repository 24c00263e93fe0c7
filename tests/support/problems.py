"""Seeded random features and heads."""

import random

import torch

import lightning_fk as fk
from tests.support.reference import close


class Problem:
    def __init__(self, seed):
        torch.manual_seed(seed)
        self.random = random.Random(seed)
        n, d, outputs = (self.random.randint(1, most) for most in (40, 12, 4))
        held_out = self.random.choice([0, 3, 20])
        points = torch.randn(n + held_out, d, dtype=torch.float64) + self.random.random()
        points[:, 1:] *= torch.rand(d - 1) > 0.2
        self.features, self.holdout = points[:n], points[n:]
        self.weight = torch.randn(outputs, d, dtype=torch.float64)
        self.bias = self.random.choice([None, torch.randn(outputs, dtype=torch.float64)])
        self.ridge = self.random.choice([None, 0.01, 5.0])

    def metrics(self, batches, holdout=None):
        spectrum = fk.FeatureKernelSpectrum()
        norm, bound = fk.RKHSNorm(self.ridge), fk.OperatorNormBound(self.ridge)
        for batch in batches:
            spectrum.update(batch)
            norm.update(batch, self.weight, self.bias)
            bound.update(batch, self.weight, self.bias)
        if holdout is not None:
            bound.update(holdout, self.weight, self.bias, holdout=True)
        return spectrum, norm, bound

    def assert_same_as_one_batch(self, metrics):
        for found, whole in zip(metrics, self.metrics([self.features], self.holdout), strict=True):
            name = "norm_bound" if isinstance(found, fk.OperatorNormBound) else ""
            assert found.compute().tolist() == close(whole.compute().tolist(), name)

    def summary(self, rotation=None):
        tensors = self.features, self.weight, self.holdout
        features, weight, holdout = tensors if rotation is None else (t @ rotation for t in tensors)
        return fk.FeatureKernel.from_features(
            features, weight=weight, bias=self.bias, holdout=holdout, ridge=self.ridge
        ).summary()
