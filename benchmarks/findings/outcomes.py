"""Perform one run, and gather its scores and findings."""

import io
import logging
import pickle
import time
import traceback
import warnings
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

import pytorch_lightning as pl
import torch
import transformers

from benchmarks.findings.data import Data, Rows
from benchmarks.findings.halves import runs
from benchmarks.findings.training import LOOPS

FIELDS = "kind", "module", "step", "message", "cause"  # of a finding's tuple


class Outcome(NamedTuple):
    name: str
    family: str
    expected: str | None
    loop: str
    planted_at: int | None
    score: float  # on the validation rows
    start_score: float
    train_score: float
    findings: list[tuple[Any, ...]]
    warnings: list[str]
    seconds: float

    @property
    def is_right(self) -> bool:
        return (self.findings[0][0] if self.findings else None) == self.expected

    def __str__(self) -> str:
        first = "{} in {} at {}".format(*self.findings[0]) if self.findings else "-"
        warned = sum(any(f[3][:40] in text for f in self.findings) for text in self.warnings)
        return (
            f"{self.name:38} {self.loop:11} {self.expected or 'healthy':12} {first:44} "
            f"{warned} warned, score {self.score:.3f} (start {self.start_score:.2f}, "
            f"training {self.train_score:.2f}), {self.seconds:.1f} s"
        )


def perform(name: str, half: str, monitored: bool, folder: Path | None) -> Outcome | str:
    """Returns a line of text if the run raises."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # A broken run can otherwise be many times slower.
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    try:
        outcome, watcher = _train(name, half, monitored)
        if folder:
            history = watcher.history.to_dataframe() if monitored else None
            saved = pickle.dumps(outcome._asdict() | {"history": history})
            (folder / f"{name.replace('/', '.')}.pkl").write_bytes(saved)
    except Exception:
        return f"{name:38} ERROR\n{traceback.format_exc(-2)}"
    return outcome


def _train(name: str, half: str, monitored: bool) -> tuple[Outcome, Any]:
    recipe, family, expected, seed, loop = runs(half)[name]

    def score(rows: Rows) -> float:
        with torch.no_grad(), torch.random.fork_rng([]):
            torch.manual_seed(0)
            return recipe.score(model.eval(), rows)

    with warnings.catch_warnings(record=True) as caught, redirect_stdout(io.StringIO()):
        warnings.simplefilter("always")
        pl.seed_everything(seed, verbose=False)
        model = recipe.model()
        train, val = recipe.edit_data(recipe.data())
        data = Data(train.take(slice(recipe.rows)), val)
        recipe.edit_model(model)
        start, began = score(val), time.perf_counter()
        watcher = LOOPS[loop](recipe, model.train(), data, monitored)
        seconds = time.perf_counter() - began
        scores = score(val), start, score(data.train.take(slice(len(val.labels))))
    found = [tuple(getattr(f, n) for n in FIELDS) for f in watcher.findings] if monitored else []
    given = [text for w in caught if (text := str(w.message)).startswith("lightning_fk")]
    facts = name, family, expected, loop, recipe.planted_at
    return Outcome(*facts, *scores, found, given, seconds), watcher
