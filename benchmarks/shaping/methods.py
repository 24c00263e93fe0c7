"""What is compared in each scenario. Within one, all tuned methods get as many settings."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import lightning_fk as fk
from benchmarks.shaping import scenarios
from benchmarks.shaping.models import Classifier


class Method(NamedTuple):
    name: str
    run: Callable[..., scenarios.Figures]
    settings: list[dict[str, Any]]


def fixed(name: str, run: Callable[..., scenarios.Figures], **setting: Any) -> Method:
    return Method(name, partial(run, **setting), [{}])


def tuned(
    name: str, run: Callable[..., scenarios.Figures], knob: str, least: float, factor: float
) -> Method:
    return Method(name, run, [{knob: float(f"{least * factor**i:.2g}")} for i in range(8)])


def in_each_view(method: Method) -> Method:
    views = ("shift", "drop", "both")
    return method._replace(settings=[{"views": v} | s for v in views for s in method.settings])


def built_in(model: Classifier, penalty: str, **options: Any) -> fk.SpectralRegularizer:
    return fk.SpectralRegularizer(penalty, **options)


def squared_capacity(model: Classifier, weight: float) -> fk.SpectralRegularizer:
    def penalty(moment: Tensor) -> Tensor:
        return model.head.weight.square().sum() * torch.linalg.eigvalsh(moment)[-1]

    return fk.SpectralRegularizer(penalty, weight, warmup=0.25)


noisy = partial(scenarios.small_sample, noise=0.4)
clean = partial(scenarios.small_sample, noise=0.0)
capacity = {"shaping": built_in, "penalty": "capacity"}
PENALTIES = [name for name in fk.penalties.__all__ if name != "second_moment"]
VICREG = [
    {"variance": variance, "covariance": covariance}
    for variance, covariance in [
        (1, 0.04),  # the paper's
        *((1, 1), (4, 1), (4, 4), (16, 4), (16, 16), (64, 16), (256, 64)),
    ]
]

METHODS = {
    "control": [
        fixed("no controller", scenarios.control),
        *(fixed(f"rank × {by:g}", scenarios.control, rank=by) for by in (0.5, 1.5, 2.5, 4, 6)),
        fixed("cap at op_norm / 30", scenarios.control, cap=1 / 30),
    ],
    "collapse": [
        fixed("no regularizer", scenarios.collapse),
        fixed("random weights", scenarios.collapse, steps=0),
        fixed("raw pixels", scenarios.raw_pixels),
        in_each_view(Method("VICReg", scenarios.collapse, VICREG)),
        in_each_view(fixed("isotropy, default", scenarios.collapse, isotropy=0.3)),
        in_each_view(tuned("isotropy", scenarios.collapse, "isotropy", 0.075, 2)),
    ],
    "plasticity": [
        fixed("no regularizer", scenarios.plasticity),
        tuned("weight decay", scenarios.plasticity, "weight_decay", 0.05, 2),
        tuned("isotropy", scenarios.plasticity, "isotropy", 0.005, 2),
        tuned("trace", scenarios.plasticity, "trace", 0.002, 2),
    ],
    "noise": [
        fixed("no regularizer", noisy),
        fixed("early stopping", noisy, stop_early=True),
        tuned("weight decay", noisy, "weight_decay", 0.7, 1.5),
        fixed("capacity, default", noisy, **capacity),
        tuned("capacity", partial(noisy, **capacity), "weight", 0.075, 1.5),
        tuned("centred", partial(noisy, **capacity, centered=True), "weight", 0.075, 1.5),
        tuned("squared", partial(noisy, shaping=squared_capacity), "weight", 0.025, 1.5),
        tuned("floor=2", partial(noisy, **capacity, floor=2), "weight", 0.11, 1.5),
    ],
    "clean": [
        fixed("no regularizer", clean),
        tuned("weight decay", clean, "weight_decay", 0.025, 2),
        tuned("capacity", partial(clean, **capacity), "weight", 0.002, 2),
        *(fixed(f"{name}, default", clean, shaping=built_in, penalty=name) for name in PENALTIES),
    ],
}
