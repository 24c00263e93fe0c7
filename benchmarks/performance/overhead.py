"""The time that the monitor adds to training, measured in two ways."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from statistics import median
from typing import NamedTuple

from torch.utils.data import DataLoader

import lightning_fk as fk
from benchmarks.performance import first_step
from benchmarks.performance.own_work import Stopwatch, is_per_batch, metered
from benchmarks.performance.table import Row, added_at_most, duration
from benchmarks.performance.timing import clock_for, in_turns, ratios
from benchmarks.performance.training import Workload, seconds_to_fit


class OwnWork(NamedTuple):
    """Seconds in one run."""

    in_batches: float
    in_reports: float
    at_start_and_end: float
    all_else: float

    @property
    def total(self) -> float:
        return self.in_batches + self.in_reports + self.at_start_and_end


def own_work(workload: Workload, figures: bool = True) -> OwnWork:
    monitor = fk.FeatureKernelMonitor(figures=figures)
    stopwatch = Stopwatch(clock_for(workload.device))
    whole = seconds_to_fit(workload, *metered(monitor, stopwatch))
    if set(monitor.latest) != {"train", "val"}:
        raise RuntimeError(f"The monitor reported {list(monitor.latest)}, not train and val.")

    seconds = stopwatch.seconds
    total = sum(seconds.values())
    in_batches = sum(seconds[hook] for hook in seconds if is_per_batch(hook))
    in_reports = sum(seconds[hook] for hook in seconds if hook.endswith("epoch_end"))
    return OwnWork(in_batches, in_reports, total - in_batches - in_reports, whole - total)


def split_up(work: OwnWork, workload: Workload) -> str:
    batches = len(workload.train) + len(workload.val)
    return (
        f"{duration(work.in_batches / batches)} a batch, {duration(work.in_reports / 2)} for each "
        f"of 2 reports with any pictures, and {duration(work.at_start_and_end)} at start and end"
    )


def own_work_row(workload: Workload, target: float, figures: bool = True) -> Row:
    """For a difference that the noise between two runs would hide."""
    work = own_work(workload, figures)
    return added_at_most(target).row(
        f"{'default monitor' if figures else 'monitor without figures'}, {workload.name}",
        "the rest of the same run",
        [work.total / work.all_else],
        f"{duration(work.total)} beside {duration(work.all_else)}, in {workload.epoch}: "
        + split_up(work, workload),
    )


def end_to_end_row(workload: Workload, target: float, pairs: int) -> Row:
    def with_monitor() -> float:
        return seconds_to_fit(workload, fk.FeatureKernelMonitor())

    seconds = in_turns({"with": with_monitor, "without": lambda: seconds_to_fit(workload)}, pairs)
    return added_at_most(target).row(
        f"default monitor, {workload.name}",
        "no callback, end to end",
        [ratio - 1 for ratio in ratios(seconds["with"], seconds["without"])],
        f"{duration(median(seconds['with']))} against {duration(median(seconds['without']))}, "
        f"for {workload.epoch}",
    )


def warm_up(workload: Workload, figures: bool = True) -> None:
    """Pay for lazy imports and the loading of kernels, which only the first run would meet."""

    def shortened(loader: DataLoader) -> DataLoader:
        return DataLoader(list(islice(loader, 3)), batch_size=None)

    short = replace(workload, train=shortened(workload.train), val=shortened(workload.val))
    seconds_to_fit(short, fk.FeatureKernelMonitor(figures=figures))


def accelerator_rows(workload: Workload, pairs: int) -> Iterator[Row]:
    """Timing a hook means waiting for the device, which hides any stall that the hook would cause.

    Whole runs show those.
    """
    warm_up(workload)
    yield own_work_row(workload, 0.01)
    yield end_to_end_row(workload, 0.01, pairs)
    yield first_step.accelerator_row(workload)
