"""What each rank does for test_lasting.py, in the launch of ddp_scenarios.py."""

import warnings

import torch
from torch.utils.data import TensorDataset

import lightning_fk as fk
from tests.support.digits import TRAINING, VALIDATION, Task, classify
from tests.support.models import ddp_trainer, loader


def _fields(findings):
    return [(x.kind, x.module, x.step, x.message) for x in findings]


def nan_on_the_last_rank(rank, ranks):
    def before_step(net, step):
        net.body[2].function = torch.log if (rank, step) == (ranks - 1, 7) else torch.clone

    model, monitor = Task(), fk.FeatureKernelMonitor(figures=False)
    model.before_step = before_step
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trainer = ddp_trainer(monitor, max_epochs=1, limit_val_batches=0)
        trainer.fit(model, loader(TensorDataset(*TRAINING), 8))
    return _fields(monitor.findings)


def shift_with_uneven_batches(rank, ranks):
    torch.manual_seed(0)
    model = Task()
    tracker, optimizer = fk.Tracker(model, figures=False), model.configure_optimizers()
    batches = list(loader(TensorDataset(*TRAINING), 32))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for batch in batches * 2 + batches[: 26 * rank]:
            with tracker.watch("train", batch):
                loss = classify(model, *batch)
            if model.steps_done < 2 * len(batches):  # All ranks keep the same weights.
                model.steps_done += 1
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        tracker.report("train")
        with tracker.watch("val", batch := (VALIDATION[0] * 2 - 1, VALIDATION[1])):
            model(batch[0])
        tracker.report("val")
        tracker.close()
    return _fields(tracker.findings)


SCENARIOS = [nan_on_the_last_rank, shift_with_uneven_batches]
