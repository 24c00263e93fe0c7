"""How well each curve ranks runs: python -m benchmarks.curves"""

import argparse
import logging
from pathlib import Path

import torch
from scipy.stats import kendalltau

from benchmarks.curves import data, runs
from examples.fashion_mnist import DEBIAN_FOLDER

RUNS = {"supervised": (runs.supervised, 36), "self-supervised": (runs.self_supervised, 24)}


def table(outcomes: dict[str, list[runs.Outcome]]) -> str:
    """Kendall's τ between each curve's last value and the truth, for each data set."""
    lines = [f"| curve | {' | '.join(outcomes)} |", "| --- " * (len(outcomes) + 1) + "|"]
    for name in next(iter(outcomes.values()))[0].curves:
        taus = [
            kendalltau([run.curves[name] for run in found], [run.truth for run in found]).statistic
            for found in outcomes.values()
        ]
        lines.append(f"| {name} | {' | '.join(f'{tau:.2f}' for tau in taus)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=RUNS, help="one kind of run")
    parser.add_argument("--data", type=Path, default=DEBIAN_FOLDER)
    parser.add_argument("--epochs", type=int, default=25)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    sets = {"Fashion-MNIST": data.fashion_mnist(arguments.data), "digits": data.digits()}
    for train, count in [RUNS[arguments.only]] if arguments.only else RUNS.values():
        outcomes = {
            name: [train(rows, seed, arguments.epochs) for seed in range(count)]
            for name, rows in sets.items()
        }
        print(f"\n{count} {train.__name__} runs on each data set. {train.__doc__}\n")
        print(table(outcomes), end="\n\n")
        for name, found in outcomes.items():
            truths = [run.truth for run in found]
            print(f"{name}: the truth runs from {min(truths):.3f} to {max(truths):.3f}.")
            jumps = [f"{n} {max(run.jumps[n] for run in found):.3g}" for n in found[0].jumps]
            print(*["  Largest jumps:", ", ".join(jumps)] if jumps else [], flush=True)
            for run in filter(lambda run: run.findings, found):
                scores = "{:.2f} to {:.2f}".format(*run.first_and_last_score)
                print(f"  {run.settings}, linear probe {scores}:", *run.findings, sep="\n    ")


if __name__ == "__main__":
    main()
