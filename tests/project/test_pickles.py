"""Pickles of public objects: those that releases made open whole, and new ones are plain."""

import gzip
import io
import pickle
import pickletools

import pytest
import torch
from torch.testing import assert_close

import lightning_fk as fk
from tests.support import pickled, reference
from tests.support.handwritten import assert_same_weights, migrated, weights
from tests.support.models import Net, fit, trained
from tests.support.processes import ROOT, run_python
from tests.support.stored import Unpickler, unpickled

FILES = sorted(ROOT.glob("tests/formats/pickles-*.pkl.gz"))
X = pickled.X


@pytest.fixture(scope="module")
def fresh():
    return pickled.used_objects()


@pytest.fixture(params=[*FILES, None], ids=[*(file.name for file in FILES), "made now"])
def loaded(request, fresh):
    file = request.param
    objects = unpickled(file) if file else pickle.loads(pickle.dumps(fresh))
    return pickle.loads(pickle.dumps(objects))  # What was migrated can be stored again.


def assert_same(found, expected):
    assert_close(found, expected, rtol=1e-9, atol=1e-12, equal_nan=True)


def test_a_monitor_keeps_its_results_and_its_state(loaded, fresh):
    for name in pickled.monitors():
        old, new = loaded[name], fresh[name]
        assert (type(old), old.state_key) == (type(new), new.state_key)
        assert old.latest.keys() == new.latest.keys() != set()
        for source, kernel in old.latest.items():
            assert_same(kernel.summary("all"), new.latest[source].summary("all"))
            assert repr(kernel) == repr(new.latest[source])
    old, new = (objects["full"].state_dict() for objects in (loaded, fresh))
    for state in (old, new):
        state["features"] = {module.pop("name"): module for module in state["features"]}
    for name, module in old["features"].items():  # Older states do not say how rows were made.
        module["recipe"] = module["recipe"] or new["features"][name]["recipe"]
    assert_same(old, new)
    assert loaded["own"].note == "a"


def test_a_monitor_keeps_its_arguments(loaded):
    made = pickled.monitors()
    old, new = (fit(Net(), *(objects[name] for name in made)) for objects in (loaded, made))
    assert_same(dict(old.callback_metrics), dict(new.callback_metrics))
    assert {"full_probe/cka_to_start", "full_val/width_of"} <= old.callback_metrics.keys()


def test_shaping_callbacks_keep_their_arguments(loaded):
    for name, made in pickled.shapers().items():
        old = loaded[name]
        assert (repr(old), old.state_key) == (repr(made), made.state_key)
        assert torch.equal(weights(trained(Net(), old)), weights(trained(Net(), made)))


def test_shaping_callbacks_keep_their_state(fresh):
    for name in pickled.shapers():
        assert_same(pickle.loads(pickle.dumps(fresh[name])).state_dict(), fresh[name].state_dict())


@pytest.mark.parametrize("layers", [["body.0", "body.2"], ["body.*"], "auto"])
def test_a_pickled_ratio_stays_that_of_each_module(layers):
    """In a pickle of version 1, "auto" meant the repeated blocks, which here are two layers."""
    state = fk.SpectralRegularizer("trace", grad_ratio=0.1, layers=layers).__getstate__()
    state["lightning_fk"]["version"] = 1
    (old := fk.SpectralRegularizer()).__setstate__(state)
    names = [f"body.{i}" for i in (range(4) if "body.*" in layers else (0, 2))]
    now = fk.SpectralRegularizer("trace", grad_ratio=0.1 * len(names), layers=names)
    ours = trained(Net(), pickle.loads(pickle.dumps(old)))
    assert_same_weights(ours, trained(Net(), now), unlike=trained(Net()))


class Bare:
    """Stands in for any class of ours, and keeps what the pickle gives it."""

    def __new__(cls, *fields):
        (self := super().__new__(cls)).fields = fields
        return self

    def __init__(self, *_): ...

    def __setstate__(self, state):
        self.state = state


class WithoutOurClasses(pickle.Unpickler):
    def find_class(self, module, name):
        is_ours = module.startswith(("lightning_fk", "tests"))
        return Bare if is_ours else super().find_class(module, name)


@pytest.mark.parametrize("name", ["rank", "cap"])
def test_a_controller_of_the_first_release_keeps_its_state(name):
    """That release pushed in another way, so its state is read off the file, not made again."""
    stored = gzip.decompress((ROOT / "tests/formats/pickles-c74c7fe.pkl.gz").read_bytes())
    modules = {}
    for module, old in (
        WithoutOurClasses(io.BytesIO(stored)).load()[name].state["_feedback"].items()
    ):
        moments, task_gradient, _, limit = old.fields
        rows, _, mean, scatter = moments.fields
        modules[module] = {"rows": float(rows), "mean": mean, "scatter": scatter}
        modules[module] |= {"task_gradient": task_gradient, "limit": limit}
    assert modules
    assert_same(
        Unpickler(io.BytesIO(stored)).load()[name].state_dict(), migrated({"modules": modules})
    )


def test_a_metric_goes_on_from_its_state(loaded):
    for name, made in pickled.metrics().items():
        more = (-X,) if name in ("spectrum", "summary") else (-X, X[:2], X[0, :2])
        assert_same(loaded[name].compute(), made.compute())
        for metric in (loaded[name], made):
            metric.update(*more)
        assert_same(loaded[name].compute(), made.compute())


def test_results_and_tools(loaded, fresh):
    assert_same(loaded["kernel"].summary("all"), fresh["kernel"].summary("all"))
    wide = loaded["wide kernel"].eigenvalues[:4].tolist()
    assert wide == reference.close(reference.spectrum(X)["eigenvalues"])
    for name in ("mercer features", "ridge fit"):
        assert_same(loaded[name](X), fresh[name](X))
    assert_close(loaded["mercer"].eigenfunctions(X), fresh["mercer"].eigenfunctions(X))
    assert_same(loaded["extremes"], fresh["extremes"])
    assert loaded["functions"] == fresh["functions"]


@pytest.mark.slow
@pytest.mark.parametrize("file", FILES, ids=lambda file: file.name)
def test_an_old_pickle_loads_in_a_process_that_has_imported_nothing(file, tmp_path):
    code = f"from tests.support import stored; print(stored.unpickled({str(file)!r})['rank'])"
    assert "SpectrumController(effective_rank=4.5)" in run_python("-c", code, cwd=tmp_path)


def test_a_new_pickle_names_one_public_class(fresh):
    for name in (*pickled.monitors(), *pickled.shapers(), *pickled.metrics(), "kernel"):
        named = {
            argument
            for code, argument, _ in pickletools.genops(pickle.dumps(fresh[name], 2))
            if code.name == "GLOBAL" and "lightning_fk" in argument
        }
        kind = type(fresh[name]).__name__
        assert named == ({f"lightning_fk {kind}"} if kind in fk.__all__ else set())


@pytest.mark.parametrize("name", ["plain", "rank", "kernel"])
def test_allowing_that_class_is_enough_for_a_safe_load(name, fresh):
    torch.save(fresh[name], file := io.BytesIO())
    with torch.serialization.safe_globals([type(fresh[name])]):
        again = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert type(again) is type(fresh[name])


def test_a_pickle_from_a_later_release_is_refused(fresh):
    state = fresh["plain"].__getstate__()
    state["lightning_fk"]["version"] = 2
    with pytest.raises(ValueError, match=r"format version 2.*Upgrade"):
        fk.FeatureKernelMonitor().__setstate__(state)


class Counting(fk.SpectrumController):
    def __init__(self, layers):
        super().__init__(effective_rank=3, layers=layers)
        self.counts = {"batches": 2}

    def state_dict(self):
        return super().state_dict() | self.counts

    def load_state_dict(self, state_dict):
        self.counts["batches"] = state_dict["batches"]
        super().load_state_dict(state_dict)


@pytest.mark.parametrize("given", [lambda names: names, dict.fromkeys, iter])
def test_a_subclass_with_state_and_any_container_of_layers(given):
    trained(Net(), callback := Counting(given(names := ["body"])))
    names.append("body.0")
    again = pickle.loads(pickle.dumps(callback))
    assert again.state_key == callback.state_key
    assert_same(again.state_dict(), callback.state_dict())
