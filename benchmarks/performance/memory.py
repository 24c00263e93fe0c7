"""This process's resident memory, in bytes, as Linux counts it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.performance.table import Row

_STATUS, _CLEAR_REFS = Path("/proc/self/status"), Path("/proc/self/clear_refs")
IS_MEASURABLE = _CLEAR_REFS.exists()


def not_measured(work: str) -> Row:
    return Row(work, "", "", "not measured", None, "memory is read from Linux's /proc")


def resident() -> int:
    return _status("VmRSS")


def peak() -> int:
    """The most that was resident since `reset_peak`."""
    return _status("VmHWM")


def reset_peak() -> None:
    _CLEAR_REFS.write_text("5")


@contextmanager
def noting_rise(rises: list[int]) -> Iterator[None]:
    """Append to `rises` how far the peak within the block lay above its start."""
    reset_peak()
    start = resident()
    yield
    rises.append(peak() - start)


def _status(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+) kB", _STATUS.read_text())[0]) * 1024
