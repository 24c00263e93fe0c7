"""The taps on one model, and the moments that they feed, for the length of one run."""

from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import pytorch_lightning as pl
from torch import Tensor, nn

from lightning_fk._callbacks import internals
from lightning_fk._capture.features import may_be_channels_first, read_as_tokens
from lightning_fk._capture.heads import (
    guess_head,
    named_head,
    snapshot_head,
    why_weights_are_unknown,
)
from lightning_fk._capture.isolation import has_lazy_weights
from lightning_fk._capture.modules import matches, named_layers
from lightning_fk._capture.padding import Padding
from lightning_fk._capture.rows import MaskFunction, RowPicker
from lightning_fk._capture.tap import Tap
from lightning_fk._capture.targets import TargetFunction, TargetPicker
from lightning_fk._messages import NEVER_RAN_REMEDY, Warner
from lightning_fk._stats.accumulator import Accumulator, Totals
from lightning_fk._stats.decomposition import Location
from lightning_fk._stats.head import Head, share_head
from lightning_fk._stats.labels import LabelAccumulator
from lightning_fk._stats.rows import Rows, check_affordable
from lightning_fk._stats.supervised import LinearProbe

# Results are keyed by the name of a layer. No layer has this one.
HEAD = ""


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
    targets: TargetFunction | Literal[False] | None
    ignore_index: int | None
    max_classes: int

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
        self._ranks = internals.ranks_of(trainer)
        self.watched = watched
        self._warn = warn
        self._warn_on_rank_zero = warn.only_if(trainer.is_global_zero)
        self._picker = RowPicker(model, watched.mask, watched.max_rows, self._warn_on_rank_zero)
        self._targets = TargetPicker(model, watched.targets, watched.ignore_index)
        self._tallies: dict[tuple[str, str], Accumulator] = {}
        # By layer, to be scored on the validation rows.
        self.linear_probes: dict[str, LinearProbe] = {}
        self.trains_on_views = False  # whether a module has run twice in a training step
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
        self.keys = [*layers, *([] if self.head is None else [HEAD])]

    def remove_hooks(self) -> None:
        for tap in self._taps.values():
            tap.remove()

    def listen_to_steps_on(self, batch: Any, place: tuple[int, ...]) -> None:
        """Start a batch. `place` tells it from the others of its source."""
        self._picker.look_at(batch, (self._trainer.global_rank, *place))
        self._targets.look_at(batch)
        self.listen_to = "steps"

    def take(self) -> dict[str, list[Rows]]:
        """End a batch, and return all that the taps have heard in it."""
        self.listen_to = "nothing"
        heard = {}
        for key, tap in self._taps.items():
            calls = [self._picker.masked(tap.name, features) for features in tap.take()]
            where = f"The features of {tap.name!r}"
            check_affordable(tap.width.value, self.watched.max_width, where)
            if key in self._unclear and any(call.features.ndim == 3 for call in calls):
                self._warn_on_rank_zero(read_as_tokens(key))
            heard[key] = [
                Rows(features, keep, self._targets.paired_with(features, len(calls)))
                for features, keep, _ in calls
            ]
        return heard

    def accumulate(self, source: str, padding: Padding | None = None) -> None:
        """End a batch, and add it to `source`."""
        for key, calls in self.take().items():
            self.trains_on_views |= source == "train" and len(calls) > 1
            if padding is not None:
                name = self._taps[key].name
                calls = [self._without_repeat(call, padding, name, source) for call in calls]
            for call in self._picker.capped(calls):
                self._tally(source, key).add(call)

    def totals(self, source: str) -> dict[str, Totals]:
        """Those of `source` so far over all ranks, for each module that ran in it."""
        pooled = {key: self._tally(source, key).totals(self._ranks) for key in self.keys}
        return {key: totals for key, totals in pooled.items() if totals.sample.width}

    def drain(self, source: str) -> dict[str, Totals]:
        """The `totals`, after which `source` starts afresh."""
        found = self.totals(source)
        for key in self.keys:
            del self._tallies[source, key]
        return found

    def own_totals(self, source: str, key: str) -> Totals:
        """Of this rank's rows so far."""
        return self._tally(source, key).totals()

    def count_outputs(self) -> int | None:
        """How many outputs the head has, or if none is watched, the one that would be guessed."""
        head = self.head
        with suppress(ValueError):
            head = head or named_head(self._model, guess_head(self._model, self._device))
        return getattr(head, "out_features", getattr(head, "out_channels", None))

    def module_of(self, key: str) -> Location:
        return Location(self._taps[key].name, reads_input=key == HEAD)

    def source_of(self, key: str) -> Location | None:
        """Where to read these features again, unless a transform made them."""
        if key != HEAD and self.watched.transform_of(key) is not None:
            return None
        return self.module_of(key)

    def snapshot_head(self) -> Head | None:
        """The head's weights as they are now, or None if they are not known (yet)."""
        if self.head is None or why_weights_are_unknown(self.head):
            return None
        if has_lazy_weights(self.head):
            return None
        return snapshot_head(self.head)

    def share_head(self, head: Head | None) -> Head | None:
        """`head`, or on a rank that took no snapshot, that of another rank."""
        return share_head(head, self._ranks)

    def warn_of_idle_modules(self) -> None:
        """Say early what would otherwise come out only at the first report."""
        for key, tap in self._taps.items():
            if not tap.width.value and self._is_named(key):
                self._warn_on_rank_zero(
                    f"{tap.name!r} has not run by the end of the first training batch. If it has "
                    "not run by the first report either, training will stop with an error."
                )

    def explain_missing(self, source: str, found: Container[str]) -> None:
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
            return call.at(slice(len(features)))
        self._warn(
            f"DistributedSampler repeats one sample on this rank, and its rows at {name!r} cannot "
            f"be told from the others, so they count twice in {source!r}. Use a data set whose "
            "length the number of ranks divides, or a `probe=`, which is never padded.",
            topic="padding",
        )
        return call

    def _is_named(self, key: str) -> bool:
        """Whether the user named this very module, and not a pattern or none."""
        return self.watched.head is not None if key == HEAD else key in self.watched.layers

    def _is_listening(self) -> bool:
        if self.listen_to == "steps":
            return internals.in_step(self._model)
        return self.listen_to == "everything"

    def _tally(self, source: str, key: str) -> Accumulator:
        if (source, key) not in self._tallies:
            watched, labels = self.watched, None
            if watched.targets is not False:
                to_score = self.linear_probes.get(key) if source.startswith("val") else None
                labels = LabelAccumulator(watched.max_classes, to_score)
            tally = Accumulator(normalize=watched.normalize, keeps_raw=key == HEAD, labels=labels)
            self._tallies[source, key] = tally
        return self._tallies[source, key]
