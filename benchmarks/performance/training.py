"""A model with its data, and one `fit` of it under a real Trainer."""

import gc
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks.performance.timing import clock_for

# More than this would only fill the memory: longer epochs go through the same batches again.
DISTINCT_BATCHES = 16


def cross_entropy(network: nn.Module, batch: Sequence[Tensor]) -> Tensor:
    return nn.functional.cross_entropy(network(batch[0]), batch[1])


@dataclass(frozen=True)
class Workload:
    name: str
    network: Callable[[], nn.Module]
    train: DataLoader
    val: DataLoader | None = None
    loss: Callable[[nn.Module, Any], Tensor] = cross_entropy
    learning_rate: float = 1e-3
    device: str = "cpu"

    @property
    def epoch(self) -> str:
        validation = f" + {len(self.val)} validation" if self.val else ""
        return f"one epoch of {len(self.train)} training{validation} batches"


class Learner(pl.LightningModule):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.network = workload.network().train()
        self.loss, self.learning_rate = workload.loss, workload.learning_rate

    def training_step(self, batch: Any) -> Tensor:
        return self.loss(self.network, batch)

    def validation_step(self, batch: Any) -> None:
        self.log("val_loss", self.training_step(batch), batch_size=1)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.learning_rate)


def ready_batches(make_batch: Callable[[], Any], count: int) -> DataLoader:
    """Batches made in advance, so that loading does not pad the time of training."""
    distinct = [make_batch() for _ in range(min(count, DISTINCT_BATCHES))]
    return DataLoader(list(islice(cycle(distinct), count)), batch_size=None)


def seconds_to_fit(workload: Workload, *callbacks: pl.Callback) -> float:
    """One epoch, with the default TensorBoard logger."""
    torch.manual_seed(0)
    model, clock = Learner(workload), clock_for(workload.device)
    with tempfile.TemporaryDirectory() as folder:
        trainer = pl.Trainer(
            accelerator=workload.device,
            devices=1,
            precision="bf16-mixed" if workload.device == "cuda" else "32-true",
            callbacks=list(callbacks),
            default_root_dir=folder,
            max_epochs=1,
            num_sanity_val_steps=0,
            limit_val_batches=None if workload.val else 0,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        gc.collect()  # Or this run would pay for clearing away the last.
        start = clock()
        trainer.fit(model, workload.train, workload.val)
        return clock() - start
