"""stable-pretraining's RankMe callback and lightning_fk on the same features.

Its hooks are called in Lightning's order, but with no loop around them, whose time is not its own.
Its queue holds all rows, and the reference is RankMe by a float64 SVD, with no added ε.
"""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import lightning.pytorch as pl
import torch
from stable_pretraining.callbacks import RankMe
from torch import Tensor, nn

from benchmarks.performance.features import (
    checked_error,
    our_spectrum,
    relative_error,
    relu_features,
)
from benchmarks.performance.settings import BATCH
from benchmarks.performance.timing import race


class Listener(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.callbacks_modules = nn.ModuleDict()
        self.logged: dict[str, float] = {}

    def log(self, name: str, value: float, **_: Any) -> None:
        self.logged[name] = value


def compare(rows: int, width: int, least_repeats: int, least_seconds: float) -> dict[str, Any]:
    features = relu_features(rows, width)
    batches, module = features.split(BATCH), Listener()
    trainer = pl.Trainer(accelerator="cpu", logger=False, enable_checkpointing=False)
    callback = RankMe("rankme", "features", rows, width, verbose=False)
    callback.setup(trainer, module, "fit")
    (queue,) = (other for other in trainer.callbacks if type(other).__name__ == "OnlineQueue")
    queue.setup(trainer, module, "fit")
    queue.verbose = False

    def theirs(batches: Sequence[Tensor]) -> float:
        for index, batch in enumerate(batches):
            queue.on_train_batch_end(trainer, module, {"features": batch}, {}, index)
        queue.on_validation_epoch_start(trainer, module)
        callback.on_validation_batch_end(trainer, module, {}, {}, 0)
        return module.logged.pop("rankme")

    routes = {"ours": lambda: our_spectrum(batches), "theirs": lambda: theirs(batches)}
    seconds, results = race(routes, least_repeats, least_seconds)
    singular = torch.linalg.svdvals(features.double())
    exact = torch.special.entr(singular / singular.sum()).sum().exp().item()
    found = results["theirs"]
    other = {
        "name": f"stable-pretraining {version('stable-pretraining')}, `RankMe`",
        "seconds": seconds["theirs"],
        "errors": f"RankMe {relative_error(found, exact):.2g} ({found:.1f} for {exact:.1f})",
    }
    return {
        "torch": torch.__version__,
        "our_seconds": seconds["ours"],
        "our_error": checked_error("the spectrum", results["ours"], singular**2 / rows, 1e-7),
        "others": [other],
    }
