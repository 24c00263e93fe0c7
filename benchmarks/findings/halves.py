"""The runs of each half. The halves share the faults, but no model and no seed."""

import zlib
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from torch import nn
from torch.optim import SGD, Adam, AdamW, RMSprop

from benchmarks.findings import data, models, objectives
from benchmarks.findings.changes import (
    CNN,
    FAULTS,
    LM,
    MLP,
    SSL,
    TUNED,
    VARIANTS,
    Fields,
    transposed_validation,
)
from benchmarks.findings.training import Recipe

TRANSFORMERS: Fields = {
    "named": True,
    "loss": objectives.own_loss,
    "score": objectives.text_accuracy,
    "loops": ("huggingface", "huggingface", "lightning"),
    "batch_size": 16,
}
GAN: Fields = {"score": objectives.likeness, "validates": False, "loops": ("lightning",)}
AGENT: Fields = {
    "score": objectives.mean_reward,
    "labelled": False,
    "validates": False,
    "batch_size": 32,
}


class Run(NamedTuple):
    recipe: Recipe
    family: str
    expected: str | None  # the kind of the cause, or None for a healthy run
    seed: int
    loop: str


class Half(NamedTuple):
    families: dict[str, Recipe]
    others: dict[str, Recipe]  # further healthy runs
    adjusted: dict[str, Fields | None]  # None leaves out a fault that does not apply or not harm


def tuning() -> Half:
    images = partial(data.fashion_mnist, 14, 0)
    minilm, passages = (
        partial(models.text_classifier, data.MINILM),
        lambda: data.passages(data.MINILM)[0],
    )
    mlp = Recipe(models.mlp, images, 4000, 5, 1e-3, bias="body.2.0.bias", high_rate=0.3)
    cnn = Recipe(models.cnn, images, 4000, 4, 0.05, optimizer=partial(SGD, momentum=0.9))
    cnn = replace(cnn, bias="body.2.1.bias", high_rate=20)
    lm = Recipe(
        models.CharacterModel, partial(data.characters, data.MANUAL, 24, True), 1600, 3, 3e-3
    )
    lm = replace(lm, batch_size=16, early=("tokens",), last="blocks.1", high_rate=0.5)
    ssl = Recipe(models.dense_siamese, images, 4096, 8, 2e-3, 128, Adam, loss=objectives.simclr)
    ssl = replace(ssl, score=objectives.linear_evaluation, bias="body.1.0.bias", high_rate=3)
    tuned = Recipe(
        minilm, passages, 640, 2, 2e-4, optimizer=partial(AdamW, fused=True), **TRANSFORMERS
    )
    tuned = replace(tuned, early=("bert.embeddings", "bert.encoder.layer.0"), high_rate=0.05)
    tuned = replace(tuned, last="bert.encoder.layer.1", head=("classifier",))
    agent, points = partial(models.agent, 2, 64, nn.ReLU), partial(data.points, 2)
    others = {
        "pretrained/lora": replace(
            tuned,
            model=lambda: models.with_lora(
                minilm(), task_type="SEQ_CLS", target_modules="all-linear"
            ),
            rate=3e-3,
        ),
        "pretrained/unused-pooler": Recipe(
            models.pooled_minilm, passages, 640, 2, 2e-4, 16, tuned.optimizer
        ),
        "language/gpt2": Recipe(
            models.gpt2,
            partial(data.characters, data.MANUAL, 24, False),
            1200,
            3,
            3e-3,
            **TRANSFORMERS,
        ),
        "self-supervised/vicreg": replace(ssl, loss=objectives.vicreg, validates=False),
        "self-supervised/byol": replace(
            ssl, model=lambda: models.with_teacher(ssl.model(), 32), loss=objectives.byol
        ),
        "other/gan": Recipe(
            partial(models.gan, 196, 96),
            images,
            4000,
            12,
            1.5e-3,
            optimizer=partial(Adam, betas=(0.5, 0.999)),
            loss=objectives.logistic,
            **GAN,
        ),
        "other/dqn": Recipe(
            lambda: models.QNetworks(agent()),
            points,
            3200,
            8,
            1e-3,
            loss=objectives.q_learning,
            **AGENT,
        ),
        "other/policy-gradient": Recipe(
            agent, points, 1600, 6, 3e-3, loss=objectives.policy_gradient, **AGENT
        ),
    }
    adjusted: dict[str, Fields | None] = {
        "pretrained/nan-batch": None,
        "pretrained/stale-batchnorm": None,
        "pretrained/unbalanced-training": None,
        "pretrained/tiny-set": {"rows": 48, "epochs": 15},
    }
    return Half({MLP: mlp, CNN: cnn, LM: lm, SSL: ssl, TUNED: tuned}, others, adjusted)


def held_out() -> Half:
    images, code = partial(data.fashion_mnist, start=30_000), "asyncio/*.py"
    mlp = Recipe(models.torchvision_mlp, data.digits, 1280, 8, 0.02, 32, high_rate=3)
    mlp = replace(mlp, optimizer=partial(SGD, momentum=0.9, nesterov=True), bias="4.bias")
    mlp = replace(mlp, early=("1",), last="5", head=("7",))
    cnn = Recipe(models.small_resnet, partial(images, 28, val=600), 2400, 3, 3e-3, 48, high_rate=2)
    cnn = replace(
        cnn, early=("conv1", "bn1"), last="layer4", head=("fc",), bias="layer4.0.bn2.bias"
    )
    lm = Recipe(
        models.llama, partial(data.characters, code, 32, False), 1200, 3, 5e-3, **TRANSFORMERS
    )
    lm = replace(lm, optimizer=partial(AdamW, betas=(0.9, 0.95)), high_rate=1)
    lm = replace(lm, early=("model.layers.0",), last="model.layers.2", head=("lm_head",))
    ssl = Recipe(models.convolutional_siamese, partial(images, 12), 3072, 5, 1e-3, 64, RMSprop)
    ssl = replace(ssl, loss=objectives.vicreg, score=objectives.linear_evaluation, validates=False)
    ssl = replace(ssl, bias="body.2.1.0.bias", high_rate=2)
    tuned = Recipe(models.resnet18, partial(images, 28, val=400), 1280, 2, 0.006, 32, high_rate=10)
    tuned = replace(tuned, optimizer=partial(SGD, momentum=0.9), last="layer3", head=("fc",))
    tuned = replace(tuned, early=("conv1", "bn1", "layer1"))
    gpt2, passages = (
        partial(models.text_classifier, data.DISTILGPT2),
        lambda: data.passages(data.DISTILGPT2)[0],
    )
    agent, points = partial(models.agent, 3, 48, nn.Tanh), partial(data.points, 3)
    others = {
        "pretrained/lora": Recipe(
            lambda: models.with_lora(gpt2(), task_type="SEQ_CLS", r=4),
            passages,
            720,
            1,
            2e-3,
            **TRANSFORMERS,
        ),
        "other/unused-pooler": Recipe(models.pooled_vit, partial(images, 28), 3200, 4, 2e-3),
        "self-supervised/simclr": replace(ssl, loss=objectives.simclr, validates=True),
        "self-supervised/byol": replace(
            ssl, model=lambda: models.with_teacher(ssl.model(), 48), loss=objectives.byol
        ),
        "other/gan": Recipe(
            partial(models.gan, 64, 128),
            data.digits,
            1280,
            25,
            3e-4,
            32,
            RMSprop,
            loss=objectives.least_squares,
            **GAN,
        ),
        "other/dqn": Recipe(
            lambda: models.QNetworks(agent()),
            points,
            4000,
            10,
            1e-3,
            optimizer=RMSprop,
            loss=objectives.q_learning,
            **AGENT,
        ),
        "other/policy-gradient": Recipe(
            agent, points, 3200, 4, 2e-3, optimizer=Adam, loss=objectives.policy_gradient, **AGENT
        ),
    }
    adjusted: dict[str, Fields | None] = {
        "mlp/long": {"data": partial(images, 8)},
        "mlp/tiny-set": {"rows": 32},
        "mlp/other-preparation": {"edit_data": transposed_validation},
        "pretrained/tiny-set": {"epochs": 18},
        "cnn/tiny-set": {"epochs": 30},
        "cnn/noisy-labels": {"rows": 288, "epochs": 25},
        "self-supervised/weight-decay": {"optimizer": partial(RMSprop, weight_decay=0.01)},
    }
    return Half({MLP: mlp, CNN: cnn, LM: lm, SSL: ssl, TUNED: tuned}, others, adjusted)


HALVES = {"tuning": tuning, "held-out": held_out}


@cache
def runs(half: str) -> dict[str, Run]:
    """Each family's plain run comes first. Its broken twins have the same seed."""
    families, others, adjusted = HALVES[half]()
    changes = [(None, *item) for item in VARIANTS.items()]
    changes += [(kind, *item) for kind, faults in FAULTS.items() for item in faults.items()]
    recipes = {}
    for family, recipe in families.items():
        for kind, change_name, (applies_to, change) in changes:
            fields = adjusted.get(name := f"{family}/{change_name}", {})
            if family in applies_to and fields is not None:
                recipes[name] = replace(recipe, **change(recipe) | fields), kind
    recipes |= {name: (recipe, None) for name, recipe in others.items()}
    found = {}
    for name, (recipe, kind) in recipes.items():
        family = name.split("/")[0]
        own, twin = (zlib.crc32(f"{half}/{n}".encode()) for n in (name, f"{family}/plain"))
        loop = recipe.loops[own % len(recipe.loops)]
        found[name] = Run(recipe, family, kind, twin if kind else own, loop)
    return found
