"""The memory that the monitor holds for one source of wide features, and its peak at a report."""

import gc
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

import lightning_fk as fk
from benchmarks.performance import memory, processes
from benchmarks.performance.settings import BATCH, Settings
from benchmarks.performance.table import Row, Target, duration, mebibytes
from benchmarks.performance.training import Workload, seconds_to_fit

# The count is of all resident memory, so buffers of rows add a fraction to a whole matrix.
ONE_MATRIX = Target("one matrix: under 1.5×", lambda matrices: matrices < 1.5, "{:.2f}", "×")
STATED = Target("stated", lambda matrices: None, "{:.2f}", "×")
# Enough rows to overflow a buffer, so that a new sum is begun after the report.
STEPS_AFTER_LAST_REPORT = 24


class Step(NamedTuple):
    """In bytes over what was resident before the monitor started."""

    held: int
    peak: int
    seconds: float


class RandomBatches(Dataset):
    def __init__(self, width: int, count: int) -> None:
        self._width, self._count = width, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return torch.randn(BATCH, self._width).relu(), torch.randint(10, (BATCH,))


class StepRecorder(pl.Callback):
    """Goes last, so that each step includes the monitor's hooks at its end."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        gc.collect()
        self._before = memory.resident()

    def on_train_batch_start(self, *_: Any) -> None:
        memory.reset_peak()
        self._start = time.perf_counter()

    def on_train_batch_end(self, *_: Any) -> None:
        held, peak = memory.resident() - self._before, memory.peak() - self._before
        self.steps.append(Step(held, peak, time.perf_counter() - self._start))


def steps_per_report(width: int) -> int:
    """More rows than dimensions, so that the matrix has full rank."""
    return max(width // BATCH + 8, STEPS_AFTER_LAST_REPORT + 1)


def monitored_steps(width: int, reports: int) -> list[Step]:
    interval = steps_per_report(width)
    batches = RandomBatches(width, reports * interval + STEPS_AFTER_LAST_REPORT)
    workload = Workload(
        "head", lambda: nn.Sequential(nn.Linear(width, 10)), DataLoader(batches, None)
    )
    monitor = fk.FeatureKernelMonitor(every_n_steps=interval, figures=False)
    recorder = StepRecorder()
    seconds_to_fit(workload, monitor, recorder)
    if monitor.history.curve("train", "num_samples")[1][0] != interval * BATCH:
        raise RuntimeError("The monitor did not report at the step that is taken for its report.")
    return recorder.steps


def warmed_up_steps(width: int, reports: int) -> list[Step]:
    """After a narrow run, so that lazy imports and libraries are not counted as matrices."""
    monitored_steps(min(width, 256), 1)
    return monitored_steps(width, reports)


def rows(settings: Settings) -> Iterator[Row]:
    if not memory.IS_MEASURABLE:
        yield memory.not_measured(f"memory at d = {settings.wide_width:,}")
        return
    width = settings.wide_width
    report, *later = _measure(width, reports=1)[steps_per_report(width) - 1 :]
    held, peak = max(step.held for step in later), max(step.peak for step in later)
    yield _row(ONE_MATRIX, "held for one source, just after a report", width, report.held)
    yield _row(
        ONE_MATRIX,
        "held for one source, while accumulating after a report",
        width,
        held,
        f"; {mebibytes(peak)} for a moment within a batch",
    )
    took = f"; the report took {duration(report.seconds)}"
    yield _row(STATED, "peak at the first report", width, report.peak, took)

    # A later report may overlap with the result before it. At full width it would take minutes.
    width = settings.widths[-1]
    interval = steps_per_report(width)
    first, second = _measure(width, reports=2)[interval - 1 :: interval]
    at_first = f"; {mebibytes(first.peak)} at the first"
    yield _row(STATED, "peak at the second report", width, second.peak, at_first)


def _measure(width: int, reports: int) -> list[Step]:
    steps = processes.call_for_memory("wide.warmed_up_steps", width, reports)
    return [Step(*step) for step in steps]


def _row(target: Target, work: str, width: int, size: int, remark: str = "") -> Row:
    matrix = 8 * width**2
    detail = f"{mebibytes(size)} against {mebibytes(matrix)}{remark}"
    return target.row(f"{work}, d = {width:,}", "one d×d float64 matrix", [size / matrix], detail)
