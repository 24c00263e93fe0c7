"""How far the kernel has moved since the start of training."""

import pytorch_lightning as pl

from lightning_fk._callbacks.prober import Prober
from lightning_fk._callbacks.recorder import Recorder
from lightning_fk._callbacks.reporter import Memory
from lightning_fk._capture.isolation import has_lazy_weights, weights_checksum

DEFAULT_MAX_DRIFT_ROWS = 2048


class Drift:
    """All ranks must call each method."""

    def __init__(
        self, trainer: pl.Trainer, recorder: Recorder, prober: Prober, max_rows: int, memory: Memory
    ) -> None:
        self._trainer = trainer
        self._recorder = recorder
        self._prober = prober
        self._max_rows = max_rows
        self._memory = memory
        self._warn = memory.warn.only_if(trainer.is_global_zero)

    def start(self) -> None:
        """Keep the features as they are, unless training goes on from an earlier start."""
        model, step = self._trainer.lightning_module, self._trainer.global_step
        if self._memory.start is not None:
            return
        if has_lazy_weights(model):
            raise ValueError(
                "`drift=True` needs the features before training, but the model has lazy weights "
                "that do not exist yet. Run one batch through it before `fit`."
            )
        if step:
            self._warn(
                "The checkpoint holds no first features, so `cka_to_start` is measured from step "
                f"{step}, where this run starts."
            )
        before = weights_checksum(model)
        self._memory.start = self._prober.snapshot(self._max_rows)
        if weights_checksum(model) != before:
            self._warn(
                "The model changed its own weights while `drift=True` ran the probe, as one does "
                "that initialises them from its first batch. Run that batch before `fit`."
            )

    def measure(self) -> dict[str, dict[str, float]]:
        """`cka_to_start` by layer, for those that can be compared."""
        start, recorder, scalars = self._memory.start, self._recorder, {}
        if start is None:
            return {}
        rows = max(map(len, start.features.values()), default=0)
        now = self._prober.snapshot(rows, start.batches)
        with self._memory.warn.instead_of_failing("Computing `cka_to_start`"):
            for key in recorder.keys if self._trainer.is_global_zero else ():
                module = recorder.module_of(key)
                if module not in start.features and module not in now.features:
                    continue
                if reason := start.why_not_comparable(now, module):
                    self._warn(f"`cka_to_start` is left out: {reason}.")
                else:
                    value = start.similarity(now, module, normalize=recorder.watched.normalize)
                    scalars[key] = {"cka_to_start": value}
        return self._trainer.strategy.broadcast(scalars)
