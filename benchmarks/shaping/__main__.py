"""Shaping beside its tuned rivals: python -m benchmarks.shaping"""

import argparse
import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from benchmarks.shaping.methods import CASES, METHODS
from benchmarks.shaping.tuning import prepare_worker, read_data, report
from examples.fashion_mnist import DEBIAN_FOLDER


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--data", type=Path, default=DEBIAN_FOLDER, help="default: %(default)s")
    parser.add_argument("--length", type=float, default=1.0, help="scales every run's length")
    parser.add_argument("--workers", type=int, default=min(8, os.cpu_count() or 1))
    parser.add_argument("--results", type=Path, help="a file that keeps each run, to go on from")
    options = parser.parse_args()
    if options.results:
        options.results.touch()
    read_data(options.data)  # If it is missing, say so once and not in every worker.
    os.environ["OMP_NUM_THREADS"] = "1"  # for scikit-learn in the workers
    with ProcessPoolExecutor(options.workers, get_context("spawn"), prepare_worker) as pool:
        for scenario in options.only:
            print(scenario, flush=True)
            for method in METHODS[scenario]:
                report(pool, options, method._replace(scenario=scenario), CASES[scenario])


if __name__ == "__main__":
    main()
