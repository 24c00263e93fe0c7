"""The modules that are watched or shaped, by name, and the table that tells the user of them."""

from collections.abc import Iterable
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

from torch import nn

from lightning_fk._features.batches import Batch
from lightning_fk._features.choice import Choice
from lightning_fk._features.flow import Pick
from lightning_fk._features.host import Host
from lightning_fk._features.modules import (
    Place,
    find_place,
    layer_names,
    matches,
    module_at,
    named_place,
    repeated_blocks,
)
from lightning_fk._features.options import CaptureOptions
from lightning_fk._features.pre_activations import candidates_in
from lightning_fk._features.taps import Tap
from lightning_fk._stats.decomposition import Location
from lightning_fk._stats.rows import Rows

T = TypeVar("T", bound=Tap)
_AUTO = "auto"


class WatchList(Generic[T]):
    """Has a tap of the given `kind` on each module, in the same order on every rank.

    If it `forgives`, the taps on modules that the user did not name are optional.
    """

    def __init__(self, host: Host, options: CaptureOptions, kind: type[T], forgives: bool) -> None:
        self._host, self._kind, self._forgives = host, kind, forgives
        self._is_pooled = options.pool is not None
        model, patterns = host.model, list(options.layers or ())
        if is_auto := _AUTO in patterns and module_at(model, _AUTO) is None:
            patterns.remove(_AUTO)
        self.finds_pre_activations = is_auto and options.pre_activations
        # All are watched until a step has shown which to keep, so that no step goes without.
        self.candidates = list(candidates_in(model)) if self.finds_pre_activations else []
        wants_blocks = is_auto and not options.pre_activations
        blocks = repeated_blocks(model) if wants_blocks else []
        self.lacks_blocks = wants_blocks and not blocks
        named = [Location(name, False) for name in layer_names(model, patterns)]
        if options.head:
            named_place(model, options.head, "head")
            named.append(Location(options.head, True))
        self._named = set(named)
        self._fixed = [Choice(Location(name, False), "a repeated block") for name in blocks]
        self._fixed += [Choice(location, "you named it") for location in named]
        layers = [at.name for at, *_ in (*self._fixed, *self.candidates) if not at.reads_input]
        self._transforms = _transforms_by_layer(options, layers)
        self.taps: dict[Location, T] = {}
        self.reasons: dict[Location, str] = {}
        self._choices: dict[Location, Choice] = {}
        self._parents: dict[Location, object] = {}

    def watch(self, chosen: Iterable[Choice]) -> None:
        """Watch `chosen`, in place of the modules that were chosen before."""
        earlier, self._choices = self._choices, {choice.location: choice for choice in chosen}
        # A head needs a new tap if it is now read in another way.
        ways = {at: _way_of(earlier.get(at)) == _way_of(self._choices.get(at)) for at in self.taps}
        before = {at: tap for at, tap in self.taps.items() if ways[at]}
        in_order = sorted([*self._choices.values(), *self._fixed], key=lambda x: not x[0].layer)
        reasons = {choice.location: choice.reason for choice in in_order}
        places = {at: find_place(self._host.model, at.name) for at in reasons if at not in before}
        new = {at: self._tap(at, place) for at, place in places.items() if place}
        self.taps = {at: tap for at in reasons if (tap := before.get(at) or new.get(at))}
        self.reasons = reasons

    def is_chosen(self, location: Location) -> bool:
        return all(location != choice.location for choice in self._fixed)

    def follow_names(self) -> list[Location]:
        """Move each tap whose name now stands for another module.

        Returns the locations at which more has changed than one module for another of its class.
        """
        model, changed = self._host.model, []
        for location, tap in self.taps.items():
            is_same = module_at(model, tap.place.path) is tap.place.module
            is_lent = tap.module is not tap.place.module
            if is_same and not (is_lent and module_at(model, location.name) is not tap.module):
                continue
            old_parent, place = self._parents[location], find_place(model, location.name)
            if place is not None:
                self.taps[location] = self._tap(location, place)
            is_alike = place is not None and type(place.module) is type(tap.module)
            changed += [] if is_alike and self._parents[location] is old_parent else [location]
        return changed

    def _tap(self, location: Location, place: Place) -> T:
        self._parents[location] = module_at(self._host.model, place.path.rpartition(".")[0])
        transform = self._transforms.get(location.layer)
        is_optional = self._forgives and location not in self._named and transform is None
        source, token = _way_of(self._choices.get(location))
        return self._kind(
            self._host,
            location,
            place,
            transform,
            is_optional=is_optional,
            is_pooled=self._is_pooled,
            source=None if source is None else find_place(self._host.model, source),
            token=None if self._is_pooled else token,
        )


def _way_of(choice: Choice | None) -> tuple[str | None, Pick | None]:
    return (None, None) if choice is None else (choice.source, choice.token)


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


_COLUMNS = "module", "reads", "width", "a row is", "mask", "labels", "why"
_MOST_LINES = 24


def table_line(
    tap: Tap,
    reason: str,
    pool: str | None,
    batch: Batch,
    call: tuple[Rows, Rows] | None,
    mask: str,
) -> tuple[str, ...]:
    """`call` has the rows of one call as the tap gave them and as they were paired with `mask`."""
    start = tap.location.name, "input" if tap.location.reads_input else "output"
    if tap.module is not tap.place.module:
        reason += f"; read at the output of {tap.place.path!r}"
    if call is None:
        return (*start, "", "(no rows yet)", "", "", reason)
    raw, paired = call
    if tap.is_averaged:
        row = "a map's mean"
    elif tap.spatial_axes and not pool:
        row = "a position"
    elif paired.features.ndim > 2:
        row = "a token"
    elif raw.features.ndim > 2 or (pool and paired.keep is not None):
        row = f"a sequence's {pool or 'scored token'}"
    else:
        row = "a sample" if len(raw.features) == batch.count_samples() else "a row of the tensor"
    mask = "none" if paired.keep is None else mask or "as packed"
    labels = "none" if paired.targets is None or batch.targets is None else batch.targets.name
    return (*start, f"{tap.width.value:,}", row, mask, labels, reason)


def table_of(lines: list[tuple[str, ...]]) -> str:
    """The table of `lines`, as plain text with aligned columns."""
    shown = [_COLUMNS, *lines[:_MOST_LINES]]
    widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
    text = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in shown]
    more = [f"and {len(lines) - _MOST_LINES} more"] if len(lines) > _MOST_LINES else []
    return "\n".join(text + more)


_BY_OWNER: WeakKeyDictionary[object, tuple[nn.Module, dict[Location, str]]] = WeakKeyDictionary()


def note_shaping(owner: object, model: nn.Module, rule: str, locations: Iterable[Location]) -> None:
    """Record where `rule` acts, until `owner` notes other locations or is freed."""
    _BY_OWNER[owner] = model, {location.unlabelled: rule for location in locations}


def shaping_of(model: nn.Module) -> dict[Location, str]:
    """The rule that acts on each of the features of `model` that are being shaped."""
    noted = (rules for shaped, rules in _BY_OWNER.values() if shaped is model)
    return {location: rule for rules in noted for location, rule in rules.items()}
