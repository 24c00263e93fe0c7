"""reptrix and delve, which run in an environment of their own."""

from collections.abc import Iterator
from statistics import median

from benchmarks.performance import processes
from benchmarks.performance.settings import Settings
from benchmarks.performance.table import Row, duration, faster_by
from benchmarks.performance.timing import ratios


def rows(settings: Settings) -> Iterator[Row]:
    for width in settings.widths:
        outcome = processes.call(
            "alternative_routes.compare",
            *(settings.rows, width, settings.least_repeats, settings.seconds_per_comparison),
            python=settings.alternatives_python,
        )
        ours = outcome["our_seconds"]
        for other in outcome["others"]:
            yield faster_by(1).row(
                f"centred spectrum of {settings.rows:,} × {width:,}",
                other["name"],
                ratios(other["seconds"], ours),
                f"{duration(median(ours))} against {duration(median(other['seconds']))}, with "
                f"torch {outcome['torch']}; relative errors: our eigenvalues "
                f"{outcome['our_error']:.0e}, its {other['errors']}",
            )
