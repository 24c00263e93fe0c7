"""The table of curves, and a user's choice among them."""

from __future__ import annotations

import difflib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from enum import Flag, auto
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
from torch import Tensor

from lightning_fk._messages import few_rows
from lightning_fk._stats import spectrum

if TYPE_CHECKING:
    from lightning_fk._stats.decomposition import Decomposition


class Need(Flag):
    """What a curve is computed from."""

    FEATURES = auto()  # the moments of the rows, which every kernel has
    HEAD = auto()  # the head's weights
    HOLDOUT = auto()  # the head's weights and the moments of other rows
    ROW_ENERGY = auto()  # the length of each row
    MAGNITUDES = auto()  # the absolute value of each entry
    TRAINING = auto()  # the weights or the rows of the training batches
    VIEWS = auto()  # several views of each sample
    TARGETS = auto()  # classes or floats
    CLASSES = auto()
    FLOATS = auto()
    LINEAR_PROBE = auto()
    NEIGHBOURS = auto()  # the probe's own rows

    NORMS = HEAD | HOLDOUT
    LABELS = TARGETS | CLASSES | FLOATS
    CLASSIFIER = LINEAR_PROBE | NEIGHBOURS


class Curve(NamedTuple):
    """`group` is the first word of `metrics=` that picks it, where "all" includes "default".

    Only a curve of the features alone has a `function`. Any other is computed together with
    those that need the same sums.
    """

    needs: Need
    group: Literal["default", "all", "on request"]
    function: Callable[[Decomposition], Tensor] | None = None
    is_rank: bool = False  # whether it reads low on few rows


def _of_spectrum(function: Callable[[Tensor], Tensor]) -> Callable[[Decomposition], Tensor]:
    return lambda kernel: function(kernel.eigenvalues)


def _of_power_law(index: int) -> Callable[[Decomposition], Tensor]:
    return lambda kernel: spectrum.power_law_fit(kernel.eigenvalues)[index]


def _saturation(kernel: Decomposition) -> Tensor:
    return spectrum.saturation(kernel.centred_eigenvalues)


def _dead_units(kernel: Decomposition) -> Tensor:
    return spectrum.dead_units(kernel.moments.variances())


def _rank(group: Literal["default", "all"], function: Callable[[Decomposition], Tensor]) -> Curve:
    return Curve(Need.FEATURES, group, function, is_rank=True)


# By logged name, in the order of logging.
CURVES = {
    "op_norm": Curve(Need.FEATURES, "default", _of_spectrum(torch.max)),
    "trace": Curve(Need.FEATURES, "default", _of_spectrum(torch.sum)),
    "effective_rank": _rank("default", _of_spectrum(spectrum.effective_rank)),
    "rankme": _rank("default", _of_spectrum(spectrum.rankme)),
    "stable_rank": _rank("all", _of_spectrum(spectrum.stable_rank)),
    "participation_ratio": _rank("all", _of_spectrum(spectrum.participation_ratio)),
    "srank": _rank("all", _of_spectrum(spectrum.srank)),
    "power_law_alpha": _rank("all", _of_power_law(0)),
    "power_law_r2": Curve(Need.FEATURES, "all", _of_power_law(1)),
    "saturation": _rank("all", _saturation),
    "dead_units": Curve(Need.FEATURES, "default", _dead_units),
    "effective_rows": Curve(Need.ROW_ENERGY, "default"),
    "dormant_units": Curve(Need.MAGNITUDES, "on request"),
    "weight_change": Curve(Need.TRAINING, "default"),
    "feature_shift": Curve(Need.TRAINING, "default"),
    "rkhs_norm": Curve(Need.HEAD, "default"),
    "rademacher": Curve(Need.HEAD, "default"),
    "norm_gap": Curve(Need.HEAD, "default"),
    "norm_residual": Curve(Need.HEAD, "default"),
    "norm_bound": Curve(Need.HEAD, "default"),
    "gram_op_norm": Curve(Need.HEAD, "default"),
    "head_outside_span": Curve(Need.HEAD, "default"),
    "steady_gap": Curve(Need.HOLDOUT, "default"),
    "steady_residual": Curve(Need.HOLDOUT, "default"),
    "steady_bound": Curve(Need.HOLDOUT, "default"),
    "alignment": Curve(Need.TARGETS, "default"),
    "nc1": Curve(Need.CLASSES, "default"),
    "linear_probe_accuracy": Curve(Need.CLASSES | Need.LINEAR_PROBE, "default"),
    "linear_probe_r2": Curve(Need.FLOATS | Need.LINEAR_PROBE, "default"),
    "linear_probe_average_precision": Curve(Need.FLOATS | Need.LINEAR_PROBE, "default"),
    "linear_probe_balanced_accuracy": Curve(Need.CLASSES | Need.LINEAR_PROBE, "default"),
    "linear_probe_worst_recall": Curve(Need.CLASSES | Need.LINEAR_PROBE, "default"),
    "min_class_spread": Curve(Need.CLASSES, "default"),
    "knn_accuracy": Curve(Need.CLASSES | Need.NEIGHBOURS, "on request"),
    "class_table": Curve(Need.CLASSES, "on request"),
    "lidar": Curve(Need.VIEWS, "on request"),
}
_ALWAYS_LOGGED = ("num_samples", "nonfinite_rows", "holdout_samples", "partial", "cka_to_start")
# A flat spectrum's effective rank reads low by about exp(−d/2n), which is 12% here.

Function = Callable[..., Any]
Item = str | Function | Mapping[str, Function]
Metrics = Sequence[Item] | Item | None


def curves_that_need(needs: Need) -> tuple[str, ...]:
    """The names of the curves that need any of `needs`."""
    return tuple(name for name, curve in CURVES.items() if curve.needs & needs)


class Selection(NamedTuple):
    names: tuple[str, ...]
    functions: dict[str, Function]  # of a FeatureKernel
    spelled_out: frozenset[str]  # the names that came neither by default nor by "all"

    @classmethod
    def of(cls, metrics: Metrics, available: Sequence[str]) -> Selection:
        """Names pick, and functions add. With no name, the default ones are kept."""
        is_one = isinstance(metrics, str) or not isinstance(metrics, Sequence)
        items: Any = [] if metrics is None else [metrics] if is_one else metrics
        groups = {
            "default": [name for name in available if CURVES[name].group == "default"],
            "all": [name for name in available if CURVES[name].group != "on request"],
        }
        words = [item for item in items if isinstance(item, str)]
        for word in words:
            _check_name(word, [*available, *groups])
        picked = {name for word in words or ["default"] for name in groups.get(word, [word])}
        functions = [pair for item in items if not isinstance(item, str) for pair in _named(item)]
        taken = Counter([*picked, *_ALWAYS_LOGGED])
        taken.update(name for name, _ in functions)
        for name, _ in functions:
            if taken[name] > 1 or name.removeprefix("eigenvalue_").isdigit():
                raise ValueError(
                    f"`metrics` has a function called {name!r}, but that name is taken. "
                    "Give it another, as in `{'my_name': function}`."
                )
        names = tuple(name for name in available if name in picked)
        return cls(names, dict(functions), frozenset(words) - set(groups))

    def needs(self, needs: Need) -> bool:
        """Whether a chosen curve needs any of `needs`."""
        return any(CURVES[name].needs & needs for name in self.names)

    def asked_for(self, needs: Need) -> list[str]:
        """The curves that the user spelled out and that need any of `needs`."""
        return sorted(name for name in self.spelled_out if CURVES[name].needs & needs)

    def call_functions(self, kernel: object) -> dict[str, float]:
        return {name: call(name, function, kernel) for name, function in self.functions.items()}

    def warn_of_few_rows(
        self, rows: int, width: int, where: str, warn: Callable[..., None]
    ) -> None:
        if (text := few_rows(rows, width, where)) and any(CURVES[x].is_rank for x in self.names):
            warn(f"Too few rows to trust a rank: {text}", topic="few rows")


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
    if name in CURVES:
        reasons = {
            Need.HEAD: f"{name!r} needs a kernel with a head",
            Need.HOLDOUT: f"{name!r} needs a head and a holdout",
            Need.LABELS: f"{name!r} needs labels, which only the monitor has",
        }
        lacking = (reason for needs, reason in reasons.items() if CURVES[name].needs & needs)
        reason = next(lacking, f"Only the monitor has {name!r}")
        raise ValueError(f"{reason}. Here, `metrics` can name {known}.")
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
