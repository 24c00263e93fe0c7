"""Which module may import and read what, and what `import lightning_fk` loads."""

import ast
import re
import sys

import pytest

import lightning_fk as fk
from tests.support.processes import ROOT, run_python

PACKAGE = ROOT / "lightning_fk"
LIGHTNING, HUGGING_FACE = {"pytorch_lightning", "lightning"}, {"transformers", "accelerate"}
LEAVES = {"_arguments", "_figures", "_messages", "_ranks", "_stored", "_torch"}
STATS = LEAVES | {"_stats"}
FEATURES = STATS | {"_features"}
PROBE = FEATURES | {"_probe"}
CORE = PROBE | {"_output", "_diagnosis", "_tracking", "_shaping"}
# For each part of the package, the parts and the libraries beyond torch and NumPy that it may use.
MAY_IMPORT = {
    "__init__": CORE | {"_analysis", "_metrics", "_lightning"},
    "_lightning": CORE | LIGHTNING,
    "huggingface": CORE | HUGGING_FACE | {"_huggingface"},
    "_huggingface": CORE | HUGGING_FACE,
    "_tracking": PROBE | {"_output", "_diagnosis"},
    "_diagnosis": FEATURES | {"_output"},
    "_output": STATS | {"matplotlib", "pandas", "tensorboard"},
    "_shaping": PROBE | {"_output", "_diagnosis"},
    "_analysis": PROBE | {"_output", "_tracking", "pandas", "tqdm"},
    "_metrics": STATS | {"torchmetrics"},
    "_probe": FEATURES,
    "_features": STATS,
    "_stats": LEAVES,
    "analysis": {"_analysis"},
    "guarantees": STATS,
    "kernels": STATS,
    "penalties": STATS | {"_shaping"},
    **{leaf: set() for leaf in LEAVES},
    "_figures": {"matplotlib"},
    "_ranks": {"_torch"},
}
MAY_IMPORT["__init__"] |= {"analysis", "guarantees", "kernels", "penalties"}
TREES = {path: ast.parse(path.read_text(encoding="utf-8")) for path in PACKAGE.rglob("*.py")}
each_file = pytest.mark.parametrize(
    "path", sorted(TREES), ids=lambda p: str(p.relative_to(PACKAGE))
)


def imports(tree):
    """The dotted name of all that is imported, also inside functions."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@each_file
def test_imports_run_down(path):
    part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
    used = {name.removeprefix("lightning_fk.").split(".")[0] for name in imports(TREES[path])}
    assert used - {part, "torch", "numpy", *sys.stdlib_module_names} <= MAY_IMPORT[part]


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_members(tree):
    """The underscore names that a module defines or assigns to."""
    found = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found.add(node.name)
        elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            found.add(getattr(node, "attr", None) or node.id)
    return set(filter(is_private, found))


def foreign_reads(tree, ours):
    """Reads of another module's members. An object's own, inherited ones too, are not that."""
    reads = {
        node.attr
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "super()")
    }
    reads |= {name.split(".")[-1] for name in imports(tree) if name.startswith("lightning_fk.")}
    return reads & ours - private_members(tree)


# These are torchmetrics' own, which our Metrics override.
OURS = set().union(*map(private_members, TREES.values())) - {"_copy_state_dict"}


@each_file
def test_no_module_reads_anothers_underscore_members(path):
    assert not foreign_reads(TREES[path], OURS)


def test_that_check_can_fail():
    code = "from lightning_fk._stats.blas import _STRIP\nkernel._decomposition"
    assert foreign_reads(ast.parse(code), OURS) == {"_STRIP", "_decomposition"}


def imported_tests(tree):
    return {name for name in imports(tree) if re.match(r"tests\..*\b(test_|conftest)", name)}


def test_no_file_of_the_tests_imports_a_test_file():
    """What two files share belongs in tests/support."""
    for path in (ROOT / "tests").rglob("*.py"):
        assert not imported_tests(ast.parse(path.read_text(encoding="utf-8"))), path
    code = "from tests.stats import test_sums\nfrom tests.stats.test_norms import X"
    assert len(imported_tests(ast.parse(code))) == 2


LAZILY = """
import sys
import lightning_fk as fk

def loaded():
    return {"pytorch_lightning", "lightning", "transformers", "torchmetrics"} & sys.modules.keys()

assert set(fk.__all__) <= set(dir(fk))
fk.feature_kernel, fk.penalties, fk.analysis
assert not loaded(), loaded()
fk.FeatureKernelMonitor
assert {"pytorch_lightning", "lightning"} <= loaded()
"""


@pytest.mark.slow
def test_no_framework_is_loaded_until_it_is_asked_for(tmp_path):
    run_python("-c", LAZILY, cwd=tmp_path)


def test_every_public_name_is_there_for_programs_and_for_type_checkers():
    everything = {}
    exec("from lightning_fk import *", everything)
    assert everything.keys() - {"__builtins__"} == set(fk.__all__)
    assert set(fk.__all__) <= {
        name.split(".")[-1] for name in imports(TREES[PACKAGE / "__init__.py"])
    }
    with pytest.raises(AttributeError, match="no attribute 'Monitor'"):
        fk.Monitor  # noqa: B018


BY_NAME = """
from pytorch_lightning.demos.boring_classes import BoringModel
arguments = ["--trainer.callbacks+={name}", "--trainer.callbacks.centered=true"]
cli = LightningCLI(BoringModel, args=arguments, run=False)
print([type(callback).__name__ for callback in cli.trainer.callbacks])
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("order", "name"),
    [(1, "lightning_fk.FeatureKernelMonitor"), (-1, "FeatureKernelMonitor")],
    ids=["by its full name", "by its bare name if the CLI is imported first"],
)
def test_lightning_cli_finds_a_callback(order, name, tmp_path):
    first = ["import lightning_fk", "from pytorch_lightning.cli import LightningCLI"][::order]
    script = "\n".join([*first, BY_NAME.format(name=name)])
    assert "FeatureKernelMonitor" in run_python("-c", script, cwd=tmp_path)


def test_the_package_installs_no_import_finder():
    assert not [x for x in sys.meta_path if type(x).__module__.startswith("lightning_fk")]


FITTING = """
import lightning_fk as fk
from tests.support.models import Net, fit
print(fit(Net(), fk.FeatureKernelMonitor()).callback_metrics["fk_val/num_samples"])
"""


@pytest.mark.slow
@pytest.mark.parametrize("file", ["lightning.py", "lightning/__init__.py"])
def test_a_users_own_package_called_lightning(file, tmp_path):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("strikes = 2")
    assert "tensor(13." in run_python("-c", FITTING, cwd=tmp_path)
