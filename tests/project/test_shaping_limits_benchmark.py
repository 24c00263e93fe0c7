"""The benchmark of shaping's limits runs. Its figures are not tested."""

from benchmarks.performance import processes, shaping_limits
from benchmarks.performance.settings import SMALL


def test_both_rows_are_measured(monkeypatch):
    monkeypatch.setattr(processes, "call_for_memory", processes.call_here)
    controller, memory = shaping_limits.rows(SMALL)
    assert controller.target == "at most 0.2×"
    assert "2 × 8 × 16 × 16 maps" in memory.work
