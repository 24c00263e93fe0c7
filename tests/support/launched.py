"""A user's script, for the launchers in test_distributed_settings.py: launched.py STRATEGY NODES"""

import sys

import torch
from pytorch_lightning import Callback

import lightning_fk as fk
from tests.support.ddp_shaping import share
from tests.support.handwritten import weights
from tests.support.models import PROBE, VAL, Net, loader, make_trainer


class Dealt(Net):
    def train_dataloader(self):
        return loader(share(self.global_rank, self.trainer.world_size), None)

    def val_dataloader(self):
        rank, ranks = self.global_rank, self.trainer.world_size
        return loader(VAL, sampler=torch.utils.data.DistributedSampler(VAL, ranks, rank, False))


class SaveOutcome(Callback):
    def on_train_end(self, trainer, model):
        logged = {name: value.item() for name, value in trainer.callback_metrics.items()}
        torch.save({"weights": weights(model), "logged": logged}, f"rank_{trainer.global_rank}.pt")


def train(**settings):
    make_trainer(
        fk.FeatureKernelMonitor(probe=loader(PROBE)),
        fk.SpectralRegularizer("capacity"),
        fk.SpectrumController(effective_rank=4),
        SaveOutcome(),
        use_distributed_sampler=False,
        **settings,
    ).fit(Dealt())


if __name__ == "__main__":
    nodes = int(sys.argv[2])
    train(strategy=sys.argv[1], num_nodes=nodes, devices=2 // nodes)
