"""What is compared in each scenario. Within one, all tuned methods get as many settings."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import lightning_fk as fk
from benchmarks.shaping import harm
from benchmarks.shaping.collapse import barlow_twins, collapse, sigreg, vicreg
from benchmarks.shaping.networks import DEEP_NETWORKS, NETWORKS
from benchmarks.shaping.plasticity import plasticity
from benchmarks.shaping.supervised import Classifier, control, small_sample
from benchmarks.shaping.training import Figures

Run = Callable[..., Figures]
Setting = dict[str, float]


class Case(NamedTuple):
    """A network and its data. The methods of a scenario run on each of its cases."""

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


def searched(
    trials: int, run: Run, name: str, knob: str, values: list[float], **arguments: Any
) -> Method:
    """For each case it tries `values`, and spends the rest of `trials` near the best so far."""
    settings = [{knob: value} for value in values]
    return Method(name, partial(run, **arguments), settings, trials - len(values))


def isotropy(search: Callable[..., Method], knob: str, values: list[float]) -> Method:
    """As many trials as a rival gets, but for one setting that all cases share."""
    return search(f"isotropy by {knob}", knob, values, penalty="isotropy")._replace(is_shared=True)


def built_in(model: Classifier, penalty: str, **options: Any) -> fk.SpectralRegularizer:
    return fk.SpectralRegularizer(penalty, **options)


def squared_capacity(model: Classifier, weight: float) -> fk.SpectralRegularizer:
    def penalty(moment: Tensor) -> Tensor:
        return model.head.weight.square().sum() * torch.linalg.eigvalsh(moment)[-1]

    return fk.SpectralRegularizer(penalty, weight, warmup=0.25)


for_collapse = partial(searched, 5, collapse)
for_plasticity = partial(searched, 4, plasticity)
advised_for_plasticity = {"penalty": "isotropy", "grad_ratio": 0.6}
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
    "depth": [Case(name, {"network": name}) for name in DEEP_NETWORKS],
    "harm": [Case(name, {"task": name}) for name in harm.TASKS if name != "whole fine-tune"],
    "pretrained": [Case(name, {"task": name}) for name in ("whole fine-tune", "LoRA")],
    **{scenario: [Case("MLP", {})] for scenario in ("control", "noise", "clean")},
}

METHODS = {
    "collapse": [
        fixed("no regularizer", collapse),
        fixed("random weights", collapse, steps=0),
        for_collapse("VICReg", "strength", [1, 4, 16], rival=vicreg),
        for_collapse("Barlow Twins", "strength", [0.1, 0.2, 0.4], rival=barlow_twins),
        for_collapse("SIGReg", "strength", [0.1, 0.3, 1], rival=sigreg),
        isotropy(for_collapse, "weight", [0.3, 1, 3]),
        isotropy(for_collapse, "grad_ratio", [1, 3, 9]),
    ],
    "plasticity": [
        fixed("no regularizer", plasticity),
        for_plasticity("weight decay", "weight_decay", [0.3, 1, 3]),
        for_plasticity("LayerNorm", "weight_decay", [0.3, 1, 3], normalised=True),
        for_plasticity("shrink and perturb", "shrink", [0.5, 0.7, 0.85, 1]),
        for_plasticity("L2 to the initial weights", "to_initial", [1e-4, 5e-4, 2.5e-3]),
        fixed("the line for plasticity", plasticity, **advised_for_plasticity),
    ],
    "depth": [
        fixed("no regularizer", plasticity),
        for_plasticity("weight decay", "weight_decay", [0.1, 0.3, 1]),
        for_plasticity("LayerNorm", "weight_decay", [0.1, 0.3, 1], normalised=True),
        for_plasticity("shrink and perturb", "shrink", [0.03, 0.1, 0.3, 1]),
        for_plasticity("L2 to the initial weights", "to_initial", [1e-4, 5e-4, 2.5e-3]),
        fixed("the line for plasticity", plasticity, **advised_for_plasticity),
    ],
    "harm": [
        fixed("no penalty", harm.harm),
        *(fixed(name, harm.harm, penalty=name) for name in PENALTIES),
    ],
    "pretrained": [
        fixed("no penalty", harm.harm),
        fixed("the line for plasticity", harm.harm, **advised_for_plasticity, layers="auto"),
        fixed("with floor=0", harm.harm, **advised_for_plasticity, layers="auto", floor=0),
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
        on_grid("capacity", partial(noisy, **capacity), "weight", 0.075, 1.5),
        on_grid("centred", partial(noisy, **capacity, centered=True), "weight", 0.075, 1.5),
        on_grid("squared", partial(noisy, shaping=squared_capacity), "weight", 0.025, 1.5),
        on_grid("floor=2", partial(noisy, **capacity, floor=2), "weight", 0.11, 1.5),
    ],
    "clean": [
        fixed("no regularizer", clean),
        on_grid("weight decay", clean, "weight_decay", 0.025, 2),
        on_grid("capacity", partial(clean, **capacity), "weight", 0.002, 2),
    ],
}
