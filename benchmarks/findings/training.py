"""A recipe for a run, and the three loops that can follow it."""

import itertools
import math
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import pytorch_lightning as pl
import torch
import transformers
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler
from torch.utils.data import DataLoader, TensorDataset, default_collate

import lightning_fk as fk
from benchmarks.findings import objectives
from benchmarks.findings.data import Data, Rows


@dataclass(frozen=True)
class Recipe:
    model: Callable[..., nn.Module]
    data: Callable[[], Data]
    rows: int
    epochs: int
    rate: float
    batch_size: int = 64
    optimizer: Callable[..., Optimizer] = AdamW
    schedule: Callable[[Optimizer, int], LRScheduler] | None = None  # given the number of steps
    accumulate: int = 1
    loss: Callable[[Any, Any], Tensor] = objectives.classification
    score: Callable[[Any, Rows], float] = objectives.accuracy
    labelled: bool = True
    validates: bool = True
    loops: tuple[str, ...] = ("lightning", "lightning", "lightning", "plain")  # one is drawn
    named: bool = False  # whether a batch is a dict of tokens, as transformers takes it
    # What a fault or a variant changes.
    edit_model: Callable[[Any], object] = lambda model: None
    edit_data: Callable[[Data], Data] = lambda data: data
    edit_inputs: Callable[[Tensor, int], Tensor] = lambda inputs, step: inputs
    optimised: tuple[str, ...] = ("",)  # how the names of the optimiser's weights start
    planted_at: int | None = None
    # What they need to know of the model.
    early: tuple[str, ...] = ("body.0",)  # the first blocks
    last: str = "body"  # the last block before the head
    head: tuple[str, ...] = ("head",)
    bias: str = ""  # the last one before a ReLU
    high_rate: float = 0.0

    @property
    def steps(self) -> int:
        return self.epochs * math.ceil(self.rows / self.batch_size / self.accumulate)

    def optimization(self, model: nn.Module) -> tuple[Optimizer, LRScheduler]:
        weights = [w for name, w in model.named_parameters() if name.startswith(self.optimised)]
        optimizer = self.optimizer([w for w in weights if w.requires_grad], lr=self.rate)
        if self.schedule is None:
            return optimizer, LambdaLR(optimizer, lambda step: 1.0)
        return optimizer, self.schedule(optimizer, self.steps)

    def collate(self, samples: list[Any]) -> Any:
        inputs, labels = default_collate(samples)
        if self.named:
            return {"input_ids": inputs, "attention_mask": (inputs != 0).long(), "labels": labels}
        return (inputs, labels) if self.labelled else (inputs,)

    def loaders(self, data: Data) -> tuple[DataLoader, DataLoader | None]:
        steps = itertools.count()

        def edited(samples: list[Any]) -> Any:
            batch = self.collate(samples)
            return batch if self.named else (self.edit_inputs(batch[0], next(steps)), *batch[1:])

        train = DataLoader(TensorDataset(*data.train), self.batch_size, True, collate_fn=edited)
        val = DataLoader(TensorDataset(*data.val), 100, collate_fn=self.collate)
        return train, val if self.validates else None


class Module(pl.LightningModule):
    def __init__(self, recipe: Recipe, model: nn.Module) -> None:
        super().__init__()
        self.recipe, self.model = recipe, model

    def training_step(self, batch: Any) -> Tensor | None:
        loss = self.recipe.loss(self.model, batch)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch: Any) -> None:
        self.log("val_loss", self.recipe.loss(self.model, batch))

    def configure_optimizers(self) -> Any:
        optimizer, scheduler = self.recipe.optimization(self.model)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Adversarial(Module):
    """A GAN, in which the generator and the critic each have an optimiser."""

    def __init__(self, recipe: Recipe, model: nn.Module) -> None:
        super().__init__(recipe, model)
        self.automatic_optimization = False

    def training_step(self, batch: Any) -> None:
        for_generator, for_critic = self.optimizers()
        real, critic, loss = batch[0].flatten(1), self.model.critic, self.recipe.loss
        fake = self.model.generator(torch.randn(len(real), objectives.NOISE))
        for_critic.zero_grad()
        self.manual_backward(loss(critic(real), True) + loss(critic(fake.detach()), False))
        for_critic.step()
        for_generator.zero_grad()
        self.manual_backward(loss(critic(fake), True))
        for_generator.step()

    def configure_optimizers(self) -> Any:
        return [self.recipe.optimization(part)[0] for part in self.model.children()]


def lightning(recipe: Recipe, model: nn.Module, data: Data, monitored: bool) -> Any:
    monitor = fk.FeatureKernelMonitor(figures=False) if monitored else None
    trainer = pl.Trainer(
        accelerator="cpu",
        callbacks=[monitor] if monitored else [],
        max_epochs=recipe.epochs,
        accumulate_grad_batches=recipe.accumulate,
        limit_val_batches=None if recipe.validates else 0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    module = Adversarial if hasattr(model, "critic") else Module
    trainer.fit(module(recipe, model), *recipe.loaders(data))
    return monitor


def plain(recipe: Recipe, model: nn.Module, data: Data, monitored: bool) -> Any:
    tracker = fk.Tracker(model, figures=False) if monitored else None
    watch = tracker.watch if tracker else lambda source, batch: nullcontext()
    report = tracker.report if tracker else lambda source, step: None
    (train, val), (optimizer, scheduler) = recipe.loaders(data), recipe.optimization(model)
    for _ in range(recipe.epochs):
        model.train()
        for i, batch in enumerate(train, 1):
            with watch("train", batch):
                loss = recipe.loss(model, batch)
            (loss / recipe.accumulate).backward()
            if i % recipe.accumulate == 0 or i == len(train):
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
        report("train", step=scheduler.last_epoch - 1)
        if val is not None:
            model.eval()
            for batch in val:
                with torch.no_grad(), watch("val", batch):
                    recipe.loss(model, batch)
            report("val", step=scheduler.last_epoch - 1)
    if tracker:
        tracker.close()
    return tracker


def huggingface(recipe: Recipe, model: nn.Module, data: Data, monitored: bool) -> Any:
    callbacks = []
    if monitored:
        from lightning_fk.huggingface import FeatureKernelCallback

        callbacks.append(FeatureKernelCallback(figures=False))
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            num_train_epochs=recipe.epochs,
            per_device_train_batch_size=recipe.batch_size,
            per_device_eval_batch_size=100,
            gradient_accumulation_steps=recipe.accumulate,
            eval_strategy="epoch" if recipe.validates else "no",
            save_strategy="no",
            label_names=["labels"],
            seed=torch.initial_seed(),
            use_cpu=True,
            disable_tqdm=True,
            report_to="none",
        )
        sets = (TensorDataset(*rows) for rows in data)
        optimizers = recipe.optimization(model)
        transformers.Trainer(
            model, arguments, recipe.collate, *sets, callbacks=callbacks, optimizers=optimizers
        ).train()
    return callbacks[0] if monitored else None


# Each trains the model in place, and returns what watched it.
LOOPS = {loop.__name__: loop for loop in (lightning, plain, huggingface)}
