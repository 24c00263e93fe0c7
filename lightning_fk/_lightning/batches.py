"""Find the batch of each step, also where the step fetches its own."""

from typing import Any

import pytorch_lightning as pl

from lightning_fk._features.capture import Step
from lightning_fk._features.choice import Stage
from lightning_fk._lightning import internals
from lightning_fk._messages import Warner


class FetchedBatches:
    """Pairs a step that takes `dataloader_iter` with the batch that it fetches.

    Lightning's hooks get the previous batch for such a step. Open the step's scope as
    `capture.step(batches.before_step(batch, stage), stage)`, and call `after_step` before `rows`.
    """

    def __init__(self, trainer: pl.Trainer, warn: Warner) -> None:
        self._trainer = trainer
        self._warn = warn.only_if(trainer.is_global_zero)
        self._stage = Stage.TRAINING
        self._fetched_before: int | None = None
        # Once a step has fetched ahead, the one batch that a later step fetches is not its own.
        self._unpaired: set[Stage] = set()

    def before_step(self, batch: Any, stage: Stage) -> Any:
        """The step's batch, or None if the step has yet to fetch it."""
        self._stage, fetches = stage, internals.fetches_by_step(self._trainer)
        self._fetched_before = None if fetches is None else fetches.count_so_far
        return batch if fetches is None else None

    def after_step(self, step: Step) -> None:
        """Give `step` the batch that it has fetched, if it fetches its own."""
        before = self._fetched_before
        if before is None or (fetches := internals.fetches_by_step(self._trainer)) is None:
            return
        count = fetches.count_so_far - before
        if count > 1 or not (count or fetches.has_ended):
            self._unpaired.add(self._stage)
        step.replace_batch(fetches.latest if count else None)
        if self._stage not in self._unpaired:
            return
        if step.batch.has_mask_or_targets:
            self._warn(
                "A step took more or less than one batch from `dataloader_iter`, so its rows "
                "get no mask and no labels. Take one batch in each step, or "
                "pass `mask=False`, and to a monitor also `targets=False`."
            )
        step.replace_batch(None)
