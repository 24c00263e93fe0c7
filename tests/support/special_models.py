"""Models and layers that change their own state as they run."""

import pytorch_lightning as pl
import torch
from torch import nn

from tests.support.models import (
    Net,
)


class WithTeacher(pl.LightningModule):
    """It has no `forward`, and its step changes weights and a buffer."""

    def __init__(self):
        super().__init__()
        net, self.teacher = Net(), Net().body.requires_grad_(False)
        self.body, self.head = net.body, net.head
        self.register_buffer("steps", torch.zeros(()))

    def training_step(self, batch):
        self.steps += 1
        for ours, theirs in zip(self.body.parameters(), self.teacher.parameters(), strict=True):
            theirs.lerp_(ours.detach(), 0.5)
        inputs = batch[0].view(len(batch[0]), -1) / 2
        return (self.head(self.body(inputs)) - self.teacher(inputs)[:, :3]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


class Counting(nn.Module):
    """Updates a buffer that matters, in any mode, as a quantisation observer does."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return x + 0.01 * self.calls
