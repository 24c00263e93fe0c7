"""Share costly work out among ranks that all hold its inputs, and give each all the results."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeVar

from lightning_fk._stats.ranks import RankFailedError, Ranks

K = TypeVar("K")


class Task(NamedTuple):
    cost: float  # in any unit that the tasks share
    run: Callable[[], Any]  # Its result must be small, picklable, and on the CPU.


def shared_out(tasks: Mapping[K, Task], ranks: Ranks) -> dict[K, Callable[[], Any]]:
    """For each task, a function that gives its result or raises its error. All must call."""
    results = {key: task.run for key, task in tasks.items()}
    if ranks.is_alone:
        return results
    loads, own = [0.0] * ranks.size, {}
    for key in sorted(tasks, key=lambda key: -tasks[key].cost):
        # The first rank is the last to get any, since it also writes the logs.
        owner = min(reversed(range(ranks.size)), key=loads.__getitem__)
        loads[owner] += tasks[key].cost
        if owner == ranks.rank:
            try:
                own[key] = tasks[key].run()
            except Exception as error:
                own[key] = RankFailedError(f"{error!r} on rank {owner}")
    for outcomes in ranks.gather_objects(own):
        results |= {key: partial(_result, outcome) for key, outcome in outcomes.items()}
    return results


def _result(outcome: object) -> object:
    if isinstance(outcome, RankFailedError):
        raise outcome
    return outcome
