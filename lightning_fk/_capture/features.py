"""Turn what passes through a module into features (batch, ..., d)."""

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


def is_inside_transform(value: Any) -> bool:
    """Whether `value` belongs to torch.func's vmap or grad, outside which it cannot be used."""
    can_tell = isinstance(value, Tensor) and not torch.compiler.is_compiling()
    return can_tell and is_functorch_wrapped_tensor(value)


def head_features(inputs: Tensor) -> Tensor:
    return torch.atleast_2d(dense(inputs))  # type: ignore[no-any-return]


def layer_features(name: str, module: nn.Module, output: Any) -> Tensor:
    """A layer's output. A map (batch, channels, ...) gives its spatial mean."""
    if not isinstance(output, Tensor) or output.ndim < 2:
        found = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else type(output)
        raise TypeError(
            f"The layer {name!r} returned {found}, but features must be a tensor (batch, ..., d). "
            "In `layers=`, name a module before, inside or after it that returns one."
        )
    if is_map(module, output):
        dtype = torch.promote_types(output.dtype, torch.float32)
        return output.flatten(start_dim=2).mean(dim=2, dtype=dtype)
    return dense(output)


def is_map(module: nn.Module, output: Tensor) -> bool:
    has_space = output.ndim > (2 if isinstance(module, _CHANNELS_FIRST) else 3)
    return has_space and not isinstance(module, _CHANNELS_LAST)


def may_be_channels_first(layer: nn.Module, model: nn.Module) -> bool:
    """Whether a 3-D output of `layer`, which is read as tokens, could be a 1-D map instead."""
    is_known = isinstance(layer, _CHANNELS_FIRST + _CHANNELS_LAST)
    return not is_known and any(isinstance(module, nn.Conv1d) for module in model.modules())


def read_as_tokens(name: str) -> str:
    """What to say of a 3-D output that `may_be_channels_first`."""
    return (
        f"The output of {name!r} is read as (batch, tokens, d). If it is (batch, channels, "
        "length), name the convolution or normalisation layer instead."
    )


def dense(features: Tensor) -> Tensor:
    """The rows of a nested tensor, such as nn.TransformerEncoder makes of a padded batch."""
    return torch.cat(features.unbind()) if features.is_nested else features


def check_same_width(name: str, features: Tensor, width: int) -> int:
    """The width of `features`, given that it is `width` or that `width` is still 0."""
    if width not in (0, features.shape[-1]):
        raise ValueError(
            f"The feature width at {name!r} changed from {width} to {features.shape[-1]}. A kernel "
            "has one width: name a module that is used at one place in the model, and whose last "
            "dimension does not vary."
        )
    return features.shape[-1]
