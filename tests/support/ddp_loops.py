"""What each rank does for test_distributed_loops.py, in the launch of ddp_scenarios.py."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler

import lightning_fk as fk
from tests.support.ddp_shaping import JOINED, share
from tests.support.handwritten import weights
from tests.support.loops import sgd, shaped, tracked
from tests.support.models import PROBE, TRAIN, VAL, Net, Stream, data, loader

RULES = {
    "penalty": {"penalty": "capacity", "weight": 0.3, "warmup": 2},
    "setpoint": {"effective_rank": 4.5, "centered": True},
    "transform": {"max_op_norm": 0.01, "layers": "body", "transform": lambda out: 3 * out[:, 1:]},
}
OPTIONS = {"layers": "body.0", "probe": loader(PROBE), "drift": True}


def dealt(rows):
    return loader(rows, sampler=DistributedSampler(rows, shuffle=False))


def tracker_with_repeats(rank, ranks):
    model = DistributedDataParallel(net := Net(lr=0))
    tracker = fk.Tracker(model, **OPTIONS)
    return tracked(model, tracker, dealt(TRAIN), dealt(VAL), optimizer=sgd(net), has_probe=True)


def tracker_with_batch_norm(rank, ranks):
    results = []
    for options in (OPTIONS, {}):
        model = DistributedDataParallel(net := Net(noisy=True))
        tracker = fk.Tracker(model, **options)
        values = tracked(model, tracker, dealt(data(24)), dealt(VAL), has_probe=bool(options))
        results.append({"logged": values, "weights": net.state_dict()})
    return results


def tracker_with_an_idle_rank(rank, ranks):
    """Rank 0 has no batch of either source."""
    tracker, values = fk.Tracker(model := Net(), probe=loader(PROBE)), {}
    for source, rows in (("val", VAL), ("val/other", TRAIN)):
        for batch in loader(rows) if rank == 1 else ():
            with tracker.watch(source, batch):
                model(batch[0])
        values |= tracker.report(source)
    return values | tracker.report("probe")


def tracker_with_no_rows(rank, ranks):
    fk.Tracker(Net()).report("val")


def tracker_on_some_ranks(rank, ranks):
    """All ranks but the first pool, and that one is alone."""
    group = dist.new_group(list(range(1, ranks)))
    tracker = fk.Tracker(model := Net(), process_group=group if rank else False, **OPTIONS)
    with tracker.watch("val"):
        model(VAL.tensors[0])
    return tracker.report("val") | tracker.report("probe")


def shaper_run(model, batches, rule):
    shaper = fk.Shaper(model, **RULES[rule])
    scaler = torch.amp.GradScaler("cpu")
    shaped(model, shaper, batches=batches, epochs=5, accumulate=2, scaler=scaler)
    return {"weights": weights(model), "logged": shaper.latest}


def shapers(rank, ranks):
    return {
        rule: shaper_run(DistributedDataParallel(Net()), share(rank, ranks), rule) for rule in RULES
    }


class WithSide(Net):
    """Only a penalty uses the output of `side`."""

    def __init__(self):
        super().__init__()
        self.side = nn.Linear(4, 3).double()

    def forward(self, x):
        self.side(x)
        return super().forward(x)


def side_run(model, batches=JOINED):
    return weights(shaped(model, fk.Shaper(model, "op_norm", 0.3, layers="side"), batches=batches))


def shaper_on_an_unused_branch(rank, ranks):
    model = DistributedDataParallel(WithSide(), find_unused_parameters=True)
    return side_run(model, share(rank, ranks))


def shaper_under_join(rank, ranks):
    """The last rank has one batch more. The refusal's own remedy follows it."""

    def train(**arguments):
        model = DistributedDataParallel(Net())
        with Join([model]):
            batches = [JOINED[0]] * (1 + (rank == ranks - 1))
            shaped(model, fk.Shaper(model, "trace", 0.3, **arguments), batches=batches, epochs=1)
        return weights(model)

    with pytest.raises(RuntimeError, match=r"`Join`.*process_group=False"):
        train()
    return train(process_group=False)


def tracker_under_join(rank, ranks):
    """Rank 0 has no batch, and the others each have all. The probe is the start of their stream."""
    model = DistributedDataParallel(Net())
    tracker = fk.Tracker(model, probe=len(TRAIN) * ranks, loader=loader(Stream(TRAIN)))
    with Join([model]):
        for batch in loader(TRAIN) if rank else ():
            with tracker.watch("train", batch):
                loss = model(batch[0]).sum()
            loss.backward()
    return tracker.report("train") | tracker.report("probe")


SCENARIOS = [
    tracker_under_join,
    shaper_under_join,
    tracker_with_repeats,
    tracker_with_batch_norm,
    tracker_with_an_idle_rank,
    tracker_with_no_rows,
    tracker_on_some_ranks,
    shapers,
    shaper_on_an_unused_branch,
]
