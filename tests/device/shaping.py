"""The scenarios of test_shaping_on_a_device.py: where shaping takes another route than on a CPU."""

import warnings
from functools import partial

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins import MixedPrecision
from torch import nn
from torch.nn.functional import cross_entropy

import lightning_fk as fk
from tests.device.scenarios import Tagger, outcome
from tests.support.handwritten import NAMES, Overflowing, weights
from tests.support.models import Net, loader
from tests.support.penalties import with_spectrum
from tests.support.shaping import Manual

STEPS, LOG_EVERY = 20, 8
RULES = {
    **{name: partial(fk.SpectralRegularizer, name, 0.05, warmup=2) for name in NAMES},
    "grad_ratio": partial(fk.SpectralRegularizer, "isotropy", grad_ratio=0.3),
    "at the head": partial(fk.SpectralRegularizer, "rkhs_norm"),
    "auto": partial(fk.SpectralRegularizer, "isotropy", layers="auto", floor="start"),
    "effective_rank": partial(fk.SpectrumController, effective_rank=3),
    "max_op_norm": partial(fk.SpectrumController, max_op_norm=0.01),
}


def waits_so_far():
    from tests.device.simulation import COUNTS  # Importing it registers the device for good.

    return COUNTS["waits"]


class WaitsInEachStep(pl.Callback):
    """Goes last. The Trainer's own waits, for moving a batch, come before a step's start."""

    def __init__(self):
        self.waits = []

    def on_before_batch(self, *_):
        self.before = waits_so_far()

    def on_train_batch_end(self, *_):
        self.waits.append(waits_so_far() - self.before)


def widened(width):
    model = Net()
    model.body[2], model.head = nn.Linear(6, width), nn.Linear(width, 3)
    return model


def waits(place):
    """In each step but the first, in which the head is found and the state goes to the device."""

    def count(callback, kind=Net, batches=None):
        meter, start = WaitsInEachStep(), pl.Callback()
        start.on_train_batch_start = meter.on_before_batch
        batches = list(batches or place.batches())
        trainer = place.trainer(
            start, callback, meter, limit_val_batches=0, log_every_n_steps=LOG_EVERY
        )
        trainer.fit(place.net(kind), loader((batches * STEPS)[:STEPS], None))
        return meter.waits[1:]

    found = {name: count(make()) for name, make in RULES.items()}
    for name in ("trace", "rkhs_norm", "isotropy", "effective_rank"):
        found[name, "wide"] = count(RULES[name](), partial(widened, 12))
        found[name, "mask"] = count(RULES[name](), Tagger, place.tokens(1))
    return found | {
        ("max_op_norm", "wide"): count(RULES["max_op_norm"](), partial(widened, 1030)),
        ("trace", "layers"): count(RULES["trace"](layers=["body.0", "body"])),
        ("trace", "max_rows"): count(RULES["trace"](max_rows=5), Tagger, place.tokens(1)),
        ("trace", "manual"): count(RULES["trace"](), Manual),
        "a planted wait": count(fk.SpectralRegularizer(lambda c: c.sum() / c.sum().item())),
    }


def waits_in_a_plain_loop(place):
    model = place.net().to(place.device)
    shaper, counts = fk.Shaper(model, "isotropy", grad_ratio=0.1), []
    for batch in place.batches(moved=True):
        before = waits_so_far()
        with shaper.watch(batch):
            loss = cross_entropy(model(batch[0]), batch[1])
        (loss + shaper.loss()).backward()
        counts.append(waits_so_far() - before)
    shaper.close()
    return counts[1:]


def padding(place):
    """The first batch and a later one are all padding."""
    batches, found = [*place.tokens(1), *place.tokens(2)], {}
    for batch in (batches[0], batches[3]):
        batch["attention_mask"].zero_()
    for name, make in RULES.items():
        for centered in (False, True):
            where = {} if "layers" in make.keywords else {"head": "head"}
            trainer = place.trainer(make(**where, centered=centered), limit_val_batches=0)
            trainer.fit(model := place.net(Tagger), loader(batches, None))
            found[name, centered] = outcome(trainer, model)
    return found


class InFloat32(Overflowing):
    """The simulation's autocast covers fewer functions than the CPU's."""

    def training_step(self, batch, batch_idx):
        with torch.autocast(self.device.type, enabled=False):
            return super().training_step(batch, batch_idx)


def overflow(place):
    """The weights, whether it was warned of, and the scale, without a scaler and with one."""
    found, kind = {}, place.device.type
    for name in ("trace", "isotropy", "grad_ratio", "effective_rank"):
        for has_scaler in (False, True):
            scaler = torch.amp.GradScaler(kind, init_scale=64.0, enabled=has_scaler)
            plugin = MixedPrecision("16-mixed", kind, scaler)
            trainer = place.trainer(
                RULES[name](layers="pre"), plugins=[plugin] * has_scaler, limit_val_batches=0
            )
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                trainer.fit(model := InFloat32(batch_idx=3), place.batches(56))
            is_said = any("left out a batch" in str(warning.message) for warning in caught)
            found[name, has_scaler] = weights(model).cpu(), is_said, scaler.get_scale()
    return found


def top_eigenvectors(place):
    """With a clear gap, a narrow one, one too narrow for the iteration, and nearly no rank."""
    index, found = torch.arange(1, 1031, dtype=torch.float64), []
    ties = [(1 / index).index_fill(0, torch.tensor(1), 1 - gap) for gap in (0.5, 1e-4, 1e-6)]
    for spectrum in (*ties, (index <= 2) / index):
        rows = with_spectrum(spectrum, 1030, 1030).to(place.device).requires_grad_()
        fk.penalties.op_norm(rows).backward()
        found.append(rows.grad)
    return found


class Spread(Net):
    """Its first layer is on one device, as a large embedding can be, and the rest on another."""

    def __init__(self, first, rest):
        super().__init__()
        self.places = first, rest
        for module in (self.body[1:], self.head):
            module.to(rest)
        self.body[0].to(first)

    def forward(self, inputs):
        first, rest = self.places
        return self.head(self.body[1:](self.body[0](inputs.to(first)).to(rest)))


def spread_over_devices(place):
    found, layers = [], {"layers": ["body.0", "body.2"]}
    rules = [
        {"penalty": "capacity", "warmup": 0},
        {"penalty": "trace", "grad_ratio": 0.3, "transform": lambda x: 2 * x, **layers},
        {"effective_rank": 3, **layers},
    ]
    for devices in (("cpu", place.device), (place.device, "cpu")):
        for rule in rules:
            shaper = fk.Shaper(model := Spread(*devices), **rule)
            for inputs, _ in place.batches():
                with shaper.watch():
                    loss = model(inputs).square().mean()
                (loss + shaper.loss().to(loss.device)).backward()
            found.append((dict(shaper.latest), model.body[0].weight.grad))
            shaper.close()
    return found


SCENARIOS = {
    run.__name__: run
    for run in (
        *(waits, waits_in_a_plain_loop, padding, overflow),
        *(top_eigenvectors, spread_over_devices),
    )
}
