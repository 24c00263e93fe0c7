"""Each use of the package, as a function from the place where it runs to values to compare."""

import os
import warnings
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import TensorBoardLogger
from pytorch_lightning.plugins import MixedPrecision
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import TensorDataset
from transformers import PreTrainedModel

import lightning_fk as fk
from lightning_fk._torch import float64_device
from scripts.pages import blocks, read
from tests.support.handwritten import NAMES, weights
from tests.support.manual import WITH_CODE
from tests.support.models import Net, data, loader, make_trainer
from tests.support.penalties import call


class Place(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    settings: object  # a function that gives the arguments of a Trainer

    def net(self, kind=Net):
        return kind().to(self.dtype)

    def rows(self, count=32, seed=0, *, moved=False):
        x, y = data(count, seed).tensors
        device = self.device if moved else "cpu"
        return TensorDataset(x.to(self.dtype).to(device), y.to(device))

    def batches(self, count=32, seed=0, *, moved=False):
        return loader(self.rows(count, seed, moved=moved), 8)

    def tokens(self, seed):
        x, y = self.rows(64, seed).tensors
        masks = torch.arange(4) <= torch.arange(16)[:, None] % 4
        parts = zip(x.view(16, 4, 4), y.view(16, 4), masks.long(), strict=True)
        return loader([{"x": x, "y": y, "attention_mask": mask} for x, y, mask in parts])

    def trainer(self, *callbacks, **settings):
        return make_trainer(*callbacks, **self.settings() | {"max_epochs": 1} | settings)


class Tagger(Net):
    def training_step(self, batch, batch_idx):
        return cross_entropy(self(batch["x"]).flatten(0, 1), batch["y"].flatten())

    validation_step = training_step


def outcome(trainer, model):
    return {name: float(x) for name, x in trainer.callback_metrics.items()}, weights(model).cpu()


def fitted(place, make_callbacks, on_tokens=False, **settings):
    model = place.net(Tagger if on_tokens else Net)
    train, val = (place.tokens(i) if on_tokens else place.batches(seed=i) for i in (1, 2))
    (trainer := place.trainer(*make_callbacks(place), **settings)).fit(model, train, val)
    with warnings.catch_warnings():  # Alone, validation has no rows to fit a linear probe on.
        warnings.filterwarnings("ignore", "lightning_fk: The linear probe is left out")
        return outcome(trainer, model), trainer.validate(model, val, verbose=False)


def monitoring(**options):
    return lambda place: [fk.FeatureKernelMonitor(**options)]


def everything(place):
    options = {"layers": "body.0", "drift": True, "metrics": "all"}
    return [fk.FeatureKernelMonitor(probe=place.batches(20, 3), **options)]


def all_shaping(place):
    penalties = [fk.SpectralRegularizer(name, 0.01, warmup=0) for name in NAMES]
    setpoints = fk.SpectrumController(effective_rank=3), fk.SpectrumController(max_op_norm=0.01)
    return [*penalties, *setpoints]


def on_tokens(place):
    labelled = fk.FeatureKernelMonitor(targets=lambda batch: batch["y"], max_rows=7)
    pooled = fk.FeatureKernelMonitor(pool="last", targets=False, name="pooled")
    return [labelled, pooled, fk.SpectralRegularizer("trace", layers="body", pool="mean")]


def with_pictures(place):
    try:
        return fitted(place, everything, logger=TensorBoardLogger("logs"), deterministic=True)
    finally:
        torch.use_deterministic_algorithms(False)


def resumed(place):
    def run(epochs, path):
        saver = ModelCheckpoint(place.device.type, monitor="fk_val/trace", save_last=True)
        callbacks = *everything(place), fk.SpectrumController(effective_rank=3), saver
        trainer = place.trainer(*callbacks, max_epochs=epochs, enable_checkpointing=True)
        trainer.fit(model := place.net(), place.batches(), place.batches(seed=2), ckpt_path=path)
        return outcome(trainer, model)

    run(1, None)
    return run(2, f"{place.device.type}/last.ckpt")


def in_half_precision(place):
    kind = place.device.type
    plugin = MixedPrecision("16-mixed", kind, torch.amp.GradScaler(kind, init_scale=64.0))
    callbacks = fk.FeatureKernelMonitor(metrics="trace"), fk.SpectralRegularizer("trace")
    place = place._replace(dtype=torch.float32)
    return sorted(fitted(place, lambda _: callbacks, plugins=[plugin])[0][0])


def with_a_model_that_samples(place):
    class Sampling(Net):
        def forward(self, x):
            return super().forward(x * (torch.rand_like(x) > 0.5))

    monitor = fk.FeatureKernelMonitor(probe=place.batches(seed=3), drift=True)
    (trainer := place.trainer(monitor)).fit(place.net(partial(Sampling, lr=0)), place.batches())
    return float(trainer.callback_metrics["fk_probe/cka_to_start"])


def plain_loop(place):
    net = place.net().to(place.device)
    model = DistributedDataParallel(net) if dist.is_initialized() else net
    tracker = fk.Tracker(model, probe=place.batches(20, 3), drift=True)
    shapers = fk.Shaper(model, "isotropy"), fk.Shaper(model, effective_rank=3)
    optimizer, rank = net.configure_optimizers(), dist.get_rank() if dist.is_initialized() else 0
    for batch in place.batches(seed=4 + rank, moved=True):
        with tracker.watch("train", batch), shapers[0].watch(batch), shapers[1].watch(batch):
            loss = cross_entropy(model(batch[0]), batch[1])
        optimizer.zero_grad()
        (loss + shapers[0].loss() + shapers[1].loss()).backward()
        optimizer.step()
    for batch in place.batches(seed=2, moved=True):
        with torch.no_grad(), tracker.watch("val", batch):
            model(batch[0])
    values = tracker.report("val") | tracker.report("probe") | tracker.report("train")
    for tool in (tracker, *shapers):
        tool.close()
    return values, dict(shapers[1].latest), weights(net).cpu()


def metrics(place):
    """With the Metric and its rows in each place, and with no rows on rank 0."""
    x, found = place.rows().tensors[0], []
    is_first_of_several = dist.is_initialized() and dist.get_rank() == 0
    for home in ("cpu", place.device):
        for device, is_idle in (("cpu", False), (place.device, False), (place.device, True)):
            rows = x.to(device)
            of_features = fk.FeatureKernelSpectrum(), fk.FeatureKernelSummary("all")
            for metric in (*of_features, fk.RKHSNorm(), fk.OperatorNormBound()):
                metric.to(home)
                if not (is_idle and is_first_of_several):
                    metric.update(rows, *_head(metric, rows))
                found.append(metric.compute())
    return found


def _head(metric, rows):
    return (rows[:2], rows[0, :2]) if hasattr(metric, "weight") else ()


def penalties(place):
    found = []
    for name in NAMES:
        x = place.rows(moved=True).tensors[0].requires_grad_()
        (value := call(name, x, x[:2].detach(), x[0, :2].detach())).backward()
        found += [value.detach(), x.grad]
    return found


def analysis(place):
    """Each result is used with the inputs that it came from, on the CPU and on the device."""
    model, tools = place.net().to(place.device), fk.analysis
    x, y = place.rows(moved=True).tensors
    made = fk.feature_kernel(model, place.batches(), progress=False)
    made.save("kernel.pt")
    collected = tools.features_of(made, model, place.batches(), progress=False)
    found = []
    for kernel in (made, fk.FeatureKernel.load("kernel.pt")):
        for features in (collected, collected.to(place.device)):
            labels = y.to(features.device)
            influence = tools.influential_samples(kernel, features, features[0])
            found += [
                features[influence.indices],
                features[tools.extreme_samples(kernel, features, 0).most],
            ]
            found += [tools.importance(kernel, (features, labels), (features, labels))]
            for result in (
                kernel.eigenfunctions(features),
                tools.representer_coefficients(kernel, features),
            ):
                found.append(
                    result.to(features.dtype).T @ features.to(float64_device(features.device))
                )
        found += [tools.norm_path(kernel, [0.1, 1]), kernel.summary("all")]
        mercer_features = tools.MercerFeatures(kernel, model, first=2)
        found += [mercer_features(x), tools.excite(mercer_features, 0, x[:2], (-3, 3), steps=2)]
    found.append(tools.truncated_head(made, 2)(model.body(x).to(made.eigenvalues.device)))
    function = fk.kernels.Gaussian() + fk.kernels.ArcCosine()
    found.append(fk.mercer(function, x).eigenvalues[:5])
    return [*found, fk.kernels.ridge_regression(function, x, x[:, 0], 0.1)(x)]


def comparing(place):
    models = {name: place.net().to(place.device) for name in "ab"}
    compared = fk.compare(models, place.batches(), layers="body.0", max_kept_rows=9, progress=False)
    found = [compared.cka("a", "b"), compared.to_dataframe()["value"].tolist()]
    for targets in (None, lambda batch: batch[0][:, :2]):
        options = {"targets": targets, "progress": False}
        found.append(vars(fk.analysis.suspect_labels(models["a"], place.batches(), **options)))
    return found


@contextmanager
def _trainers_at(place, *, logs):
    """Training is cut short, and only a page that reads its logs pays for their pictures."""

    def init(self, **given):
        short = {"max_epochs": 1, "limit_train_batches": 4}
        quiet = {"enable_progress_bar": False} | ({} if logs else {"logger": False})
        original(self, **given | short | quiet | place.settings())

    def save(model, folder, **options):  # safetensors would read the device's memory itself.
        state = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
        save_pretrained(model, folder, **options | {"state_dict": state})

    original, save_pretrained = pl.Trainer.__init__, PreTrainedModel.save_pretrained
    with (
        patch.object(pl.Trainer, "__init__", init),
        patch.object(PreTrainedModel, "save_pretrained", save),
        patch.dict(os.environ, ACCELERATE_TORCH_DEVICE=str(place.device)),
    ):
        yield


def docs_page(place, page):
    loaders = "train_loader", "val_loader", "probe_loader"
    given = {name: place.batches(seed=seed, moved=True) for seed, name in enumerate(loaders)}
    given |= {"model": place.net(), "print": lambda *values: list(map(repr, values))}
    with _trainers_at(place, logs="History.load(" in read(page)):
        for block in blocks(page):
            given["model"].to(place.device)  # A Trainer leaves it on the CPU.
            # DDP refuses the bug that the README plants.
            exec(block.replace(".detach())  # the bug", ")"), given)
    return len(blocks(page))


IMPOSSIBLE = {
    ("no float64", "in half precision"): "GradScaler itself needs float64.",
}
SCENARIOS = {
    "default monitor": partial(fitted, make_callbacks=monitoring()),
    "unit rows by steps": partial(
        fitted, make_callbacks=monitoring(normalize=True, centered=True, every_n_steps=2)
    ),
    "an ignored class": partial(fitted, make_callbacks=monitoring(ignore_index=1)),
    "regression": partial(fitted, make_callbacks=monitoring(targets=lambda b: b[0][:, :2])),
    "multi-label": partial(
        fitted, make_callbacks=monitoring(targets=lambda b: (b[0][:, :2] > 0).to(b[0].dtype))
    ),
    "tokens": partial(fitted, make_callbacks=on_tokens, on_tokens=True),
    "all shaping": partial(fitted, make_callbacks=all_shaping),
    **{
        run.__name__.replace("_", " "): run
        for run in (
            *(with_pictures, resumed, in_half_precision, with_a_model_that_samples, plain_loop),
            *(metrics, penalties, analysis, comparing),
        )
    },
    **{page.name: partial(docs_page, page=page) for page in WITH_CODE},
}
