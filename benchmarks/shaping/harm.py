"""Healthy runs, which a penalty should leave as good as it found them. Each scores in points."""

import ast
import functools
import sysconfig
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import lightning_fk as fk
from benchmarks.shaping.data import Data, Split
from benchmarks.shaping.networks import WIDTH, deep_mlp, mlp
from benchmarks.shaping.training import Figures, fit, scaled, with_cosine_decay

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
PACKAGES = "asyncio", "email", "logging", "tkinter", "unittest"


def cross_entropy(outputs: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(outputs.flatten(0, -2), labels.flatten())


def accuracy(outputs: Tensor, labels: Tensor) -> Tensor:
    return (outputs.argmax(dim=-1) == labels).double().mean()


class Task(NamedTuple):
    """It trains under AdamW with cosine decay. A score is at most 1."""

    network: nn.Module
    data: Data
    steps: int
    rate: float = 3e-3
    batch_size: int = 64
    loss: Callable[[Tensor, Tensor], Tensor] = cross_entropy
    score: Callable[[Tensor, Tensor], Tensor] = accuracy


class Learner(pl.LightningModule):
    def __init__(self, task: Task) -> None:
        super().__init__()
        self.network, self.loss, self.rate = task.network.train(), task.loss, task.rate

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        return self.loss(self.network(batch["inputs"]), batch["labels"])

    def configure_optimizers(self) -> object:
        weights = [weight for weight in self.parameters() if weight.requires_grad]
        return with_cosine_decay(torch.optim.AdamW(weights, self.rate, fused=True), self.trainer)


class OnTokens(nn.Module):
    """Gives a model from transformers its mask, and returns its logits."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor) -> Tensor:
        return self.model(input_ids=ids, attention_mask=(ids != 0).long()).logits


def few_classes(data: Data) -> Task:
    return Task(nn.Sequential(mlp(), nn.Linear(WIDTH, 10)), data, 400)


def deep(data: Data) -> Task:
    return Task(nn.Sequential(deep_mlp(depth=12, he=True), nn.Linear(WIDTH, 10)), data, 400)


def many_classes(data: Data) -> Task:
    """Two images side by side, and the 100 pairs of their classes."""
    pairs = _in_pairs(data, lambda one, other: 10 * one + other)
    return Task(_on_pairs(nn.LayerNorm(WIDTH), 100), pairs, 400)


def multi_label(data: Data) -> Task:
    """Which classes two images side by side hold, scored by F1."""

    def f1(outputs: Tensor, labels: Tensor) -> Tensor:
        return 2 * ((outputs > 0) * labels).sum() / ((outputs > 0).sum() + labels.sum())

    pairs = _in_pairs(data, lambda *both: F.one_hot(torch.stack(both), 10).amax(dim=0).float())
    return Task(
        _on_pairs(nn.ReLU(), 10), pairs, 400, loss=F.binary_cross_entropy_with_logits, score=f1
    )


def regression(data: Data) -> Task:
    """256 values of 0.3·sin(x₁ + x₂) and a tanh MLP, scored by the share of variance explained."""

    def explained(outputs: Tensor, values: Tensor) -> Tensor:
        return 1 - F.mse_loss(outputs, values) / values.var()

    points = (torch.randn(n, 2) for n in (256, 4096, 4096))
    data = Data(*(Split(x, 0.3 * x.sum(dim=1, keepdim=True).sin()) for x in points))
    layers = nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)
    return Task(nn.Sequential(*layers), data, 600, 1e-2, 32, F.mse_loss, explained)


def language_model(data: Data) -> Task:
    """A Llama of two blocks learns the next character of Python's reference manual."""
    from transformers import LlamaConfig, LlamaForCausalLM

    text = " ".join(" ".join(dict.fromkeys(topics.values())).split())
    windows = torch.tensor(list(text.encode("ascii", "ignore"))).unfold(0, 17, 17)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=128, num_hidden_layers=2, use_cache=False, **sizes)
    data = _split(windows[:, :-1], windows[:, 1:], 1000)
    return Task(OnTokens(LlamaForCausalLM(config)), data, 200, 1e-2, 16)


def fine_tune(data: Data, blocks: int = 2, adapters: bool = False) -> Task:
    """The first `blocks` of MiniLM learn which of five packages a docstring is from."""
    from transformers import AutoModel

    encoder = AutoModel.from_pretrained(ENCODER, num_hidden_layers=blocks, add_pooling_layer=False)
    encoder.embeddings.requires_grad_(False)
    if adapters:
        from peft import LoraConfig, get_peft_model

        encoder = get_peft_model(encoder, LoraConfig(target_modules=["query", "value", "dense"]))
    return Task(MeanOfTokens(encoder), _docstrings(), 60, 4e-3 if adapters else 4e-4, 16)


class MeanOfTokens(nn.Module):
    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.encoder, self.head = encoder, nn.Linear(encoder.config.hidden_size, len(PACKAGES))

    def forward(self, ids: Tensor) -> Tensor:
        tokens = self.encoder(input_ids=ids, attention_mask=(ids != 0).long()).last_hidden_state
        return self.head(tokens.mean(dim=1))


TASKS: dict[str, Callable[[Data], Task]] = {
    "10 classes": few_classes,
    "100 classes": many_classes,
    "multi-label": multi_label,
    "regression": regression,
    "12 layers": deep,
    "language model": language_model,
    "fine-tune": fine_tune,
    "LoRA": functools.partial(fine_tune, adapters=True),
    "whole fine-tune": functools.partial(fine_tune, blocks=6),
}


def harm(data: Data, length: float, task: str, **shaping: Any) -> Figures:
    """`shaping` goes to a regularizer. Runs of one seed have the same first weights and batches."""
    chosen = TASKS[task](data)
    train = chosen.data.train
    order = torch.randint(len(train.labels), (scaled(chosen.steps, length), chosen.batch_size))
    batches = [{"inputs": train.images[at], "labels": train.labels[at]} for at in order]
    for batch in () if train.images.is_floating_point() else batches:
        batch["attention_mask"] = batch["inputs"] != 0
    callbacks = [fk.SpectralRegularizer(**shaping)] if shaping else []
    figures = fit(Learner(chosen), DataLoader(batches, None), *callbacks, max_epochs=1)
    with torch.no_grad():
        for name, (inputs, labels) in chosen.data.held_out().items():
            figures[name] = 100 * float(chosen.score(chosen.network.eval()(inputs), labels))
    return figures


def _on_pairs(last: nn.Module, outputs: int) -> nn.Module:
    layers = nn.Linear(392, 128), nn.ReLU(), nn.Linear(128, WIDTH), last
    return nn.Sequential(*layers, nn.Linear(WIDTH, outputs))


def _in_pairs(data: Data, label: Callable[[Tensor, Tensor], Tensor]) -> Data:
    return Data(*(Split(torch.cat([x, x.roll(1, 0)], 1), label(y, y.roll(1))) for x, y in data))


def _split(inputs: Tensor, labels: Tensor, held_out: int) -> Data:
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    validation, test, train = order.tensor_split([held_out, 2 * held_out])
    return Data(*(Split(inputs[part], labels[part]) for part in (train, validation, test)))


@functools.cache
def _docstrings() -> Data:
    """The first 10 tokens of each docstring in five of Python's own packages."""
    from transformers import AutoTokenizer

    labels = {}
    for label, package in enumerate(PACKAGES):
        for file in sorted(Path(sysconfig.get_path("stdlib"), package).glob("*.py")):
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node):
                    labels[" ".join(ast.get_docstring(node).split()[:8])] = label
    options = {"padding": True, "truncation": True, "max_length": 10, "add_special_tokens": False}
    ids = AutoTokenizer.from_pretrained(ENCODER)(list(labels), **options)["input_ids"]
    return _split(torch.tensor(ids), torch.tensor([*labels.values()]), 400)
