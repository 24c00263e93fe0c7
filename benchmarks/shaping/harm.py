"""Healthy runs, which a penalty should leave as good as it found them. Each scores its error."""

import ast
import functools
import sysconfig
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, TensorDataset

import lightning_fk as fk
from benchmarks.shaping.data import Data
from benchmarks.shaping.supervised import Classifier
from benchmarks.shaping.training import Figures, accuracies, fit, scaled, with_cosine_decay

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
PACKAGES = "asyncio", "email", "logging", "tkinter", "unittest"


class Regressor(pl.LightningModule):
    """A tanh MLP 2-32-32-1, under Adam at 3e-3 with cosine decay."""

    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh())
        self.head = nn.Linear(32, 1)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return mse_loss(self.head(self.body(batch[0])), batch[1])

    def configure_optimizers(self) -> object:
        return with_cosine_decay(torch.optim.Adam(self.parameters(), 3e-3), self.trainer)


class TextClassifier(pl.LightningModule):
    """MiniLM with frozen embeddings and a new head, under AdamW at 1e-4 with cosine decay."""

    def __init__(self) -> None:
        from transformers import AutoModelForSequenceClassification

        super().__init__()
        load = AutoModelForSequenceClassification.from_pretrained
        self.net = load(ENCODER, num_labels=len(PACKAGES)).train()
        self.net.bert.embeddings.requires_grad_(False)

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        return self.net(**batch).loss

    def configure_optimizers(self) -> object:
        optimizer = torch.optim.AdamW(self.parameters(), 1e-4, fused=True)
        return with_cosine_decay(optimizer, self.trainer)


def regression(data: Data, length: float, **shaping: Any) -> Figures:
    """1,000 steps on 256 values of 0.3·sin(x₁ + x₂). The error is the MSE × 1,000."""
    points = torch.randn(3, 4096, 2)
    values = 0.3 * points.sum(dim=2, keepdim=True).sin()
    batches = DataLoader(TensorDataset(points[0, :256], values[0, :256]), 32, shuffle=True)
    callbacks = _regularizers(shaping, ["body.0", "body.2"])
    logged = fit(model := Regressor(), batches, *callbacks, max_steps=scaled(1000, length))
    errors = 1000 * (model.head(model.body(points)) - values).square().mean(dim=(1, 2))
    return {"validation": errors[1].item(), "test": errors[2].item()} | logged


def classification(data: Data, length: float, **shaping: Any) -> Figures:
    """4 epochs on all training images."""
    callbacks = _regularizers(shaping, ["body.0", "body.2"])
    model = Classifier()
    logged = fit(model, data.train.batches(), *callbacks, max_epochs=scaled(4, length))
    return {name: 100 - accuracy for name, accuracy in accuracies(model, data).items()} | logged


def fine_tuning(data: Data, length: float, **shaping: Any) -> Figures:
    """100 steps of 16 docstrings. The error is the percentage given to the wrong package."""
    samples, model = _docstrings(), TextClassifier()
    held_out = {"validation": samples[:300], "test": samples[300:600]}
    hidden = ["net.bert.encoder.layer.*.intermediate.dense", "net.bert.encoder.layer.*.output"]
    batches = DataLoader(samples[600:], 16, shuffle=True, drop_last=True)
    logged = fit(model, batches, *_regularizers(shaping, hidden), max_steps=scaled(100, length))
    errors = {}
    for name, part in held_out.items():
        with torch.no_grad():
            logits = model.eval().net(**(batch := next(iter(DataLoader(part, len(part)))))).logits
        errors[name] = 100 * (logits.argmax(dim=1) != batch["labels"]).double().mean().item()
    return errors | logged


TASKS = {"regression": regression, "classifier": classification, "fine-tune": fine_tuning}


def harm(data: Data, length: float, task: str, **shaping: Any) -> Figures:
    return TASKS[task](data, length, **shaping)


def _regularizers(shaping: dict[str, Any], hidden: list[str]) -> list[pl.Callback]:
    """On the head's input, or with `hidden=True` where the advice on plasticity puts them."""
    layers = hidden if shaping.pop("hidden", False) else ()
    return [fk.SpectralRegularizer(**shaping, layers=layers)] if shaping else []


@functools.cache
def _docstrings() -> list[dict[str, Tensor]]:
    """The first 16 tokens of each docstring in five of Python's own packages, in a fixed order."""
    from transformers import AutoTokenizer

    labels = {}
    for label, package in enumerate(PACKAGES):
        for file in sorted(Path(sysconfig.get_path("stdlib"), package).glob("*.py")):
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node):
                    labels[" ".join(ast.get_docstring(node).split()[:12])] = label
    tokenizer = AutoTokenizer.from_pretrained(ENCODER)
    columns = tokenizer(list(labels), padding=True, truncation=True, max_length=16)
    columns = {
        name: torch.tensor(x) for name, x in {**columns, "labels": [*labels.values()]}.items()
    }
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    return [{name: column[i] for name, column in columns.items()} for i in order]
