"""What the monitor would cost on a GPU, as counts on the simulated device."""

from contextlib import closing, contextmanager

import pytorch_lightning as pl
import torch
from torch import nn

import lightning_fk as fk
from benchmarks.performance.own_work import is_per_batch, metered
from tests.device.simulation import COUNTS
from tests.support.models import loader
from tests.support.tokens import Tagger, labelled_rows, padded_tokens


class WaitMeter(pl.Callback):
    """Counts the host's waits in a callback's hooks, but for the first batch of a loop."""

    def __init__(self):
        self.waits, self.is_armed = 0, False

    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        self.is_armed = batch_idx > 0
        COUNTS["steps"] += 1

    on_validation_batch_start = on_train_batch_start

    @contextmanager
    def __call__(self, hook):
        before = COUNTS["waits"]
        yield
        self.waits += (COUNTS["waits"] - before) * (self.is_armed and is_per_batch(hook))


def with_lengths(batch):
    return batch | {"lengths": batch["attention_mask"].sum(dim=1)}


def waits_within_batches(place):
    def count(make_batches, **options):
        meter, batches = WaitMeter(), loader(make_batches()[:10], None)
        callbacks = meter, *metered(fk.FeatureKernelMonitor(**options), meter)
        place.trainer(*callbacks, num_sanity_val_steps=0).fit(Tagger(), batches, batches)
        return meter.waits

    return {
        "labels": count(labelled_rows),
        "layers": count(labelled_rows, layers="body.0", normalize=True),
        "probe": count(
            labelled_rows, probe=labelled_rows()[:1], probe_forward=Tagger.training_step
        ),
        "large batches": count(lambda: [(torch.randn(2100, 64), torch.arange(2100) % 3)] * 3),
        "mask": count(padded_tokens, max_rows=100),
        "pool": count(padded_tokens, pool="mean"),
        "lengths": count(lambda: [with_lengths(x) for x in padded_tokens()], mask="lengths"),
        "a planted wait": count(
            labelled_rows, layers="body", transform=lambda x: x / x.max().item()
        ),
    }


def work_for_each_number(place):
    """In one step on 8 × 1,024 tokens of width 768 in float32, as GPT-2 has them.

    The bytes leave out the products of two matrices, which are counted in multiplications.
    """
    features = torch.randn(8, 1024, 768).to(place.device)
    is_real = (torch.arange(1024) < torch.linspace(768, 1024, 8)[:, None]).to(place.device)
    labels = torch.randint(10, (8, 1024)).to(place.device)

    def count(mask=False, targets=False):
        model = nn.Sequential(nn.Identity())
        options = {"mask": mask is not False and (lambda _: mask)}
        options |= {"targets": targets is not False and (lambda _: targets)}
        with closing(fk.Tracker(model, head=False, layers="0", alerts=False, **options)) as tracker:
            for _ in range(2):
                before = COUNTS.copy()
                with tracker.watch("val", features):
                    model(features)
        return {name: n / features.numel() for name, n in (COUNTS - before).items()}

    return {
        "plain": count(),
        "mask": count(mask=is_real),
        "labels": count(targets=labels),
        "ignored labels": count(targets=labels.where(is_real, -100)),
        "regression": count(targets=labels.float()),
    }
