"""What each rank does for test_distributed_labels.py, in the launch of ddp_scenarios.py."""

from unittest import mock

import torch
import torch.distributed as dist
from pytorch_lightning import Callback

import lightning_fk as fk
from lightning_fk._output.outputs import Outputs
from lightning_fk._probe import drift
from tests.support.ddp_settings import floats
from tests.support.labelled import Frozen, OnViews, amounts, batches, classes, spoilt, tags, views
from tests.support.models import PROBE, TRAIN, VAL, Net, ddp_trainer, fit, loader
from tests.support.special_models import WithTeacher

CLASSES = classes(101, 1), spoilt(classes(83, 2), -100, 80)
AMOUNTS = amounts(101, 1), amounts(83, 2)


def _fit(monitor, train, val, model=None, **settings):
    trainer = ddp_trainer(monitor, **settings)
    trainer.fit(model or Frozen(), train, val)
    return floats(trainer)


def padded_classes(rank, ranks):
    """Only one rank sees an ignored label."""
    return _fit(fk.FeatureKernelMonitor(), *(batches(pair, 8) for pair in CLASSES))


def padded_regression(rank, ranks):
    monitor = fk.FeatureKernelMonitor(targets=lambda batch: batch[1])
    return _fit(monitor, *(batches(pair, 8) for pair in AMOUNTS))


def unevenly_labelled(rank, ranks):
    """Rank 0 has no labels in validation, and the last rank alone has the highest class."""
    x, labels = CLASSES[1]
    own = (labels == 7) == (rank == ranks - 1) if ranks == 3 else labels > -999
    val = batches((x[:5],) if rank == 0 else (x[own], labels[own]))
    monitor = fk.FeatureKernelMonitor(probe=batches(CLASSES[0], 60))
    return _fit(monitor, loader(TRAIN), val, use_distributed_sampler=False)


def drifting(rank, ranks):
    monitor = fk.FeatureKernelMonitor(probe=loader(PROBE), drift=True, max_drift_rows=9)
    logged = _fit(monitor, loader(TRAIN), loader(VAL), model := Net(lr=1))
    return {"logged": logged, "weights": model.state_dict()}


def drift_of_several_layers(rank, ranks):
    """The values, and how many of them this rank computed."""
    options = {"layers": ["body.0", "body"], "probe": loader(PROBE), "drift": True}
    tracker = fk.Tracker(model := Net(), **options, process_group=None if ranks > 1 else False)
    with torch.no_grad(), mock.patch.object(drift, "linear_cka", wraps=drift.linear_cka) as spy:
        model.body[0].weight[0] += 1
        values = tracker.report("probe")
    return {name: x for name, x in values.items() if "cka_to_start" in name}, spy.call_count


def drawn_and_scored(rank, ranks):
    """The probe is 50 of the training rows, in batches that the ranks do not share evenly."""
    monitor = fk.FeatureKernelMonitor(probe=50, metrics=["default", "knn_accuracy"])
    train, val = (batches(pair, 8) for pair in (CLASSES[0], classes(83, 2)))
    if ranks == 1:
        return floats(fit(Frozen(), monitor, train=train, val=val))
    return _fit(monitor, train, val)


def multilabel(rank, ranks):
    """The ridge is chosen from 41 rows, and the second validation loader is the training set."""
    monitor = fk.FeatureKernelMonitor(targets=lambda batch: batch[1])
    train, val = (batches(pair, 8) for pair in (tags(41, 1), tags(83, 2)))
    if ranks == 1:
        return floats(fit(Frozen(), monitor, train=train, val=[val, train]))
    return _fit(monitor, train, [val, train])


def suspects(rank, ranks):
    """The tables of the probe's worst samples that were written."""
    monitor, train = fk.FeatureKernelMonitor(probe=50), batches(CLASSES[0], 8)
    with mock.patch.object(Outputs, "write_text", autospec=True) as spy:
        if ranks == 1:
            fit(Frozen(), monitor, train=train, limit_val_batches=0)
        else:
            _fit(monitor, train, None, limit_val_batches=0)
    return {call.args[2] for call in spy.call_args_list if call.args[1] == "probe/suspect_labels"}


def with_views(rank, ranks):
    monitor = fk.FeatureKernelMonitor(metrics="lidar")
    return _fit(monitor, batches(views(71), 8), None, OnViews(), limit_val_batches=0)


def without_forward(rank, ranks):
    monitor = fk.FeatureKernelMonitor(probe=1024)
    logged = _fit(monitor, loader(TRAIN), None, model := WithTeacher())
    return logged, model.state_dict(), monitor.history.curve("probe", "trace")[1].tolist()


def counted_collectives(rank, ranks):
    """The calls from Python in each of the monitor's hooks, with few batches and with many."""
    names = ["all_reduce", "all_gather", "all_gather_object", "broadcast_object_list", "barrier"]
    spies = {name: mock.Mock(wraps=getattr(dist, name)) for name in [*names, "broadcast"]}

    def total():
        return sum(spy.call_count for spy in spies.values())

    def run(size):
        counts, before = [], []

        def hooks(action):
            names = [name for name in dir(Callback) if name.startswith("on_")]
            return type("Hooks", (Callback,), {name: action(name) for name in names})()

        start = hooks(lambda name: lambda *_, **__: before.append(total()))
        end = hooks(lambda name: lambda *_, **__: counts.append((name, total() - before.pop())))
        trainer = ddp_trainer(start, fk.FeatureKernelMonitor(), end, num_sanity_val_steps=0)
        pair = classes(1200 * ranks, 1)
        with mock.patch.multiple(torch.distributed, **spies):
            trainer.fit(Frozen(), batches(pair, size), batches(pair, size))
        return [pair for pair in counts if pair[1]]

    return run(600), run(100)


SCENARIOS = [padded_classes, padded_regression, unevenly_labelled, drifting, counted_collectives]
SCENARIOS += [drawn_and_scored, multilabel, suspects, with_views, without_forward]
SCENARIOS += [drift_of_several_layers]
