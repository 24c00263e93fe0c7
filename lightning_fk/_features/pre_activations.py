"""Find the hidden layers that feed an activation, whether that is a module or a function."""

from collections.abc import Iterator

from torch import nn

from lightning_fk._features import layers
from lightning_fk._features.choice import Choice
from lightning_fk._features.flow import union
from lightning_fk._features.modules import is_within
from lightning_fk._features.trace import Trace
from lightning_fk._stats.decomposition import Location

_NORMS = (*layers.MAP_NORMS, nn.LayerNorm, nn.RMSNorm)
_NO_PRE_ACTIVATIONS = (nn.Embedding, nn.MultiheadAttention, *layers.RECURRENT)


def candidates_in(module: nn.Module, prefix: str = "") -> Iterator[Choice]:
    """The layers of `module` that a step may show to feed an activation."""
    for name, child in module.named_children():
        if isinstance(child, nn.TransformerEncoderLayer):
            yield _choice(f"{prefix}{name}.linear1")
        elif isinstance(child, nn.TransformerEncoder) or not layers.is_single_layer(child):
            yield from candidates_in(child, f"{prefix}{name}.")
        elif not isinstance(child, _NO_PRE_ACTIVATIONS) and (
            isinstance(child, _NORMS) or layers.multiplies_by_weights(child)
        ):
            yield _choice(prefix + name)


def pre_activations(trace: Trace, candidates: list[Choice]) -> tuple[Choice, ...]:
    """Those `candidates` that are the last before an activation, with later weights behind it."""
    outcome, names = trace.outcome(), {choice.location.name for choice in candidates}
    live = trace.calls_in(outcome.live)
    hidden = trace.activated & outcome.live & union(call.behind for call in live)
    found, normalised = set(), 0
    for call in trace.calls:
        is_norm = isinstance(call.module, _NORMS) and call.path in names
        # A norm that applies the activation itself has no output from before it.
        if is_norm and call.input and (fed := call.input.flow.last & hidden & ~call.activated):
            found.add(call.path)
            normalised |= fed
    found |= {call.path for call in trace.calls_in(hidden & ~normalised)}
    # The trace does not look inside torch's own transformer layers.
    fused = (call.path for call in live if isinstance(call.module, layers.FUSED))
    found |= {name for path in fused for name in names if is_within(name, path)}
    return tuple(choice for choice in candidates if choice.location.name in found)


def _choice(name: str) -> Choice:
    return Choice(Location(name, False), "it feeds an activation")
