"""What each rank does for test_distributed.py. All share one launch, which is the slow part."""

import os
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist
from pytorch_lightning.callbacks import EarlyStopping
from pytorch_lightning.strategies import DDPStrategy
from torch.utils.data import DistributedSampler, Subset, SubsetRandomSampler

import lightning_fk as fk
from tests.support import (
    ddp_choice,
    ddp_faults,
    ddp_findings,
    ddp_labels,
    ddp_loops,
    ddp_settings,
    ddp_shaping,
)
from tests.support.models import (
    PROBE,
    TRAIN,
    VAL,
    Net,
    Stream,
    count_hooks,
    data,
    ddp_trainer,
    first,
    loader,
    make_trainer,
)
from tests.support.problems import Problem

SEEDS = range(12)


def fit(model, monitor, *others, train=None, val=None, **kwargs):
    trainer = ddp_trainer(*filter(None, [monitor, *others]), **kwargs)
    trainer.fit(model, loader(TRAIN, shuffle=True) if train is None else train, val or loader(VAL))
    return {
        "logged": {name: value.item() for name, value in trainer.callback_metrics.items()},
        "weights": model.state_dict(),
        "hooks": count_hooks(model),
        "epochs": trainer.current_epoch,
    }


def full_monitor(**kwargs):
    """Its probe is shuffled differently on each rank."""
    generator = torch.Generator().manual_seed(dist.get_rank() if dist.is_initialized() else 0)
    probe = loader(PROBE, shuffle=True, generator=generator)
    return fk.FeatureKernelMonitor(layers=["body.0"], probe=probe, **kwargs)


def dealt_metrics(rank, ranks):
    results = []
    for seed in SEEDS:
        problem = Problem(seed)
        # For odd seeds, one rank never calls `update`.
        holders = [r for r in range(ranks) if seed % 2 == 0 or r != seed // 2 % ranks]
        owner = torch.tensor(holders)[torch.randint(len(holders), (len(problem.features),))]
        batches = problem.features[owner == rank].split(3) if rank in holders else []
        metrics = problem.metrics(batches, problem.holdout if rank == holders[-1] else None)
        results.append([metric.compute().tolist() for metric in metrics])
    return results


def centred_metric(rank, ranks):
    metric = fk.FeatureKernelSpectrum(centered=True)
    own = (TRAIN.tensors[0] + 1e6)[rank::ranks]
    with torch.inference_mode():
        metric.update(own[:2])
        metric.compute()
    metric.update(own[2:])
    return metric.compute().tolist()


def forward_synced_on_step(rank, ranks):
    metric = fk.FeatureKernelSpectrum(dist_sync_on_step=True)
    metric(TRAIN.tensors[0][rank::ranks])
    batch = metric(VAL.tensors[0][rank::ranks])
    return batch.tolist(), metric.compute().tolist()


def widths_differ(rank, ranks):
    metric = fk.FeatureKernelSpectrum()
    metric.update(torch.ones(2, 3 + rank))
    metric.compute()


def fixed_weights(rank, ranks):
    return fit(Net(lr=0), full_monitor(), logger=True)


def trained(rank, ranks):
    stopper = EarlyStopping("fk_val/trace", min_delta=1e9, patience=1)
    return fit(Net(noisy=True), full_monitor(), stopper, train=loader(data(24)), max_epochs=9)


def trained_in_steps(rank, ranks):
    monitor = full_monitor(every_n_steps=2)
    return fit(Net(noisy=True), monitor, train=loader(data(24)), limit_val_batches=0)


def unmonitored(rank, ranks):
    return fit(Net(noisy=True), None, train=loader(data(24)))


def unmonitored_without_validation(rank, ranks):
    return fit(Net(noisy=True), None, train=loader(data(24)), limit_val_batches=0)


def one_row(rank, ranks):
    """All other ranks get nothing but padding in validation, and no batch of the probe."""
    monitor = fk.FeatureKernelMonitor(probe=loader(first(PROBE, 2)))
    return fit(Net(), monitor, val=loader(first(VAL, 1)))


def other_loaders(rank, ranks):
    val = [
        loader(VAL, sampler=DistributedSampler(VAL, shuffle=True)),
        loader(VAL, batch_size=1),
        loader(VAL, sampler=SubsetRandomSampler(range(13), torch.Generator().manual_seed(0))),
        loader(Stream(VAL if rank == 1 else data(0))),
    ]
    return fit(Net(), fk.FeatureKernelMonitor(probe=loader(Stream(PROBE))), val=val)


def no_validation_batch_on_rank_zero(rank, ranks):
    val = loader(Stream(VAL if rank == 1 else data(0)))
    trainer = ddp_trainer(fk.FeatureKernelMonitor(probe=loader(PROBE)))
    trainer.validate(Net(), val, verbose=False)
    return {name: value.item() for name, value in trainer.callback_metrics.items()}


def joined_views(rank, ranks):
    class Joined(Net):
        def validation_step(self, batch, batch_idx):
            self(torch.cat([batch[0], -batch[0]]))

    return fit(Joined(), fk.FeatureKernelMonitor(), val=loader(VAL, batch_size=99))


def time_first(rank, ranks):
    class TimeFirst(Net):
        def validation_step(self, batch, batch_idx):
            self(batch[0].expand(len(batch[0]), -1, -1))

    return fit(TimeFirst(), fk.FeatureKernelMonitor(), val=loader(VAL, batch_size=99))


def _with_empty_rank(rank, *, stage, **settings):
    model = Net()
    model.allow_zero_length_dataloader_with_multiple_devices = True
    trainer = ddp_trainer(fk.FeatureKernelMonitor(), use_distributed_sampler=False, **settings)
    uneven = loader(Subset(VAL, range(0 if rank == 1 else 5)))
    if stage == "validate":
        trainer.validate(model, uneven)
    else:
        trainer.fit(
            model, uneven if stage == "train" else loader(TRAIN), uneven if stage == "val" else None
        )


def empty_in_validate(rank, ranks):
    _with_empty_rank(rank, stage="validate")


def empty_in_sanity_check(rank, ranks):
    _with_empty_rank(rank, stage="val")


def empty_in_a_later_epoch(rank, ranks):
    _with_empty_rank(
        rank, stage="val", num_sanity_val_steps=0, check_val_every_n_epoch=2, val_check_interval=2
    )


def empty_in_training(rank, ranks):
    _with_empty_rank(rank, stage="train")


def empty_stream_in_training(rank, ranks):
    fit(Net(), fk.FeatureKernelMonitor(), train=loader(Stream(data(0 if rank == 1 else 8))))


def single_device_on_rank_zero(rank, ranks):
    if rank == 0:
        trainer = make_trainer(fk.FeatureKernelMonitor(), devices=1)
        return trainer.validate(Net(), loader(VAL), verbose=False)[0]
    return None


def unknown_strategy(rank, ranks):
    class FSDPStrategy(DDPStrategy):
        """Lightning's own needs a GPU."""

    ddp_trainer(fk.FeatureKernelMonitor(), strategy=FSDPStrategy()).fit(Net(), loader(TRAIN))


SCENARIOS = [
    dealt_metrics,
    centred_metric,
    forward_synced_on_step,
    widths_differ,
    fixed_weights,
    trained,
    trained_in_steps,
    unmonitored,
    unmonitored_without_validation,
    one_row,
    other_loaders,
    no_validation_batch_on_rank_zero,
    joined_views,
    time_first,
    empty_in_validate,
    empty_in_sanity_check,
    empty_in_a_later_epoch,
    empty_in_training,
    empty_stream_in_training,
    unknown_strategy,
    single_device_on_rank_zero,
]


def run_on_this_rank(scenarios, backend="gloo"):
    rank, ranks = int(os.environ["LOCAL_RANK"]), int(os.environ["WORLD_SIZE"])
    store = dist.FileStore("store", ranks)
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=ranks, timeout=timedelta(seconds=60)
    )
    outcomes = {}
    for scenario in scenarios:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                outcome = {"result": scenario(rank, ranks)}
            except (RuntimeError, ValueError) as error:
                outcome = {"error": str(error)}
        outcomes[scenario.__name__] = outcome | {"warnings": [str(w.message) for w in caught]}
        dist.barrier()
    torch.save(outcomes, f"rank_{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    others = ddp_shaping.SCENARIOS + ddp_settings.SCENARIOS + ddp_labels.SCENARIOS
    others += ddp_loops.SCENARIOS + ddp_choice.SCENARIOS + ddp_faults.SCENARIOS
    run_on_this_rank(SCENARIOS + others + ddp_findings.SCENARIOS)
