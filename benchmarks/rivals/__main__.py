"""Race the tools for trained models with their rivals, on one thread, and print Markdown tables."""

import argparse
from pathlib import Path

import torch
from threadpoolctl import threadpool_limits

from benchmarks.performance.machine import describe
from benchmarks.performance.processes import silence_lightning
from benchmarks.rivals import labels, layers, linear_probe

TABLES = {"linear-probe": linear_probe.table, "labels": labels.table, "layers": layers.table}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("tables", nargs="*", default=TABLES, help=f"any of {', '.join(TABLES)}")
parser.add_argument("--cache", type=Path, default=Path(".venv-rivals/features"))
arguments = parser.parse_args()

silence_lightning()
torch.set_num_threads(1)
with threadpool_limits(1):
    print(describe("cpu"))
    for name in arguments.tables:
        print()
        for line in TABLES[name](arguments.cache):
            print(line, flush=True)
