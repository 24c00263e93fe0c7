"""Kinds of module: which are single layers, and on which axis each has its features."""

from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd
from torch.nn.parameter import is_lazy

from lightning_fk._features.sharding import whole_shape

_NORMS_OF_THE_LAST_AXES = nn.LayerNorm, nn.RMSNorm
CONVOLUTIONS = _ConvNd
# torch runs these as one kernel when it can, but only if nothing watches their parts.
FUSED = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)
MAP_NORMS = (_NormBase, nn.GroupNorm)
RECURRENT = (nn.RNNBase, nn.RNNCellBase)
_CHANNELS_LAST = (nn.Linear, nn.LayerNorm, nn.RMSNorm, nn.Embedding)
_CHANNELS_FIRST = (
    *(CONVOLUTIONS, *MAP_NORMS),
    *(nn.MaxPool1d, nn.AvgPool1d, nn.AdaptiveMaxPool1d, nn.AdaptiveAvgPool1d),
    *(nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveMaxPool2d, nn.AdaptiveAvgPool2d),
)
_WIDTHS = "out_features", "out_channels", "num_features", "num_channels", "embedding_dim"

Axes = tuple[int, ...]


def is_single_layer(module: nn.Module) -> bool:
    """Whether `module` has weights of its own, and no layer with a matrix inside it."""
    if isinstance(module, FUSED) or has_adapter(module):
        return True
    children = [child for name, child in module.named_children() if name != "parametrizations"]
    has_weights = "parametrizations" in module._modules or any(
        parameter is not None for parameter in module._parameters.values()
    )
    return has_weights and not any(map(has_matrix, children))


def has_matrix(module: nn.Module) -> bool:
    return any(is_lazy(weight) or len(whole_shape(weight)) > 1 for weight in module.parameters())


def multiplies_by_weights(layer: nn.Module) -> bool:
    """Whether a single layer is of a kind that does, or has a weight with two real axes."""
    if isinstance(layer, (nn.Linear, nn.Embedding, CONVOLUTIONS, *FUSED, *RECURRENT)):
        return True
    shapes = (whole_shape(weight) for weight in layer.parameters() if not is_lazy(weight))
    has_axes = any(sum(length > 1 for length in shape) > 1 for shape in shapes)
    return has_axes and not isinstance(layer, nn.LayerNorm)


def has_running_statistics(module: nn.Module) -> bool:
    return any(isinstance(x, _NormBase) and x.track_running_stats for x in module.modules())


def has_lazy_weights(model: nn.Module) -> bool:
    return any(map(is_lazy, chain(model.parameters(), model.buffers())))


@contextmanager
def eval_mode(model: nn.Module, but: Container[nn.Module] = ()) -> Iterator[None]:
    """Switch all modules `but` those given to eval mode, and then give each its own mode back.

    The flags are set directly, since an overridden `train()` may change weights (merging a LoRA
    adapter, say) in a way that does not undo bit for bit.
    """
    modes = {module: module.training for module in model.modules() if module not in but}
    try:
        for module in modes:
            module.training = False
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def has_adapter(module: nn.Module) -> bool:
    names = (name.lower() for name in (*module._modules.keys(), *module._parameters.keys()))
    return any(name.startswith(("lora_a", "lora_b", "lora_up", "lora_down")) for name in names)


def is_pointwise_convolution(module: nn.Module) -> bool:
    if not isinstance(module, CONVOLUTIONS) or module.transposed:
        return False
    is_padded = not isinstance(module.padding, str) and any(module.padding)
    return {*module.kernel_size, *module.stride, module.groups} == {1} and not is_padded


def count_parameters(module: nn.Module) -> int:
    return sum(whole_shape(x).numel() for x in module.parameters() if not is_lazy(x))


def trains(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def spatial_axes_of_input(head: nn.Module) -> int:
    """How many axes follow the features in the input of `head`: 2 for a Conv2d, 0 for a Linear."""
    for module in head.modules():
        if isinstance(module, CONVOLUTIONS):
            return len(module.kernel_size)
        if isinstance(module, nn.Linear):
            return 0
    weight = getattr(head, "weight", None)
    return 2 if isinstance(weight, Tensor) and len(whole_shape(weight)) == 4 else 0


def widths_of(module: nn.Module) -> set[int]:
    """The width of the features that a layer of torch's own gives, if it is one."""
    shape = getattr(module, "normalized_shape", None)
    widths = [vars(module).get(name) for name in _WIDTHS]
    widths += shape[-1:] if isinstance(shape, tuple) else []
    return {width for width in widths if isinstance(width, int)}


class Layout:
    """Tells a layer's maps from its tokens, by the widths of the layers that made them."""

    def __init__(self, module: nn.Module, model: nn.Module) -> None:
        self.is_unclear = False
        self._module = module
        makers = _with_widths(module.modules())
        if not makers:  # An activation keeps the shape of the layer before it.
            modules = list(model.modules())
            makers = _with_widths(modules[: modules.index(module)])[-1:]
        self._first = {w for m in makers if _puts_channels_first(m) for w in widths_of(m)}
        self._last = {w for m in makers if not _puts_channels_first(m) for w in widths_of(m)}
        self._latest = widths_of(makers[-1]) if makers else set()
        self._has_sequence_maps = any(isinstance(other, nn.Conv1d) for other in model.modules())
        self._known: dict[int, Axes] = {}

    def axes_of_space(self, output: Tensor, *, remember: bool) -> Axes:
        """The axes that a map's features are the mean over. Rows and tokens have none.

        What is remembered holds for later outputs, whose length may happen to equal a width.
        """
        if output.ndim < 3 or output.is_nested:
            return ()
        if output.ndim in self._known:
            return self._known[output.ndim]
        axes, is_unclear = self._axes_of(output.shape)
        if remember:
            self._known[output.ndim], self.is_unclear = axes, is_unclear
        return axes

    def doubt_about(self, name: str) -> str:
        """What to say of a layout that `is_unclear`."""
        if self._known.keys() == {3}:
            read, other = "(batch, tokens, d)", "(batch, channels, length)"
            remedy = "out.mean(dim=2)"
        else:
            read, other = "(batch, channels, height, width)", "(batch, height, width, channels)"
            remedy = "out.mean(dim=(1, 2))"
        return (
            f"The output of {name!r} is read as {read}. If it is {other}, name it in `layers=` and "
            f"pass `transform={{{name!r}: lambda out: {remedy}}}`."
        )

    def _axes_of(self, shape: tuple[int, ...]) -> tuple[Axes, bool]:
        module, after_channels = self._module, tuple(range(2, len(shape)))
        if len(shape) > 3 and isinstance(module, _NORMS_OF_THE_LAST_AXES):
            is_last = module.normalized_shape == shape[-1:] and not _puts_channels_first(module)
            return () if is_last else after_channels, False
        if isinstance(module, _CHANNELS_FIRST + _CHANNELS_LAST):
            return after_channels if isinstance(module, _CHANNELS_FIRST) else (), False
        widths = self._first | self._last
        if len(shape) == 3:
            is_first, is_last = shape[1] in self._first, shape[-1] in widths
        else:
            is_first, is_last = shape[1] in widths, shape[-1] in self._last
        if is_first and is_last:
            is_first, is_last = shape[1] in self._latest, shape[-1] in self._latest
        if len(shape) == 3:
            is_unclear = is_first == is_last and self._has_sequence_maps
            return after_channels if is_first and not is_last else (), is_unclear
        # As in (batch, frames, channels, height, width), where each frame then gives a row.
        inner = [axis for axis in range(2, len(shape) - 1) if shape[axis] in self._first]
        if inner and not (is_first or is_last):
            return tuple(range(inner[0] + 1, len(shape))), len(inner) > 1
        before_channels = tuple(range(1, len(shape) - 1))
        is_unclear = is_first and (is_last or (len(shape) > 4 and shape[2] in self._latest))
        return before_channels if is_last and not is_first else after_channels, is_unclear


def _with_widths(modules: Iterable[nn.Module]) -> list[nn.Module]:
    return [module for module in modules if is_single_layer(module) and widths_of(module)]


def _puts_channels_first(module: nn.Module) -> bool:
    # timm and transformers subclass LayerNorm for maps, and permute the axes inside.
    says_so = getattr(module, "data_format", None) == "channels_first"
    return says_so or isinstance(module, _CHANNELS_FIRST) or "2d" in type(module).__name__.lower()
