"""Turn a failure on any rank into one warning, and into the same gap on all of them."""

from collections.abc import Callable
from typing import TypeVar

from lightning_fk._capture.host import Host
from lightning_fk._messages import Warner
from lightning_fk._stats.ranks import RankFailedError, Ranks
from lightning_fk._tracking.report import Report

T = TypeVar("T")


class ReadingError(RuntimeError):
    """Gives the error that spoilt a batch of the rows to be reported."""


class Guard:
    """Until training `is_under_way`, an error is more likely a wrong argument, and is raised."""

    def __init__(self, host: Host, warn: Warner) -> None:
        self.is_under_way = False
        self._host, self._warn = host, warn.only_if(host.ranks.is_first)

    def attempt(self, doing: str, work: Callable[[], T]) -> T | None:
        """The result of `work()` if it succeeds on every rank, and else None. All must call."""
        try:
            with self._host.all_or_none():
                if self.is_under_way and self._host.is_ending:
                    raise InterruptedError("the job was told to stop")
                return work()
        except Exception as error:
            if not self.is_under_way:
                raise
            is_second_hand = isinstance(error, RankFailedError | ReadingError)
            self._warn.of_failure(doing, str(error) if is_second_hand else repr(error))
            return None

    def agreed(self, report: Report, failures: dict[str, str]) -> Report:
        """`report`, less what any rank lacks. `failures` has the cause of each failed task."""
        for ranks in (self._host.ranks, self._host.ranks.peers):
            report, failures = self._agreed_among(ranks, report, failures)
        return report

    def _agreed_among(
        self, ranks: Ranks, report: Report, failures: dict[str, str]
    ) -> tuple[Report, dict[str, str]]:
        """The report, and the failures of all `ranks`."""
        of_all: dict[str, str] = {}
        (counts,) = ranks.gather(len(failures))
        for rank in [rank for rank, count in enumerate(counts) if count]:
            own = (
                failures,
                {at: set(report.scalars[at]) for at in report.scalars},
                [*report.kernels],
            )
            its_failures, names, layers = ranks.from_rank(rank, own)
            for doing, cause in its_failures.items():
                of_all.setdefault(doing, f"{cause} on rank {rank}" if rank else cause)
                self._warn.of_failure(doing, of_all[doing])
            scalars = {
                layer: {name: values[name] for name in values if name in names.get(layer, ())}
                for layer, values in report.scalars.items()
            }
            kernels = {layer: kernel for layer, kernel in report.kernels.items() if layer in layers}
            report = report._replace(scalars=scalars, kernels=kernels, has_gap=True)
        return report, of_all
