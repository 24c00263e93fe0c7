"""A forward hook that keeps what passes through a module."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._functorch import is_functorch_wrapped_tensor

_CHANNELS_LAST = (nn.Linear, nn.LayerNorm, nn.Embedding)
_CHANNELS_FIRST = (
    nn.Conv1d,
    nn.ConvTranspose1d,
    nn.BatchNorm1d,
    nn.SyncBatchNorm,
    nn.InstanceNorm1d,
    nn.GroupNorm,
    nn.MaxPool1d,
    nn.AvgPool1d,
    nn.AdaptiveMaxPool1d,
    nn.AdaptiveAvgPool1d,
)


class Tap:
    """Keeps the input or the output of `module`, for the calls during which `listening()` holds."""

    def __init__(
        self, name: str, module: nn.Module, listening: Callable[[], bool], *, reads_input: bool
    ) -> None:
        self.name = name
        self.width = 0  # until the module has run
        self._listening = listening
        self._reads_input = reads_input
        self._calls: list[Tensor] = []
        self._handle = module.register_forward_hook(self, with_kwargs=True)

    def __call__(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> None:
        # torch.compile traces this, and would recompile for each value of any counter here.
        if self._listening():
            if self._reads_input:
                features = (*args, *kwargs.values())[0]
            else:
                features = _features_last(self.name, module, output)
            # A later in-place activation would overwrite a mere view.
            self._calls.append(torch.atleast_2d(_dense(features.detach()).clone()))

    def take(self) -> list[Tensor]:
        """The features (batch, ..., d) of each call since the last `take`."""
        # A tensor from inside torch.func's vmap or grad cannot be used outside.
        calls = [call for call in self._calls if not is_functorch_wrapped_tensor(call)]
        self._calls = []
        for features in calls:
            if self.width not in (0, features.shape[-1]):
                raise ValueError(
                    f"The feature width at {self.name!r} changed from {self.width} to "
                    f"{features.shape[-1]}. A kernel has one width: watch a module that is used "
                    "at one place in the model, and whose last dimension does not vary."
                )
            self.width = features.shape[-1]
        return calls

    def remove(self) -> None:
        self._handle.remove()

    def __reduce__(self) -> tuple[Any, ...]:
        # Copying or saving a model takes its hooks along. A copy must not feed our statistics.
        return _Deaf, ()


class _Deaf:
    """What a Tap becomes in a copy of its model."""

    def __call__(self, *_: Any) -> None:
        return None


def may_be_channels_first(layer: nn.Module, model: nn.Module) -> bool:
    """Whether a 3-D output of `layer`, which is read as tokens, could be a 1-D map instead."""
    is_known = isinstance(layer, _CHANNELS_FIRST + _CHANNELS_LAST)
    return not is_known and any(isinstance(module, nn.Conv1d) for module in model.modules())


def _dense(features: Tensor) -> Tensor:
    """The rows of a nested tensor, such as nn.TransformerEncoder makes of a padded batch."""
    return torch.cat(features.unbind()) if features.is_nested else features


def _features_last(name: str, module: nn.Module, output: Any) -> Tensor:
    """A layer's output as (batch, ..., d). A map (batch, channels, ...) gives its spatial mean."""
    if not isinstance(output, Tensor) or output.ndim < 2:
        found = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else type(output)
        raise TypeError(
            f"The layer {name!r} returned {found}, but features must be a tensor (batch, ..., d). "
            "In `layers=`, name a module before, inside or after it that returns one."
        )
    is_map = output.ndim > (2 if isinstance(module, _CHANNELS_FIRST) else 3)
    if is_map and not isinstance(module, _CHANNELS_LAST):
        dtype = torch.promote_types(output.dtype, torch.float32)
        return output.detach().flatten(start_dim=2).mean(dim=2, dtype=dtype)
    return output
