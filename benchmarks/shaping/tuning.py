"""Choose a setting on the validation set at seed 0, and report on the test set at seeds 1 to 3."""

import argparse
import functools
import logging
import statistics
import warnings
from concurrent.futures import Executor
from typing import Any

import torch

from benchmarks.shaping.data import Data
from benchmarks.shaping.methods import Method
from benchmarks.shaping.scenarios import Figures

TUNING_SEED = 0
SEEDS = (1, 2, 3)
read_data = functools.cache(Data.read)


def prepare_worker() -> None:
    logging.disable(logging.INFO)
    torch.set_num_threads(1)


def run_once(options: argparse.Namespace, method: Method, setting: Any, seed: int) -> Figures:
    data = read_data(options.data)
    torch.manual_seed(seed)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        figures = method.run(data, options.length, **setting)
    return figures | {"died": any("have died" in str(warning.message) for warning in caught)}


def report(pool: Executor, options: argparse.Namespace, method: Method) -> None:
    best, lines = method.settings[0], []
    if len(method.settings) > 1:
        jobs = [pool.submit(run_once, options, method, s, TUNING_SEED) for s in method.settings]
        trials = [(s, job.result()) for s, job in zip(method.settings, jobs, strict=True)]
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
        if name != "validation" and (name != "died" or any(values)):
            spread = f"{statistics.mean(values):.1f} ± {statistics.stdev(values):.1f}"
            lines.append(f"{name}: {spread}  ({', '.join(f'{value:.2f}' for value in values)})")
    print(f"  {method.name} {best or ''}", *lines, sep="\n      ", flush=True)
