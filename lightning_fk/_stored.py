"""What users have stored: files of kernels, format versions, and the pickles of release 0.1.

Those pickles named private classes by their paths. The paths lead to stand-ins here, and the state
that they make up is turned into plain data.
"""

import sys
import uuid
import zipfile
from collections import namedtuple
from functools import partial
from importlib import import_module
from os import PathLike
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch.utils import _pytree as pytree

_TUPLES = {
    "Feedback": "moments task_gradient statistic_gradient limit",
    "Head": "weight bias",
    "HeadNorms": "per_output scalars eigenvalues energy",
    "Moments": "num_samples nonfinite_rows mean scatter",
    "Selection": "names functions spelled_out",
    "Snapshot": "step batches inputs_checksum features",
    "Sums": "num_samples nonfinite_rows mean triangle",
    "Target": "value is_cap",
}
_RECORDS = "Memory", "Reported", "Ridge", "Settings", "Watched"
_GRAM = "MercerDecomposition", "RidgeFit", "_Expansion", "mercer", "ridge_regression"
_MOVED = {"Source": ("._stats.decomposition", "Location")} | {n: ("._stats.gram", n) for n in _GRAM}
_MODULES = {
    "_callbacks": "controller monitor monitor_run recorder regularizer reporter",
    "_capture": "snapshot",
    "_math": "control gram head kernel moments norms penalties summaries sums",
}
_NOT_BY_DEFAULT = "stable_rank", "participation_ratio", "srank", "saturation", "power_law_"
_BAND = 512
# What `weight=None` meant up to release 0.2.
_DEFAULT_WEIGHTS = {
    "op_norm": 0.03,
    "trace": 0.03,
    "rkhs_norm": 0.001,
    "rademacher": 0.02,
    "capacity": 0.25,
    "isotropy": 0.3,
    "power_law": 0.1,
}


def register_old_modules() -> None:
    for folder, names in _MODULES.items():
        package = ModuleType(f"lightning_fk.{folder}")
        package.__path__ = []
        sys.modules[package.__name__] = package
        for name in names.split():
            module = ModuleType(f"lightning_fk.{folder}.{name}")
            vars(module)["__getattr__"] = partial(_stand_in, name)
            sys.modules[module.__name__] = module


def _stand_in(module: str, name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    if name in _TUPLES:
        return namedtuple(name, _TUPLES[name])
    if name in _RECORDS:
        return SimpleNamespace
    if module == "penalties" or name == "_call_users_penalty":
        return lambda: None  # A regularizer's label says which penalty it had.
    place, name = _MOVED.get(name, ("", name))
    return getattr(import_module(f"lightning_fk{place}"), name)


def kernel_state(old: dict[str, Any]) -> dict[str, Any]:
    sample, head, ridge, source = (old[f"_{n}"] for n in ("sample", "head", "ridge", "source"))
    return {name: _moments(old[f"_{name}"]) for name in ("sample", "holdout", "unit")} | {
        "version": 1,
        "width": len(sample.mean),
        "head": head and head._asdict(),
        "centered": old["centered"],
        "source": source and source.as_data(),
        "counts_holdout": old["_holdout"] is not None,
        **_ridge(ridge),
    }


def metric_state(old: dict[str, Any]) -> dict[str, Any]:
    state = dict(old)
    state["_warned"] = vars(state.pop("_warn"))["_topics"]
    if ridge := state.pop("_ridge", None):
        state["_ridges"] = ridge.absolute, ridge.relative
    if selection := state.pop("_selection", None):
        state["_chosen"] = _metrics(selection)
    return state


def callback_state(old: dict[str, Any]) -> dict[str, Any]:
    others = {name: value for name, value in old.items() if name not in ("_run", "_name")}
    ours = _monitor(others) if "_settings" in old else _shaper(others)
    ours["arguments"]["name"] = old["_name"]
    ours["warned"] = sorted(vars(ours.pop("warn"))["_topics"])
    return {"lightning_fk": ours | {"version": 1}, **others}


def regularizer_arguments(old: dict[str, Any]) -> dict[str, Any]:
    """Those that give a regularizer from a pickle of version 1 the strength that it had.

    How many modules its `layers` name is known only in a run, so its ratio cannot be multiplied.
    """
    arguments = {"grad_ratio": None, **old, "is_per_module": True}
    if arguments["weight"] is None and arguments["grad_ratio"] is None:
        penalty = arguments["penalty"]
        arguments["weight"] = _DEFAULT_WEIGHTS[penalty] if isinstance(penalty, str) else 1.0
    return arguments


def _monitor(old: dict[str, Any]) -> dict[str, Any]:
    settings, memory = old.pop("_settings"), old.pop("_memory")
    arguments, reported = dict(vars(settings.watched)), settings.reported
    arguments["transform"] = arguments.pop("transforms") or None
    arguments |= {n: vars(settings)[n] for n in ("probe", "probe_forward", "every_n_steps")}
    arguments |= {
        n: vars(reported)[n] for n in ("centered", "num_eigenvalues", "alerts", "figures")
    }
    arguments |= {"metrics": _metrics(reported.selection), **_ridge(reported.ridge)}
    if settings.drift_rows is not None:
        arguments |= {"drift": True, "max_drift_rows": settings.drift_rows}
    state = {}
    if start := memory.start:
        modules = [source.as_data() | {"features": rows} for source, rows in start.features.items()]
        state = start._asdict() | {"version": 1, "features": modules}
    latest = {name: kernel.__getstate__() for name, kernel in memory.latest.items()}
    return {"arguments": arguments, "warn": memory.warn, "state": state, "latest": latest}


def _shaper(old: dict[str, Any]) -> dict[str, Any]:
    names = "head", "layers", "centered", "mask", "max_rows", "max_width"
    arguments = {name: old.pop(f"_{name}") for name in names} | {"transform": None}
    label, modules = old.pop("_label"), {}
    if target := old.pop("_target", None):
        arguments |= {"effective_rank": None, "max_op_norm": None, label: target.value}
        modules = {name: _feedback(feedback) for name, feedback in old.pop("_feedback").items()}
        del old["_streaks"]
    else:
        formula, _ = old.pop("_formula"), old.pop("_uses_head")
        arguments |= {name: old.pop(f"_{name}") for name in ("weight", "warmup", "floor")}
        (arguments["penalty"],) = getattr(formula, "args", None) or [label]
        arguments["alpha"] = getattr(formula, "keywords", {}).get("alpha")
    return {"arguments": arguments, "warn": old.pop("_warn"), "modules": modules}


def _feedback(old: Any) -> dict[str, Any]:
    data, (count, _, mean, scatter) = old._asdict(), old.moments
    del data["moments"]
    return {"rows": float(count), "mean": mean, "scatter": scatter, **data}


def _metrics(selection: Any) -> list[Any]:
    """The `metrics=` that gave `selection`."""
    implied = set(selection.names) - selection.spelled_out
    had_all = any(name.startswith(_NOT_BY_DEFAULT) for name in implied)
    group = ["all" if had_all else "default"] if implied else []
    return [*group, *sorted(selection.spelled_out), selection.functions]


def _ridge(old: Any) -> dict[str, Any]:
    return {"ridge": old.absolute, "relative_ridge": old.relative}


def _moments(sums: Any) -> dict[str, Any] | None:
    """The scatter was packed as bands of 512 rows, each up to the end of its diagonal square."""
    if sums is None or not (width := len(sums.mean)):
        return None
    data, scatter = sums._asdict(), sums.mean.new_empty(width, width)
    rest = data.pop("triangle")
    for start in range(0, width, _BAND):
        stop = min(start + _BAND, width)
        band, rest = torch.tensor_split(rest, [(stop - start) * stop])
        scatter[start:stop, :stop] = band.view(-1, stop)
        scatter[:start, start:stop] = scatter[start:stop, :start].T
    return {**data, "scatter": scatter}


_KIND = "lightning_fk.FeatureKernel"
KERNEL_VERSION = 1


def write_kernel(path: str | PathLike[str], content: dict[str, Any]) -> None:
    write_whole(path, {"kind": _KIND, "version": KERNEL_VERSION, **content})


def write_whole(path: str | PathLike[str], content: dict[str, Any]) -> None:
    """Write `content` from the CPU. An existing file is replaced only once the new one is whole."""
    content = pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, content)
    unfinished = Path(f"{path}.{uuid.uuid4().hex}.unfinished")  # All ranks may write at once.
    try:
        with unfinished.open("wb") as file:
            torch.save(content, file)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def read_kernel(path: str | PathLike[str]) -> dict[str, Any]:
    with Path(path).open("rb") as file:
        try:
            # torch writes checksums, but does not check them.
            if zipfile.ZipFile(file).testzip() is not None:
                raise ValueError("a checksum is wrong")
            file.seek(0)
            content = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:
            raise damaged(path, error) from error
    if not isinstance(content, dict) or content.get("kind") != _KIND:
        raise ValueError(f"{path} holds no FeatureKernel. Load a file that `save` wrote.")
    check_format_version(path, content.get("version"), KERNEL_VERSION)
    return content


def damaged(path: str | PathLike[str], error: Exception) -> ValueError:
    return ValueError(
        f"{path} is damaged, or is not a saved FeatureKernel ({type(error).__name__}). "
        "Restore it from a copy, or compute the kernel again."
    )


def check_format_version(
    subject: object, found: object, expected: int, *, callback: str | None = None
) -> None:
    """Raise unless `found` is the version `expected` or an earlier one.

    `callback` says what to rename, if a callback can do without this state.
    """
    if found not in range(1, expected + 1):
        way_out = f", or give the {callback} another `name=` to start it afresh" if callback else ""
        raise ValueError(
            f"{subject} has format version {found!r}, but this release reads version {expected}. "
            f"Upgrade lightning_fk{way_out}."
        )
