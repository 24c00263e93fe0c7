"""reptrix, delve and stable-pretraining, which run in environments of their own."""

from collections.abc import Iterator
from statistics import median

from benchmarks.performance import processes
from benchmarks.performance.settings import Settings
from benchmarks.performance.table import Row, duration, faster_by
from benchmarks.performance.timing import ratios


def rows(settings: Settings) -> Iterator[Row]:
    return _rows("alternative_routes", settings.alternatives_python, "centred spectrum", settings)


def rankme_rows(settings: Settings) -> Iterator[Row]:
    return _rows("rankme_route", settings.rankme_python, "spectrum", settings)


def _rows(module: str, python: str, work: str, settings: Settings) -> Iterator[Row]:
    for width in settings.widths:
        outcome = processes.call(
            f"{module}.compare",
            *(settings.rows, width, settings.least_repeats, settings.seconds_per_comparison),
            python=python,
        )
        ours = outcome["our_seconds"]
        for other in outcome["others"]:
            yield faster_by(1).row(
                f"{work} of {settings.rows:,} × {width:,}",
                other["name"],
                ratios(other["seconds"], ours),
                f"{duration(median(ours))} against {duration(median(other['seconds']))}, with "
                f"torch {outcome['torch']}; relative errors: our eigenvalues "
                f"{outcome['our_error']:.0e}, its {other['errors']}",
            )
