"""Each public name is in the reference, with its arguments, its result and an example."""

import doctest
import inspect
import re

import docstring_parser
import pytest
import torch

import lightning_fk as fk
from lightning_fk import huggingface
from scripts.pages import DOCS, read

MODULES = fk, fk.analysis, fk.guarantees, fk.kernels, fk.penalties, huggingface
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in MODULES
    for name in module.__all__
    if getattr(module, name) not in MODULES
}
WITH_PRIVATE_CONSTRUCTOR = fk.FeatureKernel, fk.History
METHODS = {
    f"{kind.__name__}.{name}": method
    for kind in (*WITH_PRIVATE_CONSTRUCTOR, fk.Tracker, fk.Shaper)
    for name, method in inspect.getmembers(kind, inspect.isroutine)
    if not name.startswith("_")
}


def parsed(thing):
    return docstring_parser.parse(thing.__doc__, docstring_parser.DocstringStyle.GOOGLE)


def own_arguments(thing):
    return {param.arg_name.lstrip("*") for param in parsed(thing).params}


def borrowed_arguments(thing):
    """Those that are described where the docstring says "arguments are those of `name`"."""
    names = re.findall(r"arguments are those of `(\w+)`", " ".join(thing.__doc__.split()))
    by_name = {name.rpartition(".")[2]: other for name, other in PUBLIC.items()}
    return {argument for name in names for argument in own_arguments(by_name[name])}


def test_every_public_name_is_on_a_page():
    text = "".join(map(read, DOCS.glob("reference/*.md")))
    shown = set(re.findall(r"^::: (\S+)$", text, re.MULTILINE))
    assert not [name for name in PUBLIC if not {name, name.rpartition(".")[0]} & shown]


@pytest.mark.parametrize("name", PUBLIC | METHODS)
def test_the_arguments_and_the_result_are_described(name):
    """LightningCLI's help uses this parser, which keeps only one section of each title.

    That is why the monitor's four groups are called Args, Arguments, Parameters and Params.
    """
    thing = (PUBLIC | METHODS)[name]
    signature = inspect.signature(thing)
    arguments = set() if thing in WITH_PRIVATE_CONSTRUCTOR else set(signature.parameters)
    own = own_arguments(thing)
    assert own <= arguments - {"self"} <= own | borrowed_arguments(thing)
    if inspect.isroutine(thing) and "None" not in str(signature.return_annotation):
        assert parsed(thing).returns


@pytest.mark.parametrize("name", PUBLIC)
def test_there_is_an_example(name):
    assert ">>>" in PUBLIC[name].__doc__


@pytest.mark.parametrize(
    "kind",
    [kind for kind in PUBLIC.values() if kind.__module__ in (fk.__name__, fk.analysis.__name__)],
    ids=lambda kind: kind.__name__,
)
def test_the_example_of_a_class_runs(kind):
    """pytest passes over these, since they give a public module as their own."""
    names = {"torch": torch, kind.__name__: kind}
    example = doctest.DocTestParser().get_doctest(kind.__doc__, names, kind.__name__, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted
    assert not failed
