"""Scenarios in which one rank fails, or has other data than the rest. See ddp_scenarios.py."""

import random
import signal
import sys
import traceback
import warnings
from contextlib import ExitStack, nullcontext
from unittest.mock import Mock, patch

import pytest
import torch
import torch.distributed as dist
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import OnExceptionCheckpoint
from pytorch_lightning.loggers import TensorBoardLogger
from pytorch_lightning.loops import _TrainingEpochLoop
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode
from torch.utils.data import TensorDataset

import lightning_fk as fk
from lightning_fk import _figures, _ranks
from lightning_fk._lightning.outputs import TrainerOutputs
from lightning_fk._output.outputs import Outputs
from lightning_fk._stats import triangle
from lightning_fk._tracking.sources import Source
from tests.support.handwritten import weights
from tests.support.memory import NoRoomFor
from tests.support.models import PROBE, TRAIN, VAL, Net, Stream, data, ddp_trainer, first, loader

EPOCHS = 3
# An older Lightning looks for the signal only after a step, and hangs unless every rank gets it.
LOOKS_BEFORE_A_STEP = hasattr(_TrainingEpochLoop, "_broadcast_sigterm_tensor")
IS_FOR_ALL = [True, False] if LOOKS_BEFORE_A_STEP else [True]
STAGES = (
    "reading",
    "probe's data",
    "probe's forward",
    "pooling",
    "decomposing",
    "drawing",
    "writing",
)
SEEDS = range(2)
RAGGED_PROBE = data(18, seed=4)


def _logged(trainer):
    return {name: value.item() for name, value in trainer.callback_metrics.items()}


class Gathering(Net):
    def forward(self, x):
        self.all_gather(x)
        return super().forward(x)


def probe_that_communicates(rank, ranks):
    """Four batches of 4 and one of 2, by index and as a stream."""
    probes = {"indexed": loader(RAGGED_PROBE), "stream": loader(Stream(RAGGED_PROBE))}
    monitors = [fk.FeatureKernelMonitor(probe=p, drift=True, name=n) for n, p in probes.items()]
    (trainer := ddp_trainer(*monitors)).fit(model := Gathering(), loader(TRAIN), loader(VAL))
    return {"logged": _logged(trainer), "weights": model.state_dict()}


def metric_with_an_idle_rank(rank, ranks):
    metric, rows = fk.FeatureKernelSpectrum(), TRAIN.tensors[0]
    metric.update(rows[:12][rank::ranks])
    metric.compute()
    if rank == 0:
        metric.update(rows[12:])
    return metric.compute()


def batch_norm_and_an_empty_shard(rank, ranks):
    val = loader(Stream(first(VAL, 0 if rank else len(VAL))))
    trainer = ddp_trainer(fk.FeatureKernelMonitor(), max_epochs=3)
    trainer.fit(model := Net(noisy=True), loader(data(24)), val)
    return {"logged": _logged(trainer), "weights": model.state_dict()}


def saving_on_all_ranks(rank, ranks):
    kernel = fk.FeatureKernel.from_features(TRAIN.tensors[0])
    for _ in range(30):
        kernel.save("kernel.pt")
    return fk.FeatureKernel.load("kernel.pt").eigenvalues


def probe_of_validation_rows(rank, ranks):
    """Each rank's share of the probe is validated on another rank."""
    monitor = fk.FeatureKernelMonitor(probe=loader(TensorDataset(*VAL[1:]), 1))
    (trainer := ddp_trainer(monitor)).fit(Net(), loader(TRAIN), loader(VAL))
    return _logged(trainer)


class Fault(Callback):
    """Raises once after the first epoch, having spared some calls. It notes each epoch's values."""

    def __init__(self, calls_to_spare):
        self.calls_to_spare, self.is_armed, self.has_fired = calls_to_spare, False, False
        self.logged = []

    def on_train_epoch_start(self, trainer, model):
        self.logged += [_logged(trainer)] if trainer.current_epoch else []
        self.is_armed = trainer.current_epoch >= 1 and self.calls_to_spare is not None

    def on_train_end(self, trainer, model):
        self.logged.append(_logged(trainer))

    def before(self, function):
        def faulty(*args, **kwargs):
            if self.is_armed and not self.has_fired:
                self.has_fired, self.calls_to_spare = (
                    not self.calls_to_spare,
                    self.calls_to_spare - 1,
                )
                if self.has_fired:
                    raise MemoryError("planted")
            return function(*args, **kwargs)

        return faulty


def _with_a_fault(stage, seed, rank, ranks):
    draw = random.Random(f"{stage} {seed}")
    # Only the first rank draws and writes.
    victim = 0 if stage in ("drawing", "writing") else (seed + 1) % ranks
    calls_in_an_epoch = 2 if stage in ("drawing", "decomposing") else 4  # on each rank, at least
    fault = Fault(draw.randrange(calls_in_an_epoch) if rank == victim else None)

    def at(name, function):
        return fault.before(function) if name == stage else function

    class Rows(TensorDataset):
        __getitem__ = at("probe's data", TensorDataset.__getitem__)

    monitor = fk.FeatureKernelMonitor(
        layers="body",
        transform=at("reading", lambda output: output),
        probe=loader(Rows(*PROBE.tensors), 1),
        probe_forward=at("probe's forward", lambda model, batch: model(batch[0])),
        drift=True,
        max_drift_rows=4,
        figures=stage == "drawing",
    )
    logger = TensorBoardLogger("logs", f"{stage} {seed}", version=0)
    with ExitStack() as stack:
        for name, owner, method in (
            ("pooling", triangle, "plus_products"),
            ("decomposing", torch.linalg, "eigvalsh"),
            ("drawing", _figures, "render"),
            ("writing", TensorBoardLogger, "log_metrics"),
        ):
            stack.enter_context(patch.object(owner, method, at(name, getattr(owner, method))))
        trainer = ddp_trainer(monitor, fault, max_epochs=EPOCHS, logger=logger)
        trainer.fit(model := Net(noisy=True), loader(data(24)), loader(VAL))
    return {"weights": weights(model), "logged": fault.logged, "has_fired": fault.has_fired}


def _scenario(stage, seed):
    def run(rank, ranks):
        return _with_a_fault(stage, seed, rank, ranks)

    run.__name__ = f"fault in {stage}, seed {seed}"
    return run


class FullAt(TorchFunctionMode):
    """Counts the calls that can make a tensor on a device, and runs out of memory at one."""

    MAKERS = ("to", "cat", "zeros", "zeros_like", "empty_like", "contiguous")

    def __init__(self, number):
        super().__init__()
        self.number, self.calls = number, 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in self.MAKERS:
            caller = sys._getframe(1).f_code.co_filename
            self.calls += caller.endswith(("_ranks.py", "_stats/accumulator.py"))
            if self.calls == self.number:
                self.number = None
                raise torch.OutOfMemoryError("planted")
        return function(*args, **kwargs or {})


def out_of_memory_while_pooling(rank, ranks):
    """Each report's values. In all but the first and last, the last rank fails at another call.

    The slots are as small as on very many ranks, so that most gathers need a table of their own.
    """
    tracker = fk.Tracker(model := Net(), metrics=["trace", "alignment"])

    def report(number):
        with tracker.watch("train", VAL.tensors):
            model(VAL.tensors[0])
        with torch.inference_mode(), FullAt(number if rank == ranks - 1 else None) as mode:
            return tracker.report("train"), mode.calls

    report(None)
    with patch.object(_ranks, "_table_of_slots", lambda _, size: slots[:size]):
        slots = torch.zeros(ranks, 64, dtype=torch.uint8)
        sound, calls = report(None)
        calls = _ranks.Ranks.of(None, torch.device("cpu")).from_rank(ranks - 1, calls)
        return sound, [report(1 + number)[0] for number in range(calls)], report(None)[0]


def preempted_within_a_report(rank, ranks):
    """For two runs: where SIGTERM came, and how many steps later the emergency checkpoint is.

    The ranks get it before different all-reduces, or the first only when it writes the report.
    """

    def run(folder, is_late):
        def terminate(place):
            if not sent:
                sent.extend([place, trainer.global_step])
                signal.raise_signal(signal.SIGTERM)

        def all_reduce(*args, **kwargs):
            if any(not call.args[1].is_alone for call in totals.call_args_list):
                calls.append(None)
                if len(calls) == 1 + rank and (rank or not is_late):
                    terminate(len(calls))
            return real_reduce(*args, **kwargs)

        def write(*args):
            terminate("write")
            return real_write(*args)

        calls, sent, real_reduce, real_write = [], [], dist.all_reduce, TrainerOutputs.write
        callbacks = fk.FeatureKernelMonitor(), OnExceptionCheckpoint(folder)
        settings = {"max_epochs": 3, "limit_val_batches": 0, "enable_checkpointing": True}
        trainer = ddp_trainer(*callbacks, **settings)
        with (
            patch.object(_ranks, "dist", Mock(wraps=dist, group=dist.group, all_reduce=all_reduce)),
            patch.object(TrainerOutputs, "write", write),
            patch.object(Source, "totals", autospec=True, side_effect=Source.totals) as totals,
            pytest.raises(SystemExit),
        ):
            trainer.fit(Net(), loader(data(24)))
        checkpoint = torch.load(f"{folder}/on_exception.ckpt", weights_only=False)
        return sent[0], checkpoint["global_step"] - sent[1]

    return run("preempted", False), run("preempted late", True)


def preempted_while_the_first_rank_writes(rank, ranks):
    """The step of the emergency checkpoint. The others get SIGTERM in their next all-reduce."""

    def terminate():
        if flush.called and not sent:
            sent.append(trainer.global_step)
            signal.raise_signal(signal.SIGTERM)

    def all_reduce(*args, **kwargs):
        terminate()
        return real_reduce(*args, **kwargs)

    sent, real_reduce = [], dist.all_reduce
    callbacks = fk.FeatureKernelMonitor(), OnExceptionCheckpoint("preempted in writing")
    trainer = ddp_trainer(*callbacks, max_epochs=3, limit_val_batches=0, enable_checkpointing=True)
    with (
        patch.object(_ranks, "dist", Mock(wraps=dist, group=dist.group, all_reduce=all_reduce)),
        patch.object(Outputs, "write", side_effect=lambda _: rank or terminate()) as flush,
        pytest.raises(SystemExit),
    ):
        trainer.fit(Net(), loader(data(24)))
    checkpoint = torch.load("preempted in writing/on_exception.ckpt", weights_only=False)
    return checkpoint["global_step"] - sent[0]


def preempted_outside_a_report(rank, ranks):
    """The step of the emergency checkpoint, by where SIGTERM came and which ranks got it.

    The first rank gets it just before one of our all-reduces, in which the others wait already.
    """

    def run(callback, function, is_for_all):
        def all_reduce(*args, **kwargs):
            is_due = not sent and function in (frame.name for frame in traceback.extract_stack())
            sent.extend([trainer.global_step] * is_due)
            if is_due and not rank:
                signal.raise_signal(signal.SIGTERM)
            real_reduce(*args, **kwargs)
            if is_due and rank and is_for_all:
                signal.raise_signal(signal.SIGTERM)

        sent, real_reduce, folder = [], dist.all_reduce, f"{function} {is_for_all}"
        settings = {"max_epochs": 3, "limit_val_batches": 0, "enable_checkpointing": True}
        trainer = ddp_trainer(callback, OnExceptionCheckpoint(folder), **settings)
        with (
            patch.object(_ranks, "dist", Mock(wraps=dist, group=dist.group, all_reduce=all_reduce)),
            pytest.raises(SystemExit),
        ):
            trainer.fit(Net(), loader(data(48)))
        return torch.load(f"{folder}/on_exception.ckpt", weights_only=False)["global_step"]

    places = ["_set_up_and_compare", "on_train_start", "on_train_batch_start", "_agree"]
    steps = {at: [run(fk.FeatureKernelMonitor(), at, x) for x in IS_FOR_ALL] for at in places}
    return steps | {"sum": [run(fk.SpectralRegularizer("trace", 1), "sum", True)]}


def no_memory_for_the_first_ranks_buffers(rank, ranks):
    """The probe's trace in three reports. In the second, the last rank cannot take the buffers."""
    model, traces = Net(noisy=True), []
    model.register_buffer("queue", torch.zeros(2**15))  # It is too long for a slot.
    tracker = fk.Tracker(DistributedDataParallel(model), probe=loader(PROBE), metrics=["trace"])
    with tracker.watch("train"), torch.no_grad():
        model(TRAIN.tensors[0][rank::ranks])  # Now the ranks' running statistics differ.
    for is_full in (False, rank == ranks - 1, False):
        with NoRoomFor(model.queue.nbytes) if is_full else nullcontext():
            traces.append(tracker.report("probe").get("fk_probe/trace"))
    return traces, model.state_dict()


def warnings_as_errors(rank, ranks):
    """What each of two reports gave, of which the first warns of a summary that fails."""

    def broken(kernel):
        raise OSError("planted")

    outcomes, tracker = [], fk.Tracker(model := Net(), metrics=["trace", broken])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "lightning_fk.*planted")
        for _ in range(2):
            with tracker.watch("train"):
                model(VAL.tensors[0])
            try:
                outcomes.append(tracker.report("train")["fk_train/trace"])
            except UserWarning:
                outcomes.append("raised")
    return outcomes


def with_no_monitor(rank, ranks):
    ddp_trainer(max_epochs=EPOCHS).fit(model := Net(noisy=True), loader(data(24)), loader(VAL))
    return weights(model)


SCENARIOS = [
    *(probe_that_communicates, metric_with_an_idle_rank, batch_norm_and_an_empty_shard),
    *(saving_on_all_ranks, probe_of_validation_rows, with_no_monitor, _scenario("nothing", 0)),
    *(out_of_memory_while_pooling, preempted_within_a_report, warnings_as_errors),
    *(_scenario(stage, seed) for stage in STAGES for seed in SEEDS),
]
SCENARIOS += [preempted_while_the_first_rank_writes, preempted_outside_a_report]
SCENARIOS += [no_memory_for_the_first_ranks_buffers]
