"""Padded tokens, and a model that tags them."""

import pytorch_lightning as pl
import torch
from torch import nn


class Tagger(pl.LightningModule):
    """In float32, on rows or on tokens, with integer labels."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(64, 32), nn.Tanh())
        self.head = nn.Linear(32, 4)
        self.validation_features = []

    def training_step(self, batch):
        inputs, labels = (batch["inputs"], batch["labels"]) if isinstance(batch, dict) else batch
        features = self.body(inputs)
        if self.trainer.validating:
            self.validation_features.append(features)
        return nn.functional.cross_entropy(self.head(features).flatten(0, -2), labels.flatten())

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


BATCHES = 24


def labelled_rows():
    return [(torch.randn(256, 64), torch.randint(4, (256,))) for _ in range(BATCHES)]


def padded_tokens():
    """16 sequences of 16 tokens, of which the last 0, 2, 4 or 6 are padding: 208 rows."""
    mask = (torch.arange(16) < torch.tensor([16, 14, 12, 10] * 4)[:, None]).long()
    return [
        {"inputs": inputs.view(16, 16, 64), "labels": labels.view(16, 16), "attention_mask": mask}
        for inputs, labels in labelled_rows()
    ]


TOKENS = torch.randn(3, 5, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(5) < torch.tensor([[5], [2], [3]])).long()
REAL = TOKENS[MASK.bool()]
