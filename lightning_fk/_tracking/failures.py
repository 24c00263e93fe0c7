"""A failure as data, which can travel between ranks and ends as one warning and a gap."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch

from lightning_fk._ranks import RankFailedError, Ranks

K = TypeVar("K")
T = TypeVar("T")


class Failure(NamedTuple):
    doing: str  # such as "Computing fk_val"
    cause: str


class EarlierError(RuntimeError):
    """Raises the cause of a Failure again, in work that depends on what failed."""

    def __repr__(self) -> str:
        return str(self)


def attempt(doing: str, work: Callable[[], T]) -> T | Failure:
    """The result of `work()`, or its error as data."""
    try:
        return work()
    except Exception as error:
        return Failure(doing, str(error) if isinstance(error, RankFailedError) else repr(error))


class Job(NamedTuple):
    """Costly work whose inputs every rank has. Its result must be small and on the CPU."""

    doing: str
    cost: float  # in any unit that the jobs share
    work: Callable[[], Any]


def shared_out(jobs: Mapping[K, Job], ranks: Ranks) -> dict[K, Any]:
    """Do each job on one rank, and give all ranks its result or its Failure. All must call."""
    if ranks.is_alone:
        return {key: attempt(job.doing, job.work) for key, job in jobs.items()}
    loads, own = [0.0] * ranks.size, {}
    for key, job in sorted(jobs.items(), key=lambda item: -item[1].cost):
        # The first rank is the last to get a job, since it also writes the logs.
        owner = min(reversed(range(ranks.size)), key=loads.__getitem__)
        loads[owner] += job.cost
        if owner == ranks.rank:
            own[key] = _with_rank(attempt(job.doing, job.work), owner)
    try:
        parts = ranks.gather_objects(own)
    except (MemoryError, torch.cuda.OutOfMemoryError) as error:  # It comes on all ranks alike.
        return {key: Failure(job.doing, repr(error)) for key, job in jobs.items()}
    return {key: outcome for part in parts for key, outcome in part.items()}


def failures_of_all(outcomes: Mapping[K, Any], ranks: Ranks) -> dict[K, Failure]:
    """The Failures among the `outcomes` of any rank or tensor-parallel peer. All must call."""
    failures = {key: outcome for key, outcome in outcomes.items() if isinstance(outcome, Failure)}
    for group in (ranks, ranks.peers):
        gathered, failures = group.gather_objects(failures), {}
        for rank, part in enumerate(gathered):
            for key, failure in part.items():
                failures.setdefault(key, _with_rank(failure, rank) if rank else failure)
    return failures


def _with_rank(outcome: Any, rank: int) -> Any:
    if isinstance(outcome, Failure):
        return outcome._replace(cause=f"{outcome.cause} on rank {rank}")
    return outcome
