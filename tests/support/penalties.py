"""Inputs for the penalty functions, and one way to call them all."""

import pytest
import torch

import lightning_fk as fk
from tests.support.handwritten import NAMES, WITH_HEAD

every_penalty = pytest.mark.parametrize("name", NAMES)
centred_or_not = pytest.mark.parametrize("centered", [False, True])


def call(name, features, weight, bias=None, **kwargs):
    head = {"rkhs_norm": (weight, bias)}.get(name, (weight,)) if name in WITH_HEAD else ()
    return getattr(fk.penalties, name)(features, *head, **kwargs)


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def with_spectrum(spectrum, rows, width):
    """Features whose second moment has these eigenvalues, in random directions."""
    left, right = (torch.linalg.qr(normal(size, len(spectrum))).Q for size in (rows, width))
    return left * (rows * spectrum).sqrt() @ right.T
