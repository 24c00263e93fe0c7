"""Read the rows of one step, within a `with` block."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from lightning_fk._capture.choice import Stage
from lightning_fk._capture.pairing import Batch
from lightning_fk._capture.reader import Calls, FeatureReader
from lightning_fk._capture.watchlist import T


class Step:
    """One step of the user's. The model's calls count from its start."""

    def __init__(self, reader: FeatureReader[Any], only_if: Callable[[], bool] | None) -> None:
        self._reader, self._only_if = reader, only_if

    @property
    def batch(self) -> Batch:
        return self._reader.batch

    def pause(self) -> None:
        """Count no calls until `resume`."""
        self._reader.pause()

    def resume(self) -> None:
        self._reader.listen(self._only_if)

    def unhook(self) -> None:
        """Take the hooks off the model. The calls so far stay, for `rows`."""
        self._reader.pause()
        if self._reader.finder.survey is not None:
            self._reader.finder.survey.stop()

    def rehook(self) -> None:
        """Put the hooks back for a backward pass, in which checkpointing repeats calls."""

    def note_loss(self, loss: Tensor) -> None:
        """Call it before each backward pass whose loss is known."""

    def next_batch(self, batch: Any) -> None:
        """The calls from now on are on `batch`."""
        self._reader.next_batch(batch)

    def replace_batch(self, batch: Any) -> None:
        """For a step whose batch is known only afterwards. None is no batch."""
        self._reader.replace_batch(batch)

    def rows(self, loss: Tensor | None = None, *, was_skipped: bool = False) -> Calls:
        """Pause, and give the rows since the last call. In training, all ranks must call."""
        return self._reader.take(loss)


class Capture(FeatureReader[T]):
    @contextmanager
    def step(
        self, batch: Any, stage: Stage, only_if: Callable[[], bool] | None = None
    ) -> Iterator[Step]:
        """Watch the model's calls within the block, or those during which `only_if()` holds."""
        try:
            self.look_at(batch, stage)
            self.listen(only_if)
            yield Step(self, only_if)
        finally:
            self.discard()
