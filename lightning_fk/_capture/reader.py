"""From a model and a batch to rows. Tracking, shaping and the analysis tools all read by this."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from torch import nn

from lightning_fk._capture.features import may_be_channels_first
from lightning_fk._capture.heads import guess_head, named_head
from lightning_fk._capture.host import Forward, Host
from lightning_fk._capture.masks import MaskFinder, capped
from lightning_fk._capture.modules import matches, named_layers
from lightning_fk._capture.options import CaptureOptions
from lightning_fk._capture.repeats import Repeats
from lightning_fk._capture.tap import Tap
from lightning_fk._capture.targets import TargetFinder
from lightning_fk._messages import Warner
from lightning_fk._stats.decomposition import Location
from lightning_fk._stats.rows import Rows, check_affordable

Calls = dict[Location, list[Rows]]  # the rows of each call of each module, in one batch
T = TypeVar("T", bound=Tap)


class FeatureReader(Generic[T]):
    """Hooks the modules that `options` name, until `close`. `tap` says what is kept of a call.

    For each batch: `look_at` it, `listen`, run the model, `take` the calls, and `select` from them.
    """

    def __init__(self, host: Host, options: CaptureOptions, warn: Warner, tap: type[T]) -> None:
        model = host.model
        self._host = host
        self._options = options
        self._rank = host.ranks.rank
        self._warn, self._warn_on_first_rank = warn, warn.only_if(self._rank == 0)
        self._masks = MaskFinder(model, options.mask, self._warn_on_first_rank)
        self._targets = TargetFinder(model, options.targets, options.ignore_index)

        # Every name is resolved before the first hook goes on, so that an error leaves none.
        layers = named_layers(model, options.layers)
        transforms = _transforms_by_layer(options, list(layers))
        modules = {Location(name, reads_input=False): layer for name, layer in layers.items()}
        self.head: nn.Module | None = None
        if options.head is not False:
            self.head_name = options.head or guess_head(model, host.device)
            self.head = named_head(model, self.head_name)
            modules[Location(self.head_name, reads_input=True)] = self.head
        self.taps = {
            at: tap(host, at, module, transforms.get(at.layer)) for at, module in modules.items()
        }
        self._unclear = {
            name
            for name, layer in layers.items()
            if name not in transforms and may_be_channels_first(layer, model)
        }

    def look_at(self, batch: Any) -> None:
        """Find the batch's mask and targets, before the step can change them."""
        self._masks.look_at(batch)
        self._targets.look_at(batch)

    def listen(self, only_if: Callable[[], bool] | None = None) -> None:
        """Keep the calls from now on, or only those during which `only_if()` holds."""
        for tap in self.taps.values():
            tap.listen(only_if)

    def pause(self) -> None:
        for tap in self.taps.values():
            tap.is_listening = False

    def discard(self) -> None:
        """End a batch that has failed."""
        for tap in self.taps.values():
            tap.discard()

    def take(self) -> Calls:
        """End the batch, and return every row, paired with its mask and its target."""
        found = {}
        for location, tap in self.taps.items():
            calls = [self._masks.masked(location.name, features) for features in tap.take()]
            where = f"The features of {location.name!r}"
            check_affordable(tap.width.value, self._options.max_width, where)
            if location.layer in self._unclear and any(call.features.ndim == 3 for call in calls):
                self._warn_on_first_rank(
                    f"The output of {location.name!r} is read as (batch, tokens, d). If it is "
                    "(batch, channels, length), name the convolution or normalisation layer "
                    "instead."
                )
            found[location] = [
                Rows(features, keep, self._targets.paired_with(features, len(calls)))
                for features, keep, _ in calls
            ]
        return found

    def run(self, forward: Forward, batch: Any) -> Calls:
        """Run `forward(model, batch)` the way that validation would, and `take` its calls."""
        batch = self._host.transfer(batch)
        self.look_at(batch)
        self.listen()
        try:
            with self._host.precision():
                forward(self._host.model, batch)
        except BaseException:
            self.discard()
            raise
        return self.take()

    def select(self, calls: Calls, place: tuple[int, ...], repeats: Repeats | None = None) -> Calls:
        """The rows of `calls` that are no `repeats`, and of those at most `max_rows`.

        `place` tells the batch from others. It seeds the choice, which a resumed run thus repeats.
        """
        if repeats is not None:
            calls = {at: [self._without(repeats, at, c) for c in calls[at]] for at in calls}
        if most := self._options.max_rows:
            calls = {at: capped(calls[at], most, hash((self._rank, *place))) for at in calls}
        return calls

    def reproducible(self, location: Location) -> Location | None:
        """`location`, if its features can be read again there, as those of a transform cannot."""
        return location if self.taps[location].transform is None else None

    def announce_head(self, owner: object, alternatives: str) -> None:
        if self.head is not None:
            advice = "" if self._options.head else f" Pass {alternatives}."
            line = f"{owner}: the head is {self.head_name!r}, {self.head}.{advice}"
            self._warn_on_first_rank.announce(line)

    def close(self) -> None:
        for tap in self.taps.values():
            tap.remove()

    def _without(self, repeats: Repeats, location: Location, call: Rows) -> Rows:
        count = repeats.rows_before(call.features)
        if count is not None:
            return call.at(slice(count))
        self._warn(
            f"{repeats.cause} on this rank, and the rows at {location.name!r} cannot be told from "
            "the others, so they count twice. Use a data set that the ranks share evenly, or a "
            "`probe=`, which is never padded.",
            topic="padding",
        )
        return call


def _transforms_by_layer(options: CaptureOptions, layers: list[str]) -> dict[str, Any]:
    """For each layer that has one, the function of the first pattern that fits."""
    found: dict[str, Any] = {}
    for pattern, function in options.transforms.items():
        if not (fitting := [name for name in layers if matches(pattern, name)]):
            raise ValueError(
                f"`transform` names {pattern!r}, which is none of the layers {layers}. "
                "Add it to `layers=`."
            )
        found = dict.fromkeys(fitting, function) | found
    return found
