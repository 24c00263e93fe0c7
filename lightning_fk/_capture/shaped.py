"""Which features are being shaped, so that the monitor does not advise a penalty that is on."""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

from torch import nn

from lightning_fk._stats.decomposition import Location

_BY_OWNER: WeakKeyDictionary[object, tuple[nn.Module, dict[Location, str]]] = WeakKeyDictionary()


def note_shaping(owner: object, model: nn.Module, rule: str, locations: Iterable[Location]) -> None:
    """Record where `rule` acts, until `owner` notes other locations or is freed."""
    _BY_OWNER[owner] = model, {location.unlabelled: rule for location in locations}


def shaping_of(model: nn.Module) -> dict[Location, str]:
    """The rule that acts on each of the features of `model` that are being shaped."""
    noted = (rules for shaped, rules in _BY_OWNER.values() if shaped is model)
    return {location: rule for rules in noted for location, rule in rules.items()}
