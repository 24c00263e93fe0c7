"""What a release stored opens whole, and gives the values that the release itself gave."""

import pickle
from functools import cache

import pytest
import torch
from torch.testing import assert_close

from tests.support import reference, release_files
from tests.support.dense import cka
from tests.support.models import Net
from tests.support.processes import ROOT, run_python
from tests.support.release_files import READERS, values_of
from tests.support.stored import unpickled
from tests.support.three_ways import CAN_RESUME

FOLDERS = sorted(ROOT.glob("tests/formats/release-*"))
PICKLES = [
    pytest.param(folder, name, id=f"{folder.name}-{name}")
    for folder in FOLDERS
    for name in unpickled(folder / "pickles.pkl.gz")
]


@pytest.fixture(autouse=True)
def _with_the_estimates_of_the_release(request, monkeypatch):
    """0.1 and 0.2 had a fixed ridge and the plain CKA. With those, their files give the same."""
    case = getattr(request.node, "callspec", None)
    if case and case.params["folder"].name in ("release-0.1", "release-0.2"):
        monkeypatch.setattr("lightning_fk._stats.supervised._PLENTY_OF_ROWS", 0)
        monkeypatch.setattr("lightning_fk._probe.drift.linear_cka", cka)


@cache
def stored_values(folder):
    return torch.load(folder / "values.pt", weights_only=True)


def opened(folder, name):
    return pickle.loads(unpickled(folder / "pickles.pkl.gz")[name])


def assert_holds(found, stored, path=""):
    """A later release may give more names than were stored, but no fewer."""
    if isinstance(stored, dict):
        assert stored.keys() <= found.keys(), path
        for key, value in stored.items():
            assert_holds(found[key], value, f"{path}/{key}")
    elif isinstance(stored, list | tuple):
        assert len(found) == len(stored), path
        for pair in zip(found, stored, strict=True):
            assert_holds(*pair, path)
    elif isinstance(stored, str):
        assert found == stored, path
    else:
        assert_close(
            found, stored, rtol=1e-9, atol=1e-12, equal_nan=True, msg=f"{path}: {{}}".format
        )


@pytest.mark.parametrize(("folder", "name"), PICKLES)
def test_a_pickle_gives_its_values_also_when_stored_again(folder, name):
    thing = opened(folder, name)
    again = pickle.loads(pickle.dumps(thing))
    for one in (thing, again):
        assert_holds(values_of(one), stored_values(folder)[name])


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_results_are_of_the_present_classes_and_functions(folder):
    for name, made in release_files.results().items():
        assert type(opened(folder, name)) is type(made), name
    assert opened(folder, "functions").items() <= release_files.results()["functions"].items()


@pytest.mark.parametrize("name", READERS)
@pytest.mark.parametrize("folder", FOLDERS[1:], ids=lambda folder: folder.name)
def test_a_checkpoint_a_file_or_a_log_gives_its_values(folder, name):
    if name == "feature_kernel_fk.pt" and not CAN_RESUME:
        pytest.skip("transformers refuses to resume with this torch.")
    assert_holds(READERS[name](folder), stored_values(folder)[name])


def test_stored_spectra_are_those_of_the_n_by_n_formula():
    folder = ROOT / "tests/formats/release-0.2"
    truth = reference.spectrum(Net().body(release_files.X).detach(), centered=True)["eigenvalues"]
    assert opened(folder, "centred kernel").eigenvalues.tolist() == reference.close(truth)
    truth = reference.spectrum(release_files.X)["eigenvalues"]
    spectrum = opened(folder, "model with a metric").spectrum
    assert spectrum.compute().tolist() == reference.close(truth)


def test_the_comparison_can_fail():
    stored = {"a": [(1, 0.5)]}
    assert_holds(stored | {"b": 2}, stored)
    for found in ({}, {"a": []}, {"a": [(2, 0.5)]}, {"a": [(1, 0.5 + 1e-8)]}):
        with pytest.raises(AssertionError):
            assert_holds(found, stored)


IN_A_NEW_PROCESS = """
import pickle, sys
from tests.support.stored import unpickled
pickles = unpickled(sys.argv[1])
assert "lightning_fk" not in sys.modules
print([type(pickle.loads(stored)).__name__ for stored in pickles.values()])
"""


@pytest.mark.slow
@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_the_pickles_load_in_a_process_that_has_imported_nothing(folder, tmp_path):
    printed = run_python("-c", IN_A_NEW_PROCESS, folder / "pickles.pkl.gz", cwd=tmp_path)
    assert "'Importance', 'Extremes', 'Influence'" in printed
