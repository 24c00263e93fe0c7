"""Scenarios for the simulated device, about its solvers. Run with `python -m`."""

import copy
import json
from collections import Counter
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import lightning_fk as fk
from lightning_fk._stats.leading import top_eigenvector
from tests.support.handwritten import NAMES, weights
from tests.support.models import TRAIN, Net

ERRORS = (  # as the solver, TORCH_CUSOLVER_CHECK and the allocator raise them
    torch.linalg.LinAlgError("The algorithm failed to converge."),
    RuntimeError("cusolver error: CUSOLVER_STATUS_INTERNAL_ERROR"),
    torch.OutOfMemoryError("CUDA out of memory."),
)
SOLVERS = "eigh", "svd", "cholesky", "linalg_qr"  # those of cuSOLVER


class Device(TorchDispatchMode):
    """Counts the device's operations, views apart. With an `error`, its solvers raise that."""

    def __init__(self, error=None):
        super().__init__()
        self.error, self.operations = error, Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view and any(getattr(x, "device", None) == DEVICE for x in args):
            self.operations[op.name()] += 1
            if self.error and any(name in op.name() for name in SOLVERS):
                raise copy.copy(self.error)
        return op(*args, **kwargs or {})


def results(device):
    torch.manual_seed(0)
    rows, wide, weight = (torch.randn(*s).double().to(device) for s in [(40, 6), (9, 1030), (3, 6)])
    kernel = fk.FeatureKernel.from_features(rows, weight=weight)
    vector = top_eigenvector(wide.T @ wide)
    tensors = kernel.eigenvalues, kernel.output_norms, vector * vector[0].sign()
    tensors += (fk.mercer(fk.kernels.Gaussian(), rows).eigenvalues[:5],)
    assert {tensor.device.type for tensor in tensors} == {device.type}
    return [*torch.cat(tensors).tolist(), *kernel.summary().values(), *trained(device)]


def trained(device):
    """The weights after steps under each kind of shaping, and the linear probe's score."""
    model, (inputs, labels) = Net().to(device), (part.to(device) for part in TRAIN.tensors)
    controller = fk.Shaper(model, effective_rank=3)
    shapers = [controller, *(fk.Shaper(model, name, weight=0.01, warmup=0) for name in NAMES)]
    tracker, optimizer = fk.Tracker(model, alerts=False), torch.optim.SGD(model.parameters(), 0.1)
    for shaper in shapers:
        with shaper.watch(), tracker.watch("val", (inputs, labels)):
            loss = torch.nn.functional.cross_entropy(model(inputs), labels)
        (loss + shaper.loss()).backward()
        optimizer.step()
        shaper.close()
    values = tracker.report("val")
    tracker.close()
    return [*weights(model).tolist(), *values.values()]


def with_failing_solvers():
    found = []
    for error in ERRORS:
        with Device(error):
            found.append(results(DEVICE))
    return {"found": found, "expected": results(torch.device("cpu"))}


def iterations():
    """For matrices with known eigenvectors: the operations, the waits, and the vector's error."""
    index = torch.arange(1, 1031, dtype=torch.float64)
    axes = torch.linalg.qr(torch.randn(1030, 1030, dtype=torch.float64)).Q
    spectra = {
        "steep": index**-2,
        "flat": index**-0.1,
        "rank 1": (index == 1).double(),
        "rank 40": (index <= 40) * index**-0.01,
        "gap of 1e-4": (1 / index).index_fill(0, torch.tensor(1), 1 - 1e-4),
        "capped": torch.where(index <= 50, 1 - 1e-3 * index, 47 / index),
    }
    found = {}
    for name, spectrum in spectra.items():
        matrix = (axes * spectrum @ axes.T).to(DEVICE)
        COUNTS.clear()
        with Device() as device, mock.patch("torch.linalg.eigh", side_effect=AssertionError):
            vector = top_eigenvector(matrix)
        waits, vector = COUNTS["waits"], vector.cpu()
        error = (vector * (vector @ axes[:, 0]).sign() - axes[:, 0]).norm()
        found[name] = device.operations.total(), waits, error.item()
    return found


if __name__ == "__main__":
    from tests.device.simulation import COUNTS, DEVICE  # This registers the device for good.

    print(json.dumps({"failing": with_failing_solvers(), "iterations": iterations()}))
