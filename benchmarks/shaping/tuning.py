"""Choose a setting on the validation set at seed 0, and report on the test set at seeds 1 to 3."""

import argparse
import functools
import json
import logging
import statistics
import time
import warnings
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import torch

from benchmarks.shaping.data import Data
from benchmarks.shaping.methods import Method
from benchmarks.shaping.training import Figures

TUNING_SEED = 0
SEEDS = (1, 2, 3)
# The figures that say whether a run was warned of, by a phrase of the warning.
WARNINGS = {"died": "have died", "overwhelmed": "overwhelms the task"}


@functools.cache
def read_data(folder: Path, is_digits: bool = False) -> Data:
    return Data.digits() if is_digits else Data.fashion_mnist(folder)


def prepare_worker() -> None:
    logging.disable(logging.INFO)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # Dead units would slow some methods down severalfold.


def run_once(options: argparse.Namespace, method: Method, setting: Any, seed: int) -> Figures:
    """The figures of one run, from the file of `options.results` if that has them."""
    key = [method.scenario, method.name, setting, seed, options.length]
    lines = options.results.read_text().splitlines() if options.results else []
    if known := [run["figures"] for run in map(json.loads, lines) if run["key"] == key]:
        return known[0]
    data, start = read_data(options.data, method.is_on_digits), time.process_time()
    torch.manual_seed(seed)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        figures = method.run(data, options.length, **setting)
    said = " ".join(str(warning.message) for warning in caught)
    figures |= {name: phrase in said for name, phrase in WARNINGS.items()}
    if options.results:
        run = {"key": key, "figures": figures, "seconds": round(time.process_time() - start, 1)}
        with options.results.open("a") as file:
            file.write(json.dumps(run) + "\n")
    return figures


def tune(pool: Executor, options: argparse.Namespace, method: Method) -> list[tuple[Any, Figures]]:
    """Each setting that was tried, with its figures."""

    def tried(settings: list[Any]) -> list[tuple[Any, Figures]]:
        jobs = [pool.submit(run_once, options, method, s, TUNING_SEED) for s in settings]
        return [(setting, job.result()) for setting, job in zip(settings, jobs, strict=True)]

    trials = tried(method.settings)
    for _ in range(method.further_trials):
        (knob,) = method.settings[0]
        scores = {setting[knob]: figures["validation"] for setting, figures in trials}
        trials += tried([{knob: next_value(scores)}])
    return sorted(trials, key=lambda trial: list(trial[0].values()))


def next_value(scores: dict[float, float]) -> float:
    """A step beyond the best value if that is at an end, or else halfway to its better neighbour."""
    values, best = sorted(scores), max(scores, key=scores.get)
    index = values.index(best)
    neighbours = values[max(index - 1, 0) : index] + values[index + 1 : index + 2]
    other = max(neighbours, key=scores.get)
    value = best * best / other if len(neighbours) == 1 else (best * other) ** 0.5
    return float(f"{value:.2g}")


def report(pool: Executor, options: argparse.Namespace, method: Method) -> None:
    best, lines = method.settings[0], []
    if len(method.settings) > 1:
        trials = tune(pool, options, method)
        best, _ = max(trials, key=lambda trial: trial[1]["validation"])
        curve = (
            f"{'/'.join(map(str, setting.values()))}: {figures['validation']:.1f}"
            + " (died)" * figures["died"]
            for setting, figures in trials
        )
        lines.append(f"validation by {'/'.join(best)}: {', '.join(curve)}")

    jobs = [pool.submit(run_once, options, method, best, seed) for seed in SEEDS]
    runs = [job.result() for job in jobs]
    for name in runs[0]:
        values = [run[name] for run in runs]
        if name != "validation" and (name not in WARNINGS or any(values)):
            mean, spread = statistics.mean(values), statistics.stdev(values)
            digits = 1 if abs(mean) >= 1 else 3
            each = ", ".join(f"{value:.{digits + 1}f}" for value in values)
            lines.append(f"{name}: {mean:.{digits}f} ± {spread:.{digits}f}  ({each})")
    print(f"  {method.name} {best or ''}", *lines, sep="\n      ", flush=True)
