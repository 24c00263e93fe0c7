"""Turn what passes through a module into features (batch, ..., d)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_CHANNELS_LAST = (nn.Linear, nn.LayerNorm, nn.RMSNorm, nn.Embedding)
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


def is_inside_transform() -> bool:
    """Whether torch.func's vmap or grad is running, outside which its tensors cannot be used."""
    return not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active()


def is_in_backward() -> bool:
    """As when activation checkpointing runs a module again."""
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1


def head_features(head: nn.Module, inputs: Tensor) -> Tensor:
    """The head's input with the features last. A convolution has one row for each position."""
    if isinstance(head, CONVOLUTIONS):
        inputs = inputs.movedim(-1 - len(head.kernel_size), -1)
    inputs = dense(inputs)
    return inputs if inputs.ndim > 1 else inputs[None]


def first_tensor(name: str, output: Any) -> Tensor:
    """A layer's output, or in a tuple, dict or model output the first real tensor of 2 or more
    dimensions. That passes over a loss, and is the hidden states of an RNN or a transformer."""
    if isinstance(output, Tensor) and output.ndim:
        return output
    for leaf in pytree.tree_leaves(output):
        if isinstance(leaf, Tensor) and leaf.ndim > 1 and leaf.is_floating_point():
            return leaf
    raise NoFeaturesError(name, type(output).__name__)


def with_replaced(output: Any, old: Tensor, new: Tensor) -> Any:
    """`output` with `new` in the place of its tensor `old`."""
    if new is old:
        return output
    if output is old:
        return new
    return pytree.tree_map(lambda leaf: new if leaf is old else leaf, output)


def layer_features(module: nn.Module, output: Tensor) -> Tensor:
    """A map (batch, channels, ...) gives its spatial mean."""
    if is_map(module, output):
        dtype = torch.promote_types(output.dtype, torch.float32)
        return output.flatten(start_dim=2).mean(dim=2, dtype=dtype)
    return dense(output)


def transformed(name: str, transform: Callable[[Any], Tensor], output: Any) -> Tensor:
    features = transform(output)
    if not isinstance(features, Tensor) or not features.ndim:
        raise NoFeaturesError(name, f"{type(features).__name__} from `transform`")
    return features


def is_map(module: nn.Module, output: Tensor) -> bool:
    has_space = output.ndim > (2 if isinstance(module, _CHANNELS_FIRST) else 3)
    if has_space and isinstance(module, nn.LayerNorm | nn.RMSNorm):
        # timm and transformers subclass these for maps, and permute the axes inside.
        says_so = getattr(module, "data_format", None) == "channels_first"
        is_last = module.normalized_shape == output.shape[-1:]
        return says_so or "2d" in type(module).__name__.lower() or not is_last
    return has_space and not isinstance(module, _CHANNELS_LAST)


def may_be_channels_first(layer: nn.Module, model: nn.Module) -> bool:
    """Whether a 3-D output of `layer`, which is read as tokens, could be a 1-D map instead."""
    is_known = isinstance(layer, _CHANNELS_FIRST + _CHANNELS_LAST)
    return not is_known and any(isinstance(module, nn.Conv1d) for module in model.modules())


def dense(features: Tensor) -> Tensor:
    """The rows of a nested tensor, such as nn.TransformerEncoder makes of a padded batch."""
    return torch.cat(features.unbind()) if features.is_nested else features


class Width:
    """The width of one module's features, which is 0 until it has run and then may not change."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.value = 0

    def checked(self, features: Tensor) -> Tensor:
        if features.ndim == 1:
            # A model that calls `squeeze()` drops the batch axis of a last batch of one row.
            if len(features) != self.value:
                raise NoFeaturesError(self.name, f"shape {tuple(features.shape)}")
            features = features[None]
        if self.value not in (0, features.shape[-1]):
            raise ValueError(
                f"The feature width at {self.name!r} changed from {self.value} to "
                f"{features.shape[-1]}. A kernel has one width: name a module that is used at one "
                "place in the model, and whose last dimension does not vary."
            )
        self.value = features.shape[-1]
        return features


class NoFeaturesError(TypeError):
    """Takes the name of a layer, and what it returned."""

    def __str__(self) -> str:
        name, found = self.args
        return (
            f"The layer {name!r} returned {found}, but features must be a tensor (batch, ..., d). "
            "In `layers=`, name a module that returns one, or pass a `transform=`."
        )
