"""The CPU time of a report of many layers, on each of several ranks and for one that does all."""

import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist
from torch import nn

import lightning_fk as fk
from benchmarks.performance import processes
from benchmarks.performance.features import relu_features
from benchmarks.performance.settings import Settings
from benchmarks.performance.table import Row, at_most, duration
from benchmarks.performance.timing import ratios

LAYERS, RANKS = 8, 4


def seconds_to_report(batch: tuple[torch.Tensor, ...], *, is_alone: bool) -> float:
    """The default report, with labels. The time of the threads that communicate counts too."""
    model = nn.Sequential(*(nn.Tanh() for _ in range(LAYERS)))
    options = {"head": False, "layers": "*", "process_group": False if is_alone else None}
    with closing(fk.Tracker(model, **options)) as tracker:
        with tracker.watch("test", batch):
            model(batch[0])
        dist.barrier()
        start = time.process_time()
        tracker.report("test", step=0)
        return time.process_time() - start


def seconds_on_a_rank(
    rank: int, ranks: int, store: str, width: int, repeats: int
) -> list[list[float]]:
    """Pairs of times, shared and alone. All ranks work alone at once, so that the load is alike."""
    dist.init_process_group("gloo", store=dist.FileStore(store, ranks), rank=rank, world_size=ranks)
    try:
        batch = relu_features(width + 64, width), torch.randint(10, (width + 64,))
        return [
            [seconds_to_report(batch, is_alone=is_alone) for is_alone in (False, True)]
            for _ in range(repeats)
        ]
    finally:
        dist.destroy_process_group()


def rows(settings: Settings) -> Iterator[Row]:
    width = settings.widths[-1]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(RANKS) as pool:
        arguments = RANKS, str(Path(folder, "store")), width, settings.least_repeats
        on_ranks = pool.map(
            lambda rank: processes.call("ranks.seconds_on_a_rank", rank, *arguments), range(RANKS)
        )
        shared, alone = torch.tensor(list(on_ranks)).unbind(dim=2)
    busiest, usual = shared.amax(dim=0).tolist(), alone.mean(dim=0).tolist()
    yield at_most(0.35).row(
        f"CPU time of the busiest of {RANKS} ranks, for a report of {LAYERS} layers, d = {width:,}",
        "one rank that does all",
        ratios(busiest, usual),
        f"{duration(median(busiest))} against {duration(median(usual))}",
    )
