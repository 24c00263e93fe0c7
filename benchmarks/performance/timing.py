"""Time several routes to one result in turns, so that a drift in speed meets them all."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

Clock = Callable[[], float]


def clock_for(device: str) -> Clock:
    """A clock that first waits for all that has been queued on `device`."""

    def synchronised() -> float:
        torch.cuda.synchronize()
        return time.perf_counter()

    return synchronised if device == "cuda" else time.perf_counter


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def in_turns(
    measures: Mapping[str, Callable[[], float]], least_rounds: int, least_seconds: float = 0.0
) -> dict[str, list[float]]:
    """Take each measure once a round, in an order that is reversed from round to round."""
    samples: dict[str, list[float]] = {name: [] for name in measures}
    order, rounds, deadline = list(measures), 0, time.perf_counter() + least_seconds
    while rounds < least_rounds or time.perf_counter() < deadline:
        for name in order:
            samples[name].append(measures[name]())
        order.reverse()
        rounds += 1
    return samples


def race(
    routes: Mapping[str, Callable[[], Any]],
    least_rounds: int,
    least_seconds: float = 0.0,
    pause: float = 0.0,
) -> tuple[dict[str, list[float]], dict[str, Any]]:
    """The seconds that each route took in each round, and what it last returned."""
    results = {}

    def measure_of(name: str) -> Callable[[], float]:
        def measure() -> float:
            time.sleep(pause)
            seconds, results[name] = timed(routes[name])
            return seconds

        return measure

    measures = {name: measure_of(name) for name in routes}
    return in_turns(measures, least_rounds, least_seconds), results


def ratios(numerators: Sequence[float], denominators: Sequence[float]) -> list[float]:
    return [a / b for a, b in zip(numerators, denominators, strict=True)]
