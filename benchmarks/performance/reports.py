"""A report with the head's norms, beside the one `eigvalsh` that its spectrum needs."""

import copy
from collections.abc import Iterator
from functools import partial
from statistics import median

import torch

import lightning_fk as fk
from benchmarks.performance.features import relu_features
from benchmarks.performance.settings import Settings
from benchmarks.performance.spectrum import EIGENSOLVERS
from benchmarks.performance.table import Row, at_most, duration
from benchmarks.performance.timing import in_turns, ratios, timed


def kernel_of(
    width: int, outputs: int, *, dead: int = 0, has_holdout: bool = False
) -> fk.FeatureKernel:
    features = relu_features(4 * width, width)
    features[:, torch.randperm(width)[:dead]] = 0
    sample, holdout = features.split(3 * width)
    head = {"weight": torch.randn(outputs, width), "bias": torch.randn(outputs)}
    return fk.FeatureKernel.from_features(sample, holdout=holdout if has_holdout else None, **head)


def seconds_to_report(kernel: fk.FeatureKernel) -> float:
    """On a copy, which has computed nothing yet."""
    return timed(copy.deepcopy(kernel).summary)[0]


def rows(settings: Settings) -> Iterator[Row]:
    width, many = settings.widths[-1], settings.outputs
    kernels = {
        "10 outputs": kernel_of(width, 10),
        f"{many:,} outputs": kernel_of(width, many),
        f"{many:,} outputs, a tenth of the units dead": kernel_of(width, many, dead=width // 10),
        "10 outputs, a holdout": kernel_of(width, 10, has_holdout=True),
        f"{many:,} outputs, a holdout": kernel_of(width, many, has_holdout=True),
    }
    moment = fk.penalties.second_moment(relu_features(3 * width, width)).numpy()
    measures = {name: lambda f=f: timed(partial(f, moment))[0] for name, f in EIGENSOLVERS.items()}
    measures |= {name: partial(seconds_to_report, kernel) for name, kernel in kernels.items()}
    seconds = in_turns(measures, settings.least_repeats, settings.seconds_per_comparison)
    floor = min((seconds[name] for name in EIGENSOLVERS), key=median)
    for name in kernels:
        yield at_most(3 if "holdout" in name else 1.6).row(
            f"spectrum and norms at d = {width:,}, {name}",
            "one `eigvalsh`",
            ratios(seconds[name], floor),
            f"{duration(median(seconds[name]))} against {duration(median(floor))}",
        )
