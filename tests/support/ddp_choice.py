"""Scenarios in which the ranks must agree on what to watch. See ddp_scenarios.py."""

import torch
from pytorch_lightning.strategies import DDPStrategy
from torch import nn

import lightning_fk as fk
from tests.support import zoo
from tests.support.models import ddp_trainer, loader


class Branching(zoo.Specimen):
    """The last rank takes the two heads in another order, and gives the other more to do."""

    def build(self):
        self.body, self.one, self.other = zoo.mlp(8, 5), nn.Linear(5, 2), nn.Linear(5, 2)
        self.extra = nn.Linear(5, 5)

    def forward(self, x):
        features = self.body(x).tanh()
        deeper = self.extra(features).tanh()
        is_last = self.global_rank == self.trainer.world_size - 1
        first, second = (features, deeper) if is_last else (deeper, features)
        return self.one(self.note(first)) + self.other(second)


def _fit(model, *callbacks, **settings):
    monitor = fk.FeatureKernelMonitor(**settings)
    strategy = DDPStrategy(find_unused_parameters=True)
    trainer = ddp_trainer(monitor, *callbacks, strategy=strategy, max_epochs=1)
    trainer.fit(model, loader(zoo.INPUTS, 4), loader(zoo.INPUTS, 4))
    seen = {layer: torch.cat(rows) for (trains, layer), rows in model.seen.items() if trains}
    return {"seen": seen, "logged": {k: v.item() for k, v in trainer.callback_metrics.items()}}


def ranks_that_would_choose_apart(rank, ranks):
    return _fit(Branching(), fk.SpectralRegularizer("trace"), layers=())


def head_and_backbone(rank, ranks):
    return _fit(zoo.Autoencoder())


SCENARIOS = [ranks_that_would_choose_apart, head_and_backbone]
