"""The taps on one model, and the moments that they feed, for the length of one run."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import pytorch_lightning as pl
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_fk._callbacks import internals
from lightning_fk._capture.features import may_be_channels_first, read_as_tokens
from lightning_fk._capture.heads import (
    guess_head,
    named_head,
    snapshot_head,
    why_weights_are_unknown,
)
from lightning_fk._capture.modules import matches, named_layers
from lightning_fk._capture.padding import Padding
from lightning_fk._capture.rows import MaskFunction, RowPicker, Rows
from lightning_fk._capture.tap import Tap
from lightning_fk._math.distributed import share_head
from lightning_fk._math.head import Head
from lightning_fk._math.kernel import Source
from lightning_fk._math.moments import Moments, check_affordable, unit_length
from lightning_fk._messages import NEVER_RAN_REMEDY, Warner
from lightning_fk._metrics.metrics import MomentStream

# Results are keyed by the name of a layer. No layer has this one.
HEAD = ""
# Under `normalize`, the head's norms still need its input as it is, so there are two streams.
UNIT_HEAD = "."


@dataclass(frozen=True)
class Watched:
    """The monitor's arguments that say which rows to take from where."""

    head: str | Literal[False] | None
    layers: tuple[str, ...]
    transforms: Mapping[str, Callable[[Any], Tensor]]
    mask: MaskFunction | Literal[False] | None
    max_rows: int | None
    max_width: int | None
    normalize: bool

    def transform_of(self, layer: str) -> Callable[[Any], Tensor] | None:
        fitting = (f for pattern, f in self.transforms.items() if matches(pattern, layer))
        return next(fitting, None)


class Recorder:
    """Accumulates the head's input and each layer's output, separately for each source."""

    def __init__(self, trainer: pl.Trainer, watched: Watched, warn: Warner) -> None:
        self._trainer = trainer
        self._model = model = trainer.lightning_module
        self._device = trainer.strategy.root_device
        # A process group can outlive its Trainer, so its mere existence is no reason to pool.
        self._is_distributed = trainer.world_size > 1
        self._watched = watched
        self._warn = warn
        self._warn_on_rank_zero = warn.only_if(trainer.is_global_zero)
        self._picker = RowPicker(model, watched.mask, watched.max_rows, self._warn_on_rank_zero)
        self._streams: dict[tuple[str, str], MomentStream] = defaultdict(self._new_stream)
        self.listen_to: Literal["steps", "everything", "nothing"] = "nothing"

        # Every name is resolved before the first hook goes on, so that an error leaves none.
        layers = named_layers(model, watched.layers)
        for pattern in watched.transforms:
            if not any(matches(pattern, name) for name in layers):
                raise ValueError(
                    f"`transform` names {pattern!r}, which is none of the layers {list(layers)}. "
                    "Add it to `layers=`."
                )
        self._unclear = {
            name
            for name, layer in layers.items()
            if may_be_channels_first(layer, model) and watched.transform_of(name) is None
        }
        self._taps: dict[str, Tap] = {}
        self.head: nn.Module | None = None
        if watched.head is not False:
            self.head_name = watched.head or guess_head(model, self._device)
            self.head = named_head(model, self.head_name)
            if reason := why_weights_are_unknown(self.head):
                self._warn_on_rank_zero(
                    f"The head {self.head_name!r} {reason}. The spectrum of its input is logged, "
                    "but not its norms. For those, give `fk.RKHSNorm` the effective weight."
                )
            self._taps[HEAD] = Tap(self.head_name, self.head, self._is_listening, reads_input=True)
        for name, layer in layers.items():
            self._taps[name] = Tap(
                name,
                layer,
                self._is_listening,
                reads_input=False,
                transform=watched.transform_of(name),
            )

    def remove_hooks(self) -> None:
        for tap in self._taps.values():
            tap.remove()

    def listen_to_steps_on(self, batch: Any, place: tuple[int, ...]) -> None:
        """Start a batch. `place` tells it from the others of its source."""
        self._picker.look_at(batch, (self._trainer.global_rank, *place))
        self.listen_to = "steps"

    def accumulate(self, source: str, padding: Padding | None = None) -> None:
        """End a batch, and add to `source` all that the taps have heard in it."""
        self.listen_to = "nothing"
        for key, tap in self._taps.items():
            calls = [self._picker.masked(tap.name, features) for features in tap.take()]
            where = f"The features of {tap.name!r}"
            check_affordable(tap.width.value, self._watched.max_width, where)
            if key in self._unclear and any(call.features.ndim == 3 for call in calls):
                self._warn_on_rank_zero(read_as_tokens(key))
            if padding is not None:
                calls = [self._without_repeat(call, padding, tap.name, source) for call in calls]
            for features, keep in self._picker.capped(calls):
                if key == HEAD or not self._watched.normalize:
                    self._streams[source, key].update(features, keep)
                if self._watched.normalize:
                    self._streams[source, key or UNIT_HEAD].update(unit_length(features), keep)

    def drain(self, source: str) -> dict[str, Moments]:
        """The moments of `source` over all ranks, for each module that ran in it. Resets them."""
        keys = [*self._taps, UNIT_HEAD] if self._watched.normalize else self._taps
        pooled = {key: self._streams[source, key].drain() for key in keys}
        return {key: moments for key, moments in pooled.items() if moments.width}

    def source_of(self, key: str) -> Source | None:
        """Where to read these features again, unless a transform made them."""
        if key != HEAD and self._watched.transform_of(key) is not None:
            return None
        return Source(self._taps[key].name, reads_input=key == HEAD)

    def snapshot_head(self) -> Head | None:
        """The head's weights as they are now, or None if they are not known (yet)."""
        if self.head is None or why_weights_are_unknown(self.head):
            return None
        if any(map(is_lazy, self.head.parameters())):
            return None
        return snapshot_head(self.head)

    def share_head(self, head: Head | None) -> Head | None:
        """`head`, or on a rank that took no snapshot, that of another rank."""
        return share_head(head, self._device) if self._is_distributed else head

    def warn_of_idle_modules(self) -> None:
        """Say early what would otherwise come out only at the first report."""
        for key, tap in self._taps.items():
            if not tap.width.value and self._is_named(key):
                self._warn_on_rank_zero(
                    f"{tap.name!r} has not run by the end of the first training batch. If it has "
                    "not run by the first report either, training will stop with an error."
                )

    def explain_missing(self, source: str, found: dict[str, Moments]) -> None:
        """Raise for a named module that has never run; warn of any other that `found` lacks."""
        for key, tap in self._taps.items():
            if key in found:
                continue
            remedy = NEVER_RAN_REMEDY
            if source == "probe":
                remedy += " If `forward` does not reach it, pass `probe_forward=`."
            # A named head must run in the probe itself, which exists to measure it.
            has_run = source != "probe" and internals.on_any_rank(
                self._trainer, tap.width.value > 0
            )
            must_run = self._is_named(key) and (source != "probe" or key == HEAD)
            subject = f"the {'head' if key == HEAD else 'layer'} {tap.name!r}"
            if must_run and not has_run:
                raise RuntimeError(
                    f"Nothing to report in {source!r}: {subject} never ran. {remedy}"
                )
            self._warn_on_rank_zero(
                f"Nothing is logged in {source!r} for {subject}, which did not run. {remedy}",
                topic=f"{key} did not run",
            )

    def _without_repeat(self, call: Rows, padding: Padding, name: str, source: str) -> Rows:
        features = padding.strip(call.features)
        if features is not None:
            return Rows(features, None if call.keep is None else call.keep[: len(features)])
        self._warn(
            f"DistributedSampler repeats one sample on this rank, and its rows at {name!r} cannot "
            f"be told from the others, so they count twice in {source!r}. Use a data set whose "
            "length the number of ranks divides, or a `probe=`, which is never padded.",
            topic="padding",
        )
        return call

    def _is_named(self, key: str) -> bool:
        """Whether the user named this very module, and not a pattern or none."""
        return self._watched.head is not None if key == HEAD else key in self._watched.layers

    def _is_listening(self) -> bool:
        if self.listen_to == "steps":
            return internals.in_step(self._model)
        return self.listen_to == "everything"

    def _new_stream(self) -> MomentStream:
        return MomentStream(sync_on_compute=self._is_distributed).to(self._device)
