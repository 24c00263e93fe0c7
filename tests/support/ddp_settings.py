"""What each rank does for test_distributed_settings.py, in the launch of ddp_scenarios.py."""

from unittest import mock

import torch
import torch.distributed as dist
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.strategies import ModelParallelStrategy
from torch.distributed._composable.fsdp import fully_shard

import lightning_fk as fk
from lightning_fk._stats import blas
from tests.support.ddp_shaping import share
from tests.support.handwritten import weights
from tests.support.models import PROBE, TRAIN, VAL, Net, data, ddp_trainer, loader, make_trainer

SENTENCES = [
    {"tokens": VAL.tensors[0][i : i + 3], "attention_mask": torch.arange(3) <= i % 3}
    for i in range(7)
]


def floats(trainer):
    return {name: value.item() for name, value in trainer.callback_metrics.items()}


def masked_test_stage(rank, ranks):
    class Tagger(Net):
        def test_step(self, batch):
            self(batch["tokens"])

    trainer = ddp_trainer(fk.FeatureKernelMonitor())
    trainer.test(Tagger(), loader(SENTENCES, 2), verbose=False)
    return floats(trainer)


class Sharded(Net):
    def configure_model(self):
        for module in (self.body, self.head):
            fully_shard(module, mesh=self.device_mesh["data_parallel"])


def callbacks():
    return (
        fk.FeatureKernelMonitor(layers="body.0", probe=loader(PROBE), drift=True),
        fk.SpectralRegularizer("isotropy", layers="body.0"),
        fk.SpectralRegularizer("rkhs_norm", 0.1),
        fk.SpectrumController(effective_rank=4),
    )


def fsdp_trainer(*callbacks):
    strategy = ModelParallelStrategy(
        data_parallel_size=dist.get_world_size(), tensor_parallel_size=1
    )
    return ddp_trainer(*callbacks, strategy=strategy, use_distributed_sampler=False)


def fsdp2(rank, ranks, make_callbacks=callbacks):
    model, trainer = Sharded(), fsdp_trainer(*make_callbacks())
    val = loader(VAL, sampler=torch.utils.data.DistributedSampler(VAL, shuffle=False))
    trainer.fit(model, loader(share(rank, ranks), None), val)
    model.body.reshard(), model.head.reshard()
    whole = torch.cat(
        [parameter.full_tensor().detach().flatten() for parameter in model.parameters()]
    )
    return {"weights": whole, "logged": floats(trainer)}


def fsdp2_with_and_without_a_monitor(rank, ranks):
    choices = [], [fk.FeatureKernelMonitor()], [fk.FeatureKernelMonitor(probe=8, targets=False)]
    return [fsdp2(rank, ranks, choice.copy)["weights"] for choice in choices]


def validation_in_which_one_rank_keeps_an_example(rank, ranks):
    class Gathering(Net):
        def validation_step(self, batch, batch_idx):
            outputs = self(batch[0])
            self.example = None if rank else outputs.tolist()
            self.all_gather(outputs.mean())

    trainer = ddp_trainer(fk.FeatureKernelMonitor())
    return trainer.validate(Gathering(), loader(VAL), verbose=False)[0]["fk_val/num_samples"]


def probe_from_shards_of_unequal_length(rank, ranks):
    shard = data(12 - 2 * rank, seed=10 + rank)
    trainer = ddp_trainer(fk.FeatureKernelMonitor(probe=6), limit_train_batches=1)
    trainer.fit(Net(), loader(shard, 2), loader(VAL))
    return floats(trainer)["fk_probe/num_samples"]


def holding():
    return fk.FeatureKernelMonitor(), fk.SpectrumController(effective_rank=4.5)


def resumed_from_one_process(rank, ranks):
    """At an epoch's end, where the batches can be dealt out so that training is the same."""
    folder = f"alone_{rank}"
    saver = ModelCheckpoint(folder, "end")
    alone = make_trainer(*holding(), saver, max_epochs=1, enable_checkpointing=True, devices=1)
    alone.fit(Net(), loader(share(0, 1), None))
    model = Net()
    trainer = ddp_trainer(*holding(), max_epochs=3, use_distributed_sampler=False)
    trainer.fit(model, loader(share(rank, ranks), None), ckpt_path=f"{folder}/end.ckpt")
    return {"weights": weights(model), "logged": floats(trainer)}


def resumed_in_mid_epoch(rank, ranks):
    """One process stopped after 1 batch. Each rank then has 1 batch fewer, and no padding."""
    saver = ModelCheckpoint(f"middle_{rank}", "{step}", every_n_train_steps=1, save_top_k=-1)
    alone = make_trainer(saver, max_epochs=1, enable_checkpointing=True, devices=1)
    alone.fit(Net(lr=0), loader(TRAIN))
    trainer = ddp_trainer(fk.FeatureKernelMonitor(), max_epochs=1)
    batches = loader(TRAIN, 2, sampler=torch.utils.data.DistributedSampler(TRAIN, shuffle=False))
    trainer.fit(Net(lr=0), batches, ckpt_path=f"middle_{rank}/step=1.ckpt")
    return floats(trainer)


def eigensolver_fails_on_rank_one(rank, ranks):
    solver = mock.Mock(side_effect=torch.linalg.LinAlgError) if rank == 1 else blas.eigvalsh
    trainer = ddp_trainer(fk.FeatureKernelMonitor(probe=loader(PROBE)))
    with mock.patch.object(blas, "eigvalsh", solver):
        trainer.fit(Net(lr=0), loader(TRAIN), loader(VAL))
    return trainer.current_epoch, floats(trainer)


SCENARIOS = [
    masked_test_stage,
    fsdp2,
    validation_in_which_one_rank_keeps_an_example,
    probe_from_shards_of_unequal_length,
    fsdp2_with_and_without_a_monitor,
    resumed_from_one_process,
    resumed_in_mid_epoch,
    eigensolver_fails_on_rank_one,
]
