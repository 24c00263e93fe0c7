"""What is compared in each scenario. Within one, all tuned methods get as many settings."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import lightning_fk as fk
from benchmarks.shaping import harm
from benchmarks.shaping.collapse import barlow_twins, collapse, sigreg, vicreg
from benchmarks.shaping.networks import NETWORKS
from benchmarks.shaping.plasticity import plasticity
from benchmarks.shaping.supervised import Classifier, control, small_sample
from benchmarks.shaping.training import Figures

Run = Callable[..., Figures]
Setting = dict[str, float]


class Case(NamedTuple):
    """A network and its data. Each method of a scenario runs on each of its cases."""

    name: str
    arguments: dict[str, Any]
    is_on_digits: bool = False


class Method(NamedTuple):
    name: str
    run: Run
    settings: list[Setting]
    further_trials: int = 0  # after `settings`, each placed by the scores so far
    is_shared: bool = False  # whether one setting must serve all cases
    scenario: str = ""


def fixed(name: str, run: Run, **arguments: Any) -> Method:
    return Method(name, partial(run, **arguments), [{}])


def on_grid(name: str, run: Run, knob: str, least: float, factor: float) -> Method:
    return Method(name, run, [{knob: float(f"{least * factor**i:.2g}")} for i in range(8)])


def searched(name: str, run: Run, knob: str, values: list[float], **arguments: Any) -> Method:
    """Five trials for each case: three `values`, and two more near the best."""
    return Method(name, partial(run, **arguments), [{knob: x} for x in values], further_trials=2)


def ours(penalty: str, run: Run, knob: str, values: list[float], **arguments: Any) -> Method:
    """Five trials likewise, but for one setting that all cases share."""
    method = searched(f"{penalty} by {knob}", run, knob, values, penalty=penalty, **arguments)
    return method._replace(is_shared=True)


def built_in(model: Classifier, penalty: str, **options: Any) -> fk.SpectralRegularizer:
    return fk.SpectralRegularizer(penalty, **options)


def squared_capacity(model: Classifier, weight: float) -> fk.SpectralRegularizer:
    def penalty(moment: Tensor) -> Tensor:
        return model.head.weight.square().sum() * torch.linalg.eigvalsh(moment)[-1]

    return fk.SpectralRegularizer(penalty, weight, warmup=0.25)


noisy = partial(small_sample, noise=0.4)
clean = partial(small_sample, noise=0.0)
capacity = {"shaping": built_in, "penalty": "capacity"}
PENALTIES = [name for name in fk.penalties.__all__ if name != "second_moment"]

CASES = {
    "collapse": [Case(name, {"network": name}) for name in ("CNN", "ViT")],
    "plasticity": [
        *(Case(name, {"network": name}) for name in NETWORKS),
        Case("MLP on digits", {"network": "MLP"}, is_on_digits=True),
    ],
    "harm": [Case(name, {"task": name}) for name in harm.TASKS],
    **{scenario: [Case("MLP", {})] for scenario in ("control", "noise", "clean")},
}

METHODS = {
    "collapse": [
        fixed("no regularizer", collapse),
        fixed("random weights", collapse, steps=0),
        searched("VICReg", collapse, "strength", [1, 4, 16], rival=vicreg),
        searched("Barlow Twins", collapse, "strength", [0.005, 0.03, 0.2], rival=barlow_twins),
        searched("SIGReg", collapse, "strength", [0.01, 0.05, 0.25], rival=sigreg),
        ours("isotropy", collapse, "weight", [0.3, 1, 3]),
        ours("isotropy", collapse, "grad_ratio", [0.5, 1, 2]),
    ],
    "plasticity": [
        fixed("no regularizer", plasticity),
        searched("weight decay", plasticity, "weight_decay", [0.3, 1, 3]),
        searched("LayerNorm", plasticity, "weight_decay", [0.1, 0.3, 1], normalised=True),
        searched("shrink and perturb", plasticity, "shrink", [0.25, 0.5, 1]),
        searched("L2 to the initial weights", plasticity, "to_initial", [1e-4, 5e-4, 2.5e-3]),
        ours("isotropy", plasticity, "weight", [0.03, 0.1, 0.3]),
        ours("isotropy", plasticity, "grad_ratio", [0.03, 0.1, 0.3]),
    ],
    "harm": [
        fixed("no penalty", harm.harm),
        fixed("isotropy, default", harm.harm, penalty="isotropy"),
        fixed("isotropy, grad_ratio=0.03", harm.harm, penalty="isotropy", grad_ratio=0.03),
    ],
    "control": [
        fixed("no controller", control),
        *(fixed(f"rank × {by:g}", control, rank=by) for by in (0.5, 1.5, 2.5, 4, 6)),
        fixed("cap at op_norm / 30", control, cap=1 / 30),
    ],
    "noise": [
        fixed("no regularizer", noisy),
        fixed("early stopping", noisy, stop_early=True),
        on_grid("weight decay", noisy, "weight_decay", 0.7, 1.5),
        fixed("capacity, default", noisy, **capacity),
        on_grid("capacity", partial(noisy, **capacity), "weight", 0.075, 1.5),
        on_grid("centred", partial(noisy, **capacity, centered=True), "weight", 0.075, 1.5),
        on_grid("squared", partial(noisy, shaping=squared_capacity), "weight", 0.025, 1.5),
        on_grid("floor=2", partial(noisy, **capacity, floor=2), "weight", 0.11, 1.5),
    ],
    "clean": [
        fixed("no regularizer", clean),
        on_grid("weight decay", clean, "weight_decay", 0.025, 2),
        on_grid("capacity", partial(clean, **capacity), "weight", 0.002, 2),
        *(fixed(f"{name}, default", clean, shaping=built_in, penalty=name) for name in PENALTIES),
    ],
}
