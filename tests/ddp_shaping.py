"""What each rank does for test_shaping_distributed.py, in the launch of ddp_scenarios.py."""

from pytorch_lightning.strategies import DDPStrategy
from torch import nn
from torch.nn.functional import cross_entropy

import lightning_fk as fk
from tests.handwritten import NAMES, WITH_HEAD, Edited, Overflowing, weights
from tests.models import TRAIN, Net, data, ddp_trainer, fp16, loader

JOINED = [data(12, seed).tensors for seed in range(4)]
SHAPERS = {
    "capacity": lambda **options: [fk.SpectralRegularizer("capacity", 0.3, **options)],
    "stacked": lambda **options: [
        fk.SpectralRegularizer("isotropy", layers=["body.0", "body"], **options),
        fk.SpectralRegularizer(lambda c: c.square().sum(), 0.1, **options),
    ],
    "rank": lambda **options: [fk.SpectrumController(effective_rank=4.5, **options)],
    "cap": lambda **options: [fk.SpectrumController(max_op_norm=0.01, layers=["body"], **options)],
}


def share(rank, ranks, uneven=False):
    """This rank's rows of each joined batch. If `uneven`, the second of three ranks gets none."""
    if uneven:
        rows = {2: [slice(0, 3), slice(3, 12)], 3: [slice(0, 3), slice(0, 0), slice(3, 12)]}
        return [[part[rows[ranks][rank]] for part in batch] for batch in JOINED]
    return [[part[rank::ranks] for part in batch] for batch in JOINED]


def dealt_trainer(*callbacks, **settings):
    return ddp_trainer(*callbacks, use_distributed_sampler=False, **settings)


def run(trainer, model, batches):
    trainer.fit(model, loader(batches, None))
    logged = {name: value.item() for name, value in trainer.callback_metrics.items()}
    return {"weights": weights(model), "logged": logged}


def even_shards(rank, ranks):
    return {
        (name, centered): run(
            dealt_trainer(*make(centered=centered), accumulate_grad_batches=2, max_epochs=3),
            Net(),
            share(rank, ranks),
        )
        for name, make in SHAPERS.items()
        for centered in (False, True)
    }


class SumLoss(Net):
    """Its task's gradient is the joined batch's however the rows are dealt."""

    def training_step(self, batch, batch_idx):
        total = cross_entropy(self(batch[0]), batch[1], reduction="sum")
        return total * self.trainer.world_size / 12


def uneven_shards(rank, ranks):
    return {
        name: run(dealt_trainer(*make(centered=True)), SumLoss(), share(rank, ranks, uneven=True))
        for name, make in SHAPERS.items()
    }


def plain_functions(rank, ranks):
    """Plain PyTorch, on uneven shards."""
    gradients = {}
    for name in NAMES:
        for centered in (False, True):
            model = Net()
            body = nn.parallel.DistributedDataParallel(model.body)
            features = body(share(rank, ranks, uneven=True)[0][0])
            head = {"rkhs_norm": tuple(model.head.parameters())}.get(name, (model.head.weight,))
            function = getattr(fk.penalties, name)
            value = function(features, *(head if name in WITH_HEAD else ()), centered=centered)
            value.backward()
            gradients[name, centered] = value.item(), [p.grad for p in model.parameters()]
    return gradients


def rank_alone(rank, ranks):
    rows = JOINED[rank][0]
    return fk.penalties.trace(rows, process_group=False).item() if rank else None


class Branches(Edited):
    """`side` runs on rank 1 alone, and only a penalty uses its output."""

    def __init__(self, extra=None):
        super().__init__(extra)
        self.side = nn.Linear(4, 3).double()

    def training_step(self, batch, batch_idx):
        if self.trainer.world_size == 1 or self.global_rank == 1:
            self.side_features = self.side(JOINED[batch_idx][0])
        return super().training_step(batch, batch_idx)


def a_branch_on_one_rank(rank, ranks):
    regularizer = fk.SpectralRegularizer("op_norm", 0.3, layers=["side"])
    trainer = dealt_trainer(regularizer, strategy=DDPStrategy(find_unused_parameters=True))
    return run(trainer, Branches(), share(rank, ranks))


def overflow_on_one_rank(rank, ranks):
    results = []
    for batches in (2, 3):
        controller = fk.SpectrumController(effective_rank=4, layers=["pre"])
        plugin = fp16()
        trainer = dealt_trainer(controller, plugins=[plugin], max_steps=batches)
        result = run(trainer, Overflowing(batch_idx=2, rank=1), share(rank, ranks))
        results.append((result["weights"], controller.state_dict(), plugin.scaler.get_scale()))
    return results


def a_module_that_runs_on_no_rank(rank, ranks):
    model = Net()
    model.spare = nn.ReLU()
    dealt_trainer(fk.SpectralRegularizer("trace", layers=["spare"])).fit(model, loader(TRAIN))


SCENARIOS = [
    even_shards,
    uneven_shards,
    plain_functions,
    rank_alone,
    a_branch_on_one_rank,
    overflow_on_one_rank,
    a_module_that_runs_on_no_rank,
]
