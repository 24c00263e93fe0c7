"""The taps on one model, and the moments that they feed, for the length of one run."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

import pytorch_lightning as pl
from torch import nn
from torch.nn.parameter import is_lazy

from lightning_fk._callbacks import internals
from lightning_fk._capture.features import may_be_channels_first, read_as_tokens
from lightning_fk._capture.modules import guess_head, named_head, named_module, snapshot_head
from lightning_fk._capture.padding import Padding
from lightning_fk._capture.tap import Tap
from lightning_fk._math.distributed import gather_integers, share_head
from lightning_fk._math.head import Head
from lightning_fk._math.moments import Moments
from lightning_fk._messages import Warner
from lightning_fk._metrics.metrics import MomentStream

# Results are keyed by the name of a layer. No layer has this one.
HEAD = ""


class Recorder:
    """Accumulates the head's input and each layer's output, separately for each source."""

    def __init__(
        self,
        trainer: pl.Trainer,
        head: str | Literal[False] | None,
        layers: Sequence[str],
        warn: Warner,
    ) -> None:
        self._model = model = trainer.lightning_module
        self._device = trainer.strategy.root_device
        # A process group can outlive its Trainer, so its mere existence is no reason to pool.
        self._is_distributed = trainer.world_size > 1
        self._is_rank_zero = trainer.is_global_zero
        self._warn = warn

        # Every name is resolved before the first hook goes on, so that an error leaves none.
        self._head_is_guessed = head is None
        if head is None:
            head = guess_head(model, self._device)
        self.head_name = head
        self.head: nn.Linear | None = None
        watched: dict[str, tuple[str, nn.Module]] = {}
        if head is not False:
            self.head = named_head(model, head)
            watched[HEAD] = (head, self.head)
        watched |= {name: (name, named_module(model, name, "layers")) for name in layers}

        self._unclear = {name for name in layers if may_be_channels_first(watched[name][1], model)}
        self.listen_to: Literal["steps", "everything", "nothing"] = "nothing"
        self._taps = {
            key: Tap(name, module, self._is_listening, reads_input=key == HEAD)
            for key, (name, module) in watched.items()
        }
        self._streams: dict[tuple[str, str], MomentStream] = defaultdict(self._new_stream)

    def remove_hooks(self) -> None:
        for tap in self._taps.values():
            tap.remove()

    def accumulate(self, source: str, padding: Padding | None = None) -> None:
        """Add to `source` all that the taps have heard since the last call."""
        for key, tap in self._taps.items():
            for features in tap.take():
                if features.ndim == 3 and key in self._unclear and self._is_rank_zero:
                    self._warn(read_as_tokens(key))
                counted = features if padding is None else padding.strip(features)
                if counted is None:
                    self._warn(
                        f"DistributedSampler repeats one sample on this rank, and its rows at "
                        f"{tap.name!r} cannot be told from the others, so they count twice in "
                        f"{source!r}. Use a data set whose length the number of ranks divides, "
                        "or a `probe=`, which is never padded.",
                        topic="padding",
                    )
                self._streams[source, key].update(features if counted is None else counted)

    def drain(self, source: str) -> dict[str, Moments]:
        """The moments of `source` over all ranks, for each module that ran in it. Resets them."""
        pooled = {key: self._streams[source, key].drain() for key in self._taps}
        return {key: moments for key, moments in pooled.items() if moments.width}

    def snapshot_head(self) -> Head | None:
        """The head's weights as they are now, or None if there are none (yet)."""
        if self.head is None or any(map(is_lazy, self.head.parameters())):
            return None
        return snapshot_head(self.head)

    def share_head(self, head: Head | None) -> Head | None:
        """`head`, or on a rank that took no snapshot, that of another rank."""
        return share_head(head, self._device) if self._is_distributed else head

    def on_any_rank(self, condition: bool) -> bool:
        if self._is_distributed:
            return bool(gather_integers([int(condition)], self._device).any())
        return condition

    def warn_of_idle_modules(self) -> None:
        """Say early what would otherwise come out only at the first report."""
        for key, tap in self._taps.items():
            if not tap.width and self._is_named(key) and self._is_rank_zero:
                self._warn(
                    f"{tap.name!r} has not run by the end of the first training batch. If it has "
                    "not run by the first report either, training will stop with an error."
                )

    def explain_missing(self, source: str, found: dict[str, Moments]) -> None:
        """Raise for a named module that has never run; warn of any other that `found` lacks."""
        for key, tap in self._taps.items():
            if key in found:
                continue
            remedy = (
                "Only calls of the module itself are seen, not `F.linear(x, module.weight)`. "
                "Name a module that runs with `head=` or `layers=`."
            )
            if source == "probe":
                remedy += " If `forward` does not reach it, pass `probe_forward=`."
            # A named head must run in the probe itself, which exists to measure it.
            has_run = source != "probe" and self.on_any_rank(tap.width > 0)
            must_run = self._is_named(key) and (source != "probe" or key == HEAD)
            subject = f"the {'head' if key == HEAD else 'layer'} {tap.name!r}"
            if must_run and not has_run:
                raise RuntimeError(
                    f"Nothing to report in {source!r}: {subject} never ran. {remedy}"
                )
            if self._is_rank_zero:
                self._warn(
                    f"Nothing is logged in {source!r} for {subject}, which did not run. {remedy}",
                    topic=f"{key} did not run",
                )

    def _is_named(self, key: str) -> bool:
        return key != HEAD or not self._head_is_guessed

    def _is_listening(self) -> bool:
        if self.listen_to == "steps":
            return internals.in_step(self._model)
        return self.listen_to == "everything"

    def _new_stream(self) -> MomentStream:
        return MomentStream(sync_on_compute=self._is_distributed).to(self._device)
