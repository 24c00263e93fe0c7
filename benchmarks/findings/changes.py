"""The faults and the healthy variants. Each maps a recipe to the fields that it changes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightly.loss import VICRegLoss
from torch import Tensor, nn
from torch.nn.functional import mse_loss
from torch.optim.lr_scheduler import LambdaLR, OneCycleLR

from benchmarks.findings import objectives
from benchmarks.findings.data import Data, Rows, augment
from benchmarks.findings.models import WithoutGradient
from benchmarks.findings.training import Recipe

Fields = dict[str, Any]
Change = Callable[[Recipe], Fields]

MLP, CNN, LM, SSL, TUNED = FAMILIES = "mlp", "cnn", "language", "self-supervised", "pretrained"
CLASSIFIERS, FROM_SCRATCH = (MLP, CNN, TUNED), (MLP, CNN, LM, SSL)


def scheduled(factor: Callable[[int], float]) -> Fields:
    return {"schedule": lambda optimizer, steps: LambdaLR(optimizer, factor)}


def on_output(block: str, function: Callable[[Tensor], Tensor]) -> Fields:
    """As if the block's `forward` ended with that function."""

    def edit(model: nn.Module) -> None:
        model.get_submodule(block).register_forward_hook(lambda _, inputs, out: function(out))

    return {"edit_model": edit}


def on_rows(function: Callable[[Rows], Rows], val: bool = False) -> Fields:
    """Changes the training rows, and on request the validation rows too."""
    return {"edit_data": lambda d: Data(function(d.train), function(d.val) if val else d.val)}


def nan_batch(recipe: Recipe) -> Fields:
    """One image is blank, and is divided by its own standard deviation."""
    at = recipe.steps * 2 // 5

    def edit(inputs: Tensor, step: int) -> Tensor:
        return inputs.index_fill(0, torch.tensor(3), torch.nan) if step == at else inputs

    return {"edit_inputs": edit, "planted_at": at}


def root_in_loss(recipe: Recipe) -> Fields:
    """A penalty on the norm of each weight has no gradient at a bias of 0."""

    def loss(model: nn.Module, batch: Any) -> Tensor:
        norms = sum(weight.square().sum().sqrt() for weight in model.parameters())
        return recipe.loss(model, batch) + 1e-4 * norms

    return {"loss": loss, "planted_at": 0}


def rate_jump(recipe: Recipe) -> Fields:
    """A step schedule multiplies the rate where it should divide it."""
    at, factor = recipe.steps // 2, recipe.high_rate / recipe.rate
    return scheduled(lambda step: factor if step >= at else 1) | {"planted_at": at}


def shuffled(rows: Rows) -> Rows:
    return Rows(rows.inputs, rows.labels[torch.randperm(len(rows.labels))])


def noisy(rows: Rows) -> Rows:
    is_wrong = torch.rand(len(rows.labels)) < 0.4
    return Rows(rows.inputs, torch.where(is_wrong, shuffled(rows).labels, rows.labels))


def other_preparation(data: Data) -> Data:
    """Validation images are not standardised, and validation text has another vocabulary."""
    inputs, labels = data.val
    if inputs.is_floating_point():
        return Data(
            data.train, Rows((inputs - inputs.min()) / (inputs.max() - inputs.min()), labels)
        )
    table = torch.cat([torch.zeros(1).long(), 1 + torch.randperm(int(inputs.max()) + 1)])
    table = table.clamp(max=int(data.train.inputs.max()))
    return Data(data.train, Rows(table[inputs], table[labels] if labels.ndim > 1 else labels))


def transposed_validation(data: Data) -> Data:
    return Data(data.train, Rows(data.val.inputs.mT, data.val.labels))


def stale_statistics(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1e-5


def negative_bias(recipe: Recipe) -> Fields:
    return {"edit_model": lambda m: nn.init.constant_(m.get_parameter(recipe.bias), -4.0)}


def frozen(recipe: Recipe) -> Fields:
    return {
        "edit_model": lambda m: [m.get_submodule(n).requires_grad_(False) for n in recipe.early]
    }


def under_no_grad(recipe: Recipe) -> Fields:
    def edit(model: nn.Module) -> None:
        for name in recipe.early:
            model.set_submodule(name, WithoutGradient(model.get_submodule(name)))

    return {"edit_model": edit}


def unbalanced(rows: Rows) -> Rows:
    """Keeps all of the first class, and less of each next one, down to a tenth of the last."""
    return rows.take(torch.rand(len(rows.labels)) < 0.1 ** (rows.labels / rows.labels.max()))


def regression(recipe: Recipe) -> Fields:
    """Predicts the contrast of an image."""
    fields = on_rows(lambda rows: Rows(rows.inputs, 3 * rows.inputs.flatten(1).std(1)), val=True)
    fields |= {"model": partial(recipe.model, outputs=1), "rate": min(recipe.rate, 0.01)}
    return fields | {"loss": objectives.regression, "score": objectives.explained_variance}


def other_optimizer(recipe: Recipe) -> Fields:
    if recipe.rate >= 0.02:
        return {"optimizer": torch.optim.Adam, "rate": 2e-3}
    return {"optimizer": partial(torch.optim.SGD, momentum=0.9), "rate": 0.03}


def weight_decay(recipe: Recipe) -> Fields:
    decay = 5e-3 if recipe.rate >= 0.02 else 0.5
    return {"optimizer": partial(recipe.optimizer, weight_decay=decay)}


def one_cycle(recipe: Recipe) -> Fields:
    return {"schedule": lambda optimizer, steps: OneCycleLR(optimizer, 3 * recipe.rate, steps)}


def plain_projector(model: Any) -> None:
    layers = model.head.layers
    model.head.layers = nn.Sequential(*(m for m in layers if not isinstance(m, nn.BatchNorm1d)))


def without_repulsion(compare: Callable[[Tensor, Tensor], Tensor], batchnorm: bool) -> Change:
    """BatchNorm in the projector keeps the scale and the mean, so that only the rank can fall."""
    fields = {"loss": objectives.on_views(compare)}
    return lambda r: fields if batchnorm else fields | {"edit_model": plain_projector}


# For each kind of finding, the faults that it is the cause of, and the families that they apply to.
FAULTS: dict[str, dict[str, tuple[tuple[str, ...], Change]]] = {
    "nonfinite": {
        "nan-batch": ((*CLASSIFIERS, SSL), nan_batch),
        "log-in-block": (FAMILIES, lambda r: on_output(r.last, torch.log) | {"planted_at": 0}),
        "root-in-loss": ((CNN, SSL), root_in_loss),
    },
    "exploding": {
        "rate-too-high": (FAMILIES, lambda r: {"rate": r.high_rate, "planted_at": 0}),
        "rate-jump": (FAMILIES, rate_jump),
    },
    "not_learning": {
        "detached": (FAMILIES, lambda r: on_output(r.last, Tensor.detach)),
        "not-in-optimiser": (FAMILIES, lambda r: {"optimised": r.head}),
        "rate-too-low": (FAMILIES, lambda r: {"rate": r.rate / 1e4}),
    },
    "no_signal": {
        "shuffled-labels": ((*CLASSIFIERS, LM), lambda r: on_rows(shuffled)),
        "all-labels-shuffled": ((MLP, CNN), lambda r: on_rows(shuffled, val=True)),
    },
    "overfitting": {
        "tiny-set": (
            (*CLASSIFIERS, LM),
            lambda r: {"rows": 2 * r.batch_size, "epochs": r.steps // 3},
        ),
        "noisy-labels": ((MLP, CNN), lambda r: on_rows(noisy) | {"rows": 512, "epochs": 60}),
    },
    "shift": {
        "other-preparation": ((*CLASSIFIERS, LM), lambda r: {"edit_data": other_preparation}),
        "stale-batchnorm": ((CNN, TUNED), lambda r: {"edit_model": stale_statistics}),
    },
    "collapse": {
        "distance-only": ((SSL,), without_repulsion(mse_loss, False)),
        "cosine-only": ((SSL,), without_repulsion(objectives.negative_cosine, False)),
        "no-covariance": ((SSL,), without_repulsion(VICRegLoss(nu_param=0), True)),
    },
    "dead_units": {"negative-bias": ((MLP, CNN, SSL), negative_bias)},
    "class": {
        "class-missing": (CLASSIFIERS, lambda r: on_rows(lambda x: x.take(x.labels != 1))),
        "class-mislabelled": (
            (MLP, CNN),
            lambda r: on_rows(lambda x: Rows(x.inputs, x.labels.masked_fill(x.labels == 8, 3))),
        ),
    },
}

VARIANTS: dict[str, tuple[tuple[str, ...], Change]] = {
    "plain": (FAMILIES, lambda r: {}),
    "warm-up": (FAMILIES, lambda r: scheduled(lambda step: min(1, 3 * step / r.steps))),
    "slow-first-epoch": (
        FROM_SCRATCH,
        lambda r: scheduled(lambda step: 1e-4 if step < r.steps / r.epochs else 1),
    ),
    "frozen": ((*CLASSIFIERS, LM), frozen),
    "under-no-grad": (CLASSIFIERS, under_no_grad),
    "augmentation": ((MLP, CNN), lambda r: {"edit_inputs": lambda x, step: augment(x, 0.4)}),
    "unbalanced": ((MLP, CNN), lambda r: on_rows(unbalanced, val=True)),
    "unbalanced-training": (CLASSIFIERS, lambda r: on_rows(unbalanced)),
    "long": ((MLP,), lambda r: {"rows": 24_000, "epochs": 4, "batch_size": 32}),
    "single-epoch": (FAMILIES, lambda r: {"rows": r.rows * r.epochs, "epochs": 1}),
    "regression": ((MLP, CNN), regression),
    "dropout": ((MLP, CNN, LM), lambda r: {"model": partial(r.model, dropout=0.3)}),
    "weight-decay": (FROM_SCRATCH, weight_decay),
    "one-cycle": (FROM_SCRATCH, one_cycle),
    "other-optimiser": ((MLP, CNN, LM), other_optimizer),
    "accumulation": (FROM_SCRATCH, lambda r: {"accumulate": 4}),
    "plain-projector": ((SSL,), lambda r: {"edit_model": plain_projector}),
    "no-validation": ((MLP, LM), lambda r: {"validates": False}),
}
