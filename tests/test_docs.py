"""The docs' code runs, and what they say of names is so."""

import doctest
import inspect
import re

import pytest
import torch

import lightning_fk as fk
from tests.models import PROBE, TRAIN, VAL, Net, fit, loader
from tests.processes import ROOT

PYTHON_BLOCK = re.compile(r"```python\n(.*?)```", re.DOTALL)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def read(path):
    return path.read_text(encoding="utf-8")


def section(page, heading):
    return read(ROOT / "docs" / page).split(f"\n## {heading}\n")[1].split("\n## ")[0]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if PYTHON_BLOCK.search(read(page))], ids=lambda page: page.name
)
def test_the_code_runs(page):
    given = {
        "model": Net(),
        "train_loader": loader(TRAIN),
        "val_loader": loader(VAL),
        "probe_loader": loader(PROBE),
    }
    for block in PYTHON_BLOCK.findall(read(page)):
        exec(block, given)
    assert given["fk"] is fk


def test_every_logged_name_is_explained():
    monitor = fk.FeatureKernelMonitor(
        probe=loader(PROBE), metrics=["all", "knn_accuracy"], drift=True, num_eigenvalues=2
    )
    logged = {key.split("/")[-1] for key in fit(Net(), monitor).callback_metrics}
    first_cells = re.findall(r"^\| (`.*?) \|", read(ROOT / "docs/curves.md"), re.MULTILINE)
    explained = set(re.findall(r"`(?!fk_)(\w+)`", " ".join(first_cells)))
    assert explained == logged | {"spectrum", "linear_probe_r2", "lidar", "class_table"}


@pytest.mark.parametrize(
    ("callback", "page", "heading"),
    [
        (fk.FeatureKernelMonitor, "monitor.md", "Arguments"),
    ],
)
def test_every_argument_is_listed_with_its_default(callback, page, heading):
    rows = re.findall(r"^\| `(\w+)` \| `(.*?)` \|", section(page, heading), re.MULTILINE)
    parameters = inspect.signature(callback).parameters.values()
    assert {name: eval(default) for name, default in rows} == {
        p.name: p.default for p in parameters
    }


def test_every_penalty_is_listed_with_its_default_weight():
    table = section("shaping.md", "The penalties")
    rows = dict(re.findall(r"^\| `(\w+)` \| .*? \| ([\d.]+) \|", table, re.MULTILINE))
    assert {*rows, "second_moment"} == set(fk.penalties.__all__)
    for name, weight in rows.items():
        assert repr(fk.SpectralRegularizer(name)).endswith(f"weight={weight})")


@pytest.mark.parametrize(
    "module", [fk.analysis, fk.guarantees, fk.kernels], ids=lambda m: m.__name__
)
def test_every_tool_is_in_the_manual(module):
    assert not [
        name for name in module.__all__ if f"`{name}(" not in read(ROOT / "docs/analysis.md")
    ]


@pytest.mark.parametrize(
    "kind",
    [
        kind
        for module in (fk, fk.analysis)
        for kind in (getattr(module, name) for name in module.__all__)
        if isinstance(kind, type) and ">>>" in kind.__doc__
    ],
    ids=lambda kind: kind.__name__,
)
def test_the_example_of_a_class_runs(kind):
    """pytest passes over these, since they give a public module as their own."""
    names = {
        "torch": torch,
        **{name: getattr(fk, name) for name in fk.__all__},
        kind.__name__: kind,
    }
    example = doctest.DocTestParser().get_doctest(kind.__doc__, names, kind.__name__, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted
    assert not failed
