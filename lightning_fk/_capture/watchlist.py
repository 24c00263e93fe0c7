"""The modules that are watched, by name: those that the user gave, and those that were chosen."""

from collections.abc import Iterable
from typing import Any, Generic, TypeVar

from lightning_fk._capture.choice import Choice
from lightning_fk._capture.host import Host
from lightning_fk._capture.modules import (
    Place,
    find_place,
    layer_names,
    matches,
    module_at,
    named_place,
    repeated_blocks,
)
from lightning_fk._capture.options import CaptureOptions
from lightning_fk._capture.tap import Tap
from lightning_fk._stats.decomposition import Location

T = TypeVar("T", bound=Tap)
_EACH_BLOCK = "auto"


class WatchList(Generic[T]):
    """Has a tap of the given `kind` on each module, in the same order on every rank.

    If it `forgives`, the taps on modules that the user did not name are optional.
    """

    def __init__(self, host: Host, options: CaptureOptions, kind: type[T], forgives: bool) -> None:
        self._host, self._kind, self._forgives = host, kind, forgives
        self._is_pooled = options.pool is not None
        model, patterns = host.model, list(options.layers or ())
        blocks = []
        if _EACH_BLOCK in patterns and module_at(model, _EACH_BLOCK) is None:
            patterns.remove(_EACH_BLOCK)
            blocks = repeated_blocks(model)
        self.lacks_blocks = len(patterns) < len(options.layers or ()) and not blocks
        # Every name is resolved before the first hook goes on, so that an error leaves none.
        named = [Location(name, False) for name in layer_names(model, patterns)]
        if options.head:
            named_place(model, options.head, "head")
            named.append(Location(options.head, True))
        self._named = set(named)
        self._fixed = [Choice(Location(name, False), "a repeated block") for name in blocks]
        self._fixed += [Choice(location, "you named it") for location in named]
        layers = [choice.location.name for choice in self._fixed if not choice.location.reads_input]
        self._transforms = _transforms_by_layer(options, layers)
        self.taps: dict[Location, T] = {}
        self.reasons: dict[Location, str] = {}
        self._parents: dict[Location, object] = {}
        self.watch(())

    def watch(self, chosen: Iterable[Choice]) -> list[T]:
        """Watch `chosen`, in place of those that were chosen before. Returns the new taps."""
        in_order = sorted([*chosen, *self._fixed], key=lambda choice: not choice.location.layer)
        reasons, before = dict(in_order), self.taps
        places = {at: find_place(self._host.model, at.name) for at in reasons if at not in before}
        new = {at: self._tap(at, place) for at, place in places.items() if place}
        self.taps = {at: tap for at in reasons if (tap := before.get(at) or new.get(at))}
        self.reasons = reasons
        for location in before.keys() - self.taps.keys():
            before[location].remove()
        return list(new.values())

    def is_chosen(self, location: Location) -> bool:
        return all(location != choice.location for choice in self._fixed)

    def follow_names(self) -> list[Location]:
        """Move each tap whose name now stands for another module.

        Returns those for which more has changed than one module for another of its class.
        """
        model, changed = self._host.model, []
        for location, tap in self.taps.items():
            if module_at(model, tap.place.path) is tap.place.module:
                continue
            old_parent, place = self._parents[location], find_place(model, location.name)
            if place is not None:
                tap.remove()
                self.taps[location] = self._tap(location, place)
            is_alike = place is not None and type(place.module) is type(tap.place.module)
            changed += [] if is_alike and self._parents[location] is old_parent else [location]
        return changed

    def close(self) -> None:
        for tap in self.taps.values():
            tap.remove()

    def _tap(self, location: Location, place: Place) -> T:
        self._parents[location] = module_at(self._host.model, place.path.rpartition(".")[0])
        transform = self._transforms.get(location.layer)
        is_optional = self._forgives and location not in self._named and transform is None
        flags = {"is_optional": is_optional, "is_pooled": self._is_pooled}
        return self._kind(self._host, location, place, transform, **flags)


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
