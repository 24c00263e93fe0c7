"""What each rank does for shaping/test_distributed.py, in the launch of ddp_scenarios.py."""

import itertools
import math
from unittest import mock

import torch.distributed as dist
from pytorch_lightning import Callback
from pytorch_lightning.strategies import DDPStrategy
from torch import nn
from torch.nn.functional import cross_entropy

import lightning_fk as fk
from tests.support.handwritten import NAMES, WITH_HEAD, Edited, Overflowing, weights
from tests.support.models import TRAIN, Net, data, ddp_trainer, fp16, loader
from tests.support.shaping import PLACES, RULES, Gan, Manual, SecondPass, replace

JOINED = [data(12, seed).tensors for seed in range(4)]
# The features are 5 wide, and up to that many rows are sent as they are.
SIZES = (4, 5, 12)
SHAPERS = {
    "capacity": lambda **options: [fk.SpectralRegularizer("capacity", 0.3, **options)],
    "stacked": lambda **options: [
        fk.SpectralRegularizer("isotropy", layers=["body.0", "body"], **options),
        fk.SpectralRegularizer("rkhs_norm", **options),
        fk.SpectralRegularizer("trace", grad_ratio=0.3, layers="auto", floor="start", **options),
        fk.SpectralRegularizer(lambda c: c.square().sum(), 0.1, **options),
    ],
    "rank": lambda **options: [fk.SpectrumController(effective_rank=4.5, **options)],
    "cap": lambda **options: [fk.SpectrumController(max_op_norm=0.01, layers=["body"], **options)],
}


def joined(size):
    return [[part[:size] for part in batch] for batch in JOINED]


def share(rank, ranks, uneven=False, size=12):
    """This rank's rows of each joined batch. If `uneven`, the second of three ranks gets none."""
    if uneven:
        rows = {2: [slice(0, 3), slice(3, 12)], 3: [slice(0, 3), slice(0, 0), slice(3, 12)]}
        return [[part[rows[ranks][rank]] for part in batch] for batch in joined(size)]
    return [[part[rank::ranks] for part in batch] for batch in joined(size)]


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
        (name, size): run(
            dealt_trainer(*make(centered=True)),
            SumLoss(),
            share(rank, ranks, uneven=True, size=size),
        )
        for name, make in SHAPERS.items()
        for size in SIZES
    }


def plain_functions(rank, ranks):
    """Plain PyTorch, on uneven shards."""
    gradients = {}
    for name, size in itertools.product(NAMES, SIZES):
        for centered in (False, True):
            model = Net()
            body = nn.parallel.DistributedDataParallel(model.body)
            features = body(share(rank, ranks, uneven=True, size=size)[0][0])
            head = {"rkhs_norm": tuple(model.head.parameters())}.get(name, (model.head.weight,))
            function = getattr(fk.penalties, name)
            value = function(features, *(head if name in WITH_HEAD else ()), centered=centered)
            value.backward()
            gradients[name, size, centered] = value.item(), [p.grad for p in model.parameters()]
    return gradients


def hard_batches(rank, ranks):
    """The centred trace: far from the origin, of constant features, and with a NaN on one rank."""
    values = {}
    for size in SIZES:
        rows = share(rank, ranks, uneven=True, size=size)[0][0].repeat(1, 2)[:, :5]
        cases = rows + 1e6, 0 * rows + 0.1, rows if rank else rows * math.nan
        values[size] = [fk.penalties.trace(case, centered=True).item() for case in cases]
    return values


class Traffic(Callback):
    """The sizes of the all-reduces in the last batch. DDP's own do not pass through Python."""

    def on_train_batch_start(self, *_):
        self.patch = mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce)
        self.spy = self.patch.start()

    def on_train_batch_end(self, *_):
        self.patch.stop()
        self.sizes = [call.args[0].numel() for call in self.spy.call_args_list]


def collectives(rank, ranks):
    def sizes(shaper, size=12):
        run(dealt_trainer(shaper, traffic := Traffic()), Net(), share(rank, ranks, size=size))
        return traffic.sizes

    return {
        "few rows": sizes(fk.SpectralRegularizer("capacity", 0.3), size=4),
        "many rows": sizes(fk.SpectralRegularizer("capacity", 0.3)),
        "trace": sizes(fk.SpectralRegularizer("trace", 0.3)),
        "controller": sizes(fk.SpectrumController(effective_rank=3)),
        "two layers": sizes(fk.SpectralRegularizer("trace", 0.3, layers=["body.2", "body"])),
    }


def rank_alone(rank, ranks):
    rows = JOINED[rank][0]
    return fk.penalties.trace(rows, process_group=False).item() if rank else None


def transposed_rows_on_one_rank(rank, ranks):
    rows = JOINED[0][0][:3].T.contiguous().T
    return fk.penalties.op_norm(rows[:0] if rank else rows).item()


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


def at_a_ratio(rank, ranks):
    """Unbroken, and then from its own checkpoint, on shards that are uneven or empty."""

    def trainer(epochs):
        regularizer = fk.SpectralRegularizer("isotropy", grad_ratio=0.3)
        return dealt_trainer(regularizer, max_epochs=epochs, limit_val_batches=0)

    batches = share(rank, ranks, uneven=True)
    run(first := trainer(1), SumLoss(), batches)
    first.save_checkpoint("at_a_ratio.ckpt")
    trainer(3).fit(resumed := SumLoss(), loader(batches, None), ckpt_path="at_a_ratio.ckpt")
    return run(trainer(3), SumLoss(), batches) | {"resumed": weights(resumed)}


def manual_optimization(rank, ranks):
    make, _ = RULES["grad_ratio"]
    both = (make(**place) for place in PLACES.values())
    gan_trainer = dealt_trainer(*both, strategy=DDPStrategy(find_unused_parameters=True))
    return {
        "one": run(
            dealt_trainer(fk.SpectralRegularizer("capacity", 0.3, warmup=0)),
            Manual(),
            share(rank, ranks),
        ),
        "two": run(gan_trainer, Gan(toggles=True), share(rank, ranks)),
    }


def a_replaced_gradient(rank, ranks):
    trainer = dealt_trainer(SecondPass(replace), fk.SpectralRegularizer("isotropy"), max_epochs=1)
    return run(trainer, Edited(), share(rank, ranks))


def a_second_pass_with_the_term(rank, ranks):
    remedied = SecondPass(replace, through=lambda trainer: trainer.strategy)
    trainer = dealt_trainer(remedied, fk.SpectralRegularizer("isotropy", 0.3))
    return run(trainer, Edited(), share(rank, ranks))


def near_duplicates_first(batches):
    (x, y), *others = batches
    return [[JOINED[0][0][0] + 1e-6 * x, y], *others]


def a_controller_after_near_duplicates(rank, ranks):
    trainer = dealt_trainer(fk.SpectrumController(effective_rank=4.5), max_epochs=5)
    return run(trainer, Net(), near_duplicates_first(share(rank, ranks)))


def a_module_that_runs_on_no_rank(rank, ranks):
    model = Net()
    model.spare = nn.ReLU()
    dealt_trainer(fk.SpectralRegularizer("trace", layers=["spare"])).fit(model, loader(TRAIN))


SCENARIOS = [
    even_shards,
    uneven_shards,
    plain_functions,
    hard_batches,
    collectives,
    rank_alone,
    transposed_rows_on_one_rank,
    a_branch_on_one_rank,
    overflow_on_one_rank,
    at_a_ratio,
    manual_optimization,
    a_replaced_gradient,
    a_second_pass_with_the_term,
    a_controller_after_near_duplicates,
    a_module_that_runs_on_no_rank,
]
