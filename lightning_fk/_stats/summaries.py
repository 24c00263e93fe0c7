"""The named scalars: which there are, and a user's choice among them."""

from __future__ import annotations

import difflib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

from lightning_fk._messages import Warner
from lightning_fk._stats.spectrum import SUMMARIES

OF_FEATURES = (*SUMMARIES, "saturation", "dead_units")
OF_HEAD = (
    "rkhs_norm",
    "rademacher",
    "norm_gap",
    "norm_residual",
    "norm_bound",
    "gram_op_norm",
    "head_outside_span",
)
OF_HOLDOUT = ("steady_gap", "steady_residual", "steady_bound")
OF_ROWS = ("effective_rows",)
OF_RECALLS = ("linear_probe_balanced_accuracy", "linear_probe_worst_recall")
OF_LINEAR_PROBE = ("linear_probe_accuracy", "linear_probe_r2", *OF_RECALLS)
OF_CLASSIFIERS = (*OF_LINEAR_PROBE, "knn_accuracy")
OF_CLASSES = ("nc1", "linear_probe_accuracy", *OF_RECALLS, "min_class_spread")
OF_LABELS = (
    "alignment",
    "nc1",
    *OF_LINEAR_PROBE,
    "min_class_spread",
    "knn_accuracy",
    "class_table",
)
OF_MONITOR = (*OF_FEATURES, *OF_ROWS, *OF_HEAD, *OF_HOLDOUT, *OF_LABELS, "lidar")

_ON_REQUEST = ("knn_accuracy", "lidar", "class_table")  # and not by "all"
_DEFAULT = (
    *("op_norm", "trace", "effective_rank", "rankme", "dead_units"),
    *(*OF_ROWS, *OF_HEAD, *OF_HOLDOUT, *OF_LABELS),
)
# The names of the first release. A user's function may have a later one, and then replaces ours.
_RESERVED = (*OF_FEATURES, *OF_HEAD, "alignment", "nc1", "linear_probe_accuracy", "linear_probe_r2")
_RANKS = (
    "effective_rank",
    "rankme",
    "stable_rank",
    "participation_ratio",
    "srank",
    "saturation",
    "power_law_alpha",
)
_ALWAYS_LOGGED = ("num_samples", "nonfinite_rows", "holdout_samples", "partial", "cka_to_start")
# A flat spectrum's effective rank reads low by about exp(−d/2n), which is 12% here.
_TRUSTED_ROWS_PER_FEATURE = 4

Function = Callable[..., Any]
Item = str | Function | Mapping[str, Function]
Metrics = Sequence[Item] | Item | None


class Selection(NamedTuple):
    names: tuple[str, ...]
    functions: dict[str, Function]  # of a FeatureKernel
    spelled_out: frozenset[str]  # the names that came neither by default nor by "all"

    @classmethod
    def of(cls, metrics: Metrics, available: Sequence[str]) -> Selection:
        """Names pick, and functions add. With no name, the default ones are kept."""
        is_one = isinstance(metrics, str) or not isinstance(metrics, Sequence)
        items: Any = [] if metrics is None else [metrics] if is_one else metrics
        usual = [name for name in available if name not in _ON_REQUEST]
        groups = {"default": [name for name in _DEFAULT if name in usual], "all": usual}
        words = [item for item in items if isinstance(item, str)]
        for word in words:
            _check_name(word, [*available, *groups])
        picked = {name for word in words or ["default"] for name in groups.get(word, [word])}
        functions = [pair for item in items if not isinstance(item, str) for pair in _named(item)]
        taken = Counter([*_RESERVED, *_ALWAYS_LOGGED])
        taken.update(name for name, _ in functions)
        for name, _ in functions:
            if taken[name] > 1 or name.removeprefix("eigenvalue_").isdigit():
                raise ValueError(
                    f"`metrics` has a function called {name!r}, but that name is taken. "
                    "Give it another, as in `{'my_name': function}`."
                )
        names = tuple(name for name in available if name in picked - dict(functions).keys())
        return cls(names, dict(functions), frozenset(words) - set(groups))

    def has_any(self, names: Sequence[str]) -> bool:
        return any(name in self.names for name in names)

    def call_functions(self, kernel: object) -> dict[str, float]:
        return {name: call(name, function, kernel) for name, function in self.functions.items()}

    def warn_of_few_rows(self, rows: int, width: int, where: str, warn: Warner) -> None:
        enough = _TRUSTED_ROWS_PER_FEATURE * width
        if 0 < rows < enough and self.has_any(_RANKS):
            warn(
                f"Too few rows to trust a rank: {where} has {rows:,} for {width:,} features, so "
                f"its ranks may read low. Use at least {enough:,} rows, or compare ranks only at "
                "the same `num_samples`.",
                topic="few rows",
            )


def call(name: str, function: Function, kernel: object) -> float:
    """The value of a user's function."""
    value: Any = function(kernel)
    if not isinstance(value, Real) and getattr(value, "shape", None) not in ((), (1,)):
        found = f"shape {tuple(value.shape)}" if hasattr(value, "shape") else type(value).__name__
        raise TypeError(f"{name!r} in `metrics` returned {found}. Return one number.")
    return float(value if isinstance(value, Real) else value.item())


def _check_name(name: str, known: list[str]) -> None:
    if name in known:
        return
    if name in (*OF_HEAD, *OF_LABELS):
        needs = "a kernel with a head" if name in OF_HEAD else "labels, which only the monitor has"
        raise ValueError(f"{name!r} needs {needs}. Here, `metrics` can name {known}.")
    if name in OF_HOLDOUT:
        raise ValueError(f"{name!r} needs a head and a holdout. Here, `metrics` can name {known}.")
    if name in OF_MONITOR:
        raise ValueError(f"Only the monitor has {name!r}. Here, `metrics` can name {known}.")
    if name in _ALWAYS_LOGGED:
        how = "`drift=True` logs it" if name == "cka_to_start" else "it is always logged"
        raise ValueError(f"{name!r} is not chosen by `metrics`: {how}. Leave it out of the list.")
    if "." in name:
        raise ValueError(f"Unknown name {name!r} in `metrics`. In YAML, write {{NAME: {name}}}.")
    near = [other for other in known if other.startswith(name)]
    near = near or difflib.get_close_matches(name, known, n=1)
    hint = f" Did you mean {' or '.join(map(repr, near))}?" if near else ""
    raise ValueError(f"Unknown name {name!r} in `metrics`.{hint} Use any of {known}.")


def _named(item: object) -> list[tuple[str, Function]]:
    pairs: Any = (
        item.items() if isinstance(item, Mapping) else [(getattr(item, "__name__", ""), item)]
    )
    for name, function in pairs:
        if not callable(function) or not isinstance(name, str) or name in ("", "<lambda>"):
            raise TypeError(
                "`metrics` takes names, named functions of a FeatureKernel, and dicts such as "
                f"`{{'my_name': lambda kernel: ...}}`, but got {item!r}."
            )
    return list(pairs)
