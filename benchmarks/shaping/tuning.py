"""Choose a setting on the validation set at seed 0, and report on the test set at seeds 1 to 3."""

import argparse
import functools
import json
import logging
import statistics
import time
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from pathlib import Path

import torch

from benchmarks.shaping.data import Data
from benchmarks.shaping.methods import Case, Method, Setting
from benchmarks.shaping.training import Figures

TUNING_SEED = 0
SEEDS = (1, 2, 3)
# The figures that say whether a run was warned of, by a phrase of the warning.
WARNINGS = {"died": "have died"}


@functools.cache
def read_data(folder: Path, is_digits: bool = False) -> Data:
    return Data.digits() if is_digits else Data.fashion_mnist(folder)


def prepare_worker() -> None:
    logging.disable(logging.INFO)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # Dead units would slow some methods down severalfold.


def run_once(
    options: argparse.Namespace, method: Method, case: Case, setting: Setting, seed: int
) -> Figures:
    """The figures of one run, from the file of `options.results` if that has them."""
    key = [method.scenario, case.name, method.name, setting, seed, options.length]
    lines = options.results.read_text().splitlines() if options.results else []
    if known := [run["figures"] for run in map(json.loads, lines) if run["key"] == key]:
        return known[0]
    data, start = read_data(options.data, case.is_on_digits), time.process_time()
    torch.manual_seed(seed)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        figures = method.run(data, options.length, **case.arguments, **setting)
    said = " ".join(str(warning.message) for warning in caught)
    figures |= {name: phrase in said for name, phrase in WARNINGS.items()}
    if options.results:
        run = {"key": key, "figures": figures, "seconds": round(time.process_time() - start, 1)}
        with options.results.open("a") as file:
            file.write(json.dumps(run) + "\n")
    return figures


def tune(
    pool: Executor, options: argparse.Namespace, method: Method, cases: Sequence[Case]
) -> Setting:
    """The one setting with the best mean validation score over `cases`. Prints each trial."""
    if len(method.settings) == 1:
        return method.settings[0]
    (knob,), scores = method.settings[0], {}

    def attempt(settings: list[Setting]) -> None:
        jobs = [
            [pool.submit(run_once, options, method, case, setting, TUNING_SEED) for case in cases]
            for setting in settings
        ]
        for setting, of_setting in zip(settings, jobs, strict=True):
            runs = [job.result() for job in of_setting]
            scores[setting[knob]] = statistics.mean(run["validation"] for run in runs)
            each = (f"{run['validation']:.1f}" + " (died)" * run["died"] for run in runs)
            print(f"    validation at {knob}={setting[knob]}: {', '.join(each)}", flush=True)

    attempt(method.settings)
    for _ in range(method.further_trials):
        attempt([{knob: next_value(scores)}])
    return {knob: max(scores, key=scores.get)}


def next_value(scores: dict[float, float]) -> float:
    """A step beyond the best value if it is at an end, else halfway to its better neighbour."""
    values, best = sorted(scores), max(scores, key=scores.get)
    index = values.index(best)
    neighbours = values[max(index - 1, 0) : index] + values[index + 1 : index + 2]
    other = max(neighbours, key=scores.get)
    value = best * best / other if len(neighbours) == 1 else (best * other) ** 0.5
    return float(f"{value:.2g}")


def report(
    pool: Executor, options: argparse.Namespace, method: Method, cases: Sequence[Case]
) -> None:
    print(f"  {method.name}", flush=True)
    shared = tune(pool, options, method, cases) if method.is_shared else None
    for case in cases:
        best = shared or tune(pool, options, method, [case])
        jobs = [pool.submit(run_once, options, method, case, best, seed) for seed in SEEDS]
        print(f"    {case.name} {best or ''}", *summary([job.result() for job in jobs]), sep="\n")


def summary(runs: list[Figures]) -> Iterator[str]:
    """A line for each figure: its mean and standard deviation, and each seed's value."""
    for name in runs[0]:
        values = [run[name] for run in runs]
        if name in WARNINGS:
            if any(values):
                yield f"      {name}: in {sum(values)} of {len(values)} runs"
            continue
        mean, spread = statistics.mean(values), statistics.stdev(values)
        digits = 1 if abs(mean) >= 1 else 3
        each = ", ".join(f"{value:.{digits + 1}f}" for value in values)
        yield f"      {name}: {mean:.{digits}f} ± {spread:.{digits}f}  ({each})"
