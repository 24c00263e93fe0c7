"""Makes the files in tests/formats/release-*, and reads their objects by public names alone.

Each folder was made by its own release, with that release's package first on the path:

    python -m tests.support.release_files FOLDER [results]

Its `values.pt` has what that release gave for each object, and for each run that it resumed.
With `results`, only the objects of `results()` are stored. Their pickles name the functions and
the class here, so these must keep their names.
"""

import gzip
import pickle
import shutil
import sys
from pathlib import Path

import torch
from pytorch_lightning.loggers import TensorBoardLogger

import lightning_fk as fk
from tests.support import pickled
from tests.support.handwritten import weights
from tests.support.loops import shaped, tracked
from tests.support.models import PROBE, TRAIN, VAL, Net, fit, loader, make_trainer, trained

X, LABELS = TRAIN.tensors
PENALTIES = "capacity", "isotropy", "op_norm", "power_law", "rademacher", "rkhs_norm", "trace"


def results():
    """Every kernel function, every result of a tool, and every public function."""
    kernels, analysis = fk.kernels, fk.analysis
    kernel = fk.feature_kernel(Net(), [X], progress=False)
    features, held_out = (Net().body(rows).detach() for rows in (X, VAL.tensors[0]))
    gaussian = kernels.Gaussian(0.3)
    functions = [fk.mercer, fk.feature_kernel]
    for module in (analysis, kernels, fk.guarantees, fk.penalties):
        functions += [getattr(module, name) for name in module.__all__]
    return {
        "linear": kernels.Linear(),
        "polynomial": kernels.Polynomial(3, 0.5),
        "exponential": kernels.Exponential(0.2),
        "gaussian": gaussian,
        "arc cosine": kernels.ArcCosine(),
        "sum": gaussian + kernels.Linear(),
        "product": gaussian * kernels.Polynomial(2),
        "patch sum": kernels.PatchSum(gaussian, (1, 2, 2), 1),
        "mercer": fk.mercer(gaussian, X),
        "ridge fit": kernels.ridge_regression(gaussian, X, X[:, :2], 0.1),
        "importance": analysis.importance(kernel, (features, LABELS), (held_out, VAL.tensors[1])),
        "extremes": analysis.extreme_samples(kernel, features, 1, count=3),
        "influence": analysis.influential_samples(kernel, features, held_out[0], count=3),
        "mercer features": analysis.MercerFeatures(kernel, Net().requires_grad_(False), last=2),
        "centred kernel": fk.feature_kernel(Net(), [X], centered=True, ridge=0.1, progress=False),
        "kernel of a layer": fk.feature_kernel(Net(), [X], layer="body.0", progress=False),
        "functions": {function.__name__: function for function in functions},
    }


def monitor(**options):
    given = {"probe": list(loader(PROBE)), "drift": True, "layers": "body.0", "figures": False}
    return fk.FeatureKernelMonitor(**given | options)


def shaping_callbacks():
    """Each penalty with `weight=None`, and each rule that has a state."""
    return {f"default {name}": fk.SpectralRegularizer(name) for name in PENALTIES} | {
        "default function": fk.SpectralRegularizer(pickled.frobenius),
        "ratio": fk.SpectralRegularizer("isotropy", grad_ratio=0.2),
        "rank": fk.SpectrumController(effective_rank=4.5),
        "cap": fk.SpectrumController(max_op_norm=0.1, layers="body"),
    }


class WithMetric(Net):
    def __init__(self):
        super().__init__()
        self.spectrum = fk.FeatureKernelSpectrum()
        self.spectrum.update(X)


def used_objects():
    from lightning_fk.huggingface import FeatureKernelCallback
    from tests.support.three_ways import LAYER, PROBE, hf_trainer

    objects = {"default monitor": fk.FeatureKernelMonitor(), "monitor": monitor(metrics="all")}
    for callback in objects.values():
        fit(Net(), callback)
    for name, callback in shaping_callbacks().items():
        trained(Net(), callback)
        objects[name] = callback
    probe = list(loader(PROBE))
    objects["hugging face"] = FeatureKernelCallback(layers=LAYER, probe=probe, drift=True)
    hf_trainer(objects["hugging face"]).train()
    return objects | {
        "history": objects["monitor"].history,
        "kernel with labels": objects["monitor"].latest["val"],
        "model with a metric": WithMetric(),
        "unused metric": fk.FeatureKernelSummary(),
    }


def curves(history):
    found = {}
    for step, source, layer, name, value in history.to_dataframe().itertuples(index=False):
        found.setdefault(f"{source}|{layer}|{name}", []).append((int(step), float(value)))
        if name == "trace":
            spectra = history.spectra(source, layer)
            found[f"{source}|{layer}"] = [(s, i.tolist(), v.tolist()) for s, i, v in spectra]
    return {key: sorted(points) for key, points in found.items()}


def floats(logged):
    return {name: float(value) for name, value in logged.items() if "fk_" in name}


def values_of(thing):
    """What a user can get from it, as plain data. A callback is also used in another run."""
    match type(thing).__name__:
        case "dict":
            return {name: function.__name__ for name, function in thing.items()}
        case "MercerDecomposition":
            return thing.eigenvalues, thing.eigenfunctions(VAL.tensors[0])
        case "RidgeFit":
            return thing.rkhs_norm, thing.coefficients, thing(VAL.tensors[0])
        case "Importance" | "Extremes" | "Influence":
            return thing._asdict()
        case "MercerFeatures":
            return thing(X)
        case "FeatureKernel":
            return thing.eigenvalues, thing.centered, floats_of_summary(thing)
        case "History":
            return curves(thing)
        case "WithMetric":
            return thing.spectrum.compute(), thing(X).detach()
        case "FeatureKernelSummary":
            thing.update(X)
            return dict(thing.compute())
        case "SpectralRegularizer" | "SpectrumController":
            return weights(trained(Net(), thing))
        case "FeatureKernelMonitor":
            return held_by(thing) | {"again": floats(fit(Net(), thing).callback_metrics)}
        case "FeatureKernelCallback":
            from tests.support.three_ways import hf_trainer

            return held_by(thing) | {"again": floats(hf_trainer(thing).evaluate())}
        case _:
            return thing(X, VAL.tensors[0])


def floats_of_summary(kernel):
    return {name: float(value) for name, value in kernel.summary("all").items()}


def held_by(callback):
    latest = {source: values_of(kernel) for source, kernel in callback.latest.items()}
    return {"latest": latest, "history": curves(callback.history)}


def lightning_run(epochs, checkpoint=None, **settings):
    shaping, fixed = shaping_callbacks(), fk.SpectralRegularizer("trace", 0.03)  # 0.2's default
    callbacks = monitor(), shaping["ratio"], shaping["rank"], fixed
    trainer = make_trainer(*callbacks, max_epochs=epochs, log_every_n_steps=1, **settings)
    trainer.fit(Net(), loader(TRAIN), loader(VAL), ckpt_path=checkpoint)
    return trainer


def resumed_by_lightning(folder):
    trainer = lightning_run(3, folder / "lightning.ckpt")
    logged = floats(trainer.callback_metrics)
    return weights(trainer.lightning_module), logged


def loop_objects(model):
    tracker = fk.Tracker(model, probe=loader(PROBE), drift=True, figures=False)
    shapers = fk.Shaper(model, "isotropy", grad_ratio=0.2), fk.Shaper(model, effective_rank=4.5)
    return model, tracker, *shapers


def resumed_by_a_loop(folder):
    # Other first weights, so that drift is right only if it is measured from the stored features.
    objects = model, tracker, *shapers = loop_objects(trained(Net(lr=1)))
    for owner, state in zip(
        objects, torch.load(folder / "loop.pt", weights_only=True), strict=True
    ):
        owner.load_state_dict(state)
    shaped(model, *shapers)
    logged = floats(tracked(model, tracker, epochs=1, has_probe=True))
    for owner in objects[1:]:
        owner.close()
    return weights(model), logged


def hugging_face_run(epochs, checkpoint=None, **settings):
    from lightning_fk.huggingface import FeatureKernelCallback
    from tests.support.three_ways import hf_trainer, options

    callback = FeatureKernelCallback(**options())
    hf_trainer(callback, num_train_epochs=epochs, **settings).train(checkpoint)
    return callback


def resumed_by_hugging_face(folder):
    """Our file goes into the checkpoint of a run that had another start."""
    from tests.support.three_ways import bert, hf_trainer

    model = bert()
    model.bert.pooler.dense.weight.data.neg_()
    hf_trainer(model=model, num_train_epochs=1, save_strategy="epoch").train()
    shutil.copy(folder / "feature_kernel_fk.pt", "out/checkpoint-3")
    return (
        hugging_face_run(2, "out/checkpoint-3", model=model)
        .history.curve("probe", "cka_to_start")[1][-1]
        .item()
    )


def loaded_mercer_features(folder):
    features = fk.analysis.MercerFeatures(fk.feature_kernel(Net(), [-X], progress=False), last=2)
    features.load_state_dict(torch.load(folder / "mercer-features.pt", weights_only=True))
    return features(Net().body(X).detach())


READERS = {
    "lightning.ckpt": resumed_by_lightning,
    "loop.pt": resumed_by_a_loop,
    "feature_kernel_fk.pt": resumed_by_hugging_face,
    "mercer-features.pt": loaded_mercer_features,
    "kernel.pt": lambda folder: values_of(fk.FeatureKernel.load(folder / "kernel.pt")),
    "logs": lambda folder: curves(
        fk.History.load(folder / "logs/version_0", folder / "logs/version_1")
    ),
}


def write_files(folder, objects):
    objects["kernel with labels"].save(folder / "kernel.pt")
    features = fk.analysis.MercerFeatures(objects["centred kernel"], last=2)
    torch.save(features.state_dict(), folder / "mercer-features.pt")

    first = lightning_run(2, logger=TensorBoardLogger(".", "logs"))
    first.save_checkpoint(folder / "lightning.ckpt")
    lightning_run(3, folder / "lightning.ckpt", logger=TensorBoardLogger(".", "logs"))
    for run in Path("logs").iterdir():
        (target := folder / run).mkdir(parents=True)
        for number, file in enumerate(sorted(run.glob("events.*"))):
            shutil.copy(file, target / f"events.out.tfevents.{number}")

    owners = model, tracker, *shapers = loop_objects(Net())
    tracked(model, tracker, has_probe=True)
    shaped(model, *shapers)
    torch.save([owner.state_dict() for owner in owners], folder / "loop.pt")

    hugging_face_run(1, save_strategy="epoch", output_dir="first")
    shutil.copy("first/checkpoint-3/feature_kernel_fk.pt", folder)


def write(folder, only_results):
    """Run this in an empty working folder."""
    folder.mkdir()
    objects = results() if only_results else results() | used_objects()
    pickles = {name: pickle.dumps(thing) for name, thing in objects.items()}
    (folder / "pickles.pkl.gz").write_bytes(gzip.compress(pickle.dumps(pickles), mtime=0))
    values = {}
    if not only_results:
        write_files(folder, objects)
        values = {name: read(folder) for name, read in READERS.items()}
    values |= {name: values_of(pickle.loads(stored)) for name, stored in pickles.items()}
    torch.save(values, folder / "values.pt")


if __name__ == "__main__":
    from tests.support import release_files  # A pickle must not name __main__.

    release_files.write(Path(sys.argv[1]).resolve(), only_results=sys.argv[2:] == ["results"])
