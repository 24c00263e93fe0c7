"""Read the affine map Wφ + b that a head applies, if it is one."""

from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from lightning_fk._features.hooks import hooks_paused
from lightning_fk._features.layers import (
    CONVOLUTIONS,
    count_parameters,
    eval_mode,
    has_lazy_weights,
    is_pointwise_convolution,
)
from lightning_fk._features.sharding import is_sharded, whole
from lightning_fk._features.taps import Tap
from lightning_fk._stats.head import Head
from lightning_fk._stats.rows import squared_norm
from lightning_fk._torch import float64_device

Apply = Callable[[Tensor], Tensor]

_PLAIN_FORWARDS = [kind.forward for kind in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)]
# Of the outputs' norm. Rounding is far below the first in float64, and below the second in 8 bits.
_EXACT_TOLERANCE, _ROUGH_TOLERANCE = 1e-9, 0.03
_MOST_WEIGHTS_TO_COPY = 2**22
_UNIT_VECTORS_PER_CALL = 16


class NotAffineError(ValueError):
    """Says why a head has no weights W and b, as the rest of a sentence about it."""


def _applies_its_weight(tap: Tap) -> bool:
    """Whether the head of `tap` is known to apply its `weight` and `bias`, as they are stored."""
    head = tap.module
    kind = f"{type(head).__module__}.{type(head).__name__}"
    is_plain = type(head).forward in _PLAIN_FORWARDS or kind == "timm.layers.linear.Linear"
    is_linear = is_plain and (isinstance(head, nn.Linear) or is_pointwise_convolution(head))
    is_tied = isinstance(head, nn.Embedding) and not tap.reads_input
    return (is_linear or is_tied) and all(map(_holds_floats, head.parameters()))


def _holds_floats(weight: Tensor) -> bool:
    """Whether `weight` is neither complex, quantised nor offloaded."""
    # A quantised subclass may claim a floating dtype. A shard is made whole before it is read.
    is_packed = hasattr(weight, "quant_state") or hasattr(weight, "__tensor_flatten__")
    is_plain = not is_packed or hasattr(weight, "full_tensor")
    return is_plain and weight.is_floating_point() and not weight.is_meta


def count_outputs(model: nn.Module, tap: Tap | None) -> int | None:
    """How many outputs the last linear layer or convolution of a head has, or else of `model`."""
    head, kinds = tap.module if tap else None, (nn.Linear, CONVOLUTIONS)
    found = [m for m in (model if head is None else head).modules() if isinstance(m, kinds)]
    last = found[-1] if found else head
    return getattr(last, "out_features", getattr(last, "out_channels", None))


def attached_head(tap: Tap) -> Head:
    """The weights of the head that `tap` reads, with their gradients, or a NotAffineError.

    If they are sharded, all ranks must call.
    """
    head = tap.module
    # In training mode, merely reading a spectrally normalised weight advances its power iteration.
    # In eval mode, a quantised layer may repack its weights for good.
    quantised = [x for x in head.modules() if not all(map(_holds_floats, x.parameters(False)))]
    with eval_mode(head, but=quantised):
        if not _applies_its_weight(tap):
            return _measured_head(tap)
        weight, bias = _current(head, "weight"), _current(head, "bias")
    return Head(whole(weight).flatten(start_dim=1), None if bias is None else whole(bias))


def snapshot_head(tap: Tap | None, on_failure: Callable[[Tap, str], None]) -> Head | None:
    """A copy on the CPU, or None. If the weights are sharded, all ranks must call."""
    if tap is None or has_lazy_weights(tap.module):
        return None
    is_stored = _applies_its_weight(tap)
    if not (tap.width.value or is_stored):
        return None
    try:
        with torch.no_grad():
            return attached_head(tap).snapshot(copy=is_stored)
    except NotAffineError as error:
        on_failure(tap, str(error))
        return None


def _measured_head(tap: Tap) -> Head:
    """b = f(0) and W = f(I) − b for the head f, checked on random rows.

    A small head is called on a float64 copy of its weights. A large, quantised or offloaded one is
    called as it is, so that W has the head's own precision and is all that takes memory.
    """
    head, width, axes = tap.module, tap.width.value, tap.spatial_axes
    if isinstance(head, CONVOLUTIONS) and not is_pointwise_convolution(head):
        raise NotAffineError("is a convolution that mixes positions or splits its channels")
    if is_sharded(head) or (tap.reads_input and tap.place.method not in ("", "forward")):
        raise NotAffineError("is sharded or is a method, so it cannot be checked to be affine")
    if any(weight.is_complex() for weight in head.parameters()):
        raise NotAffineError("has complex weights")
    is_exact = count_parameters(head) <= _MOST_WEIGHTS_TO_COPY
    is_exact &= all(map(_holds_floats, head.parameters()))
    first = next(head.parameters(), torch.empty(0, device="cpu"))
    device = torch.device("cpu") if first.is_meta else first.device
    dtype, state = first.dtype if first.is_floating_point() else torch.float32, {}
    if is_exact:
        device, dtype = float64_device(device), torch.float64
        for name, tensor in chain(head.named_parameters(), head.named_buffers()):
            state[name] = tensor.to(device).to(
                dtype if tensor.is_floating_point() else tensor.dtype, copy=True
            )

    def apply(rows: Tensor) -> Tensor:
        """From (..., d) to (..., k)."""
        inputs = rows.to(device, dtype).movedim(-1, -1 - axes).contiguous()
        output: Tensor = torch.func.functional_call(head, state, inputs)
        return output.movedim(-1 - axes, -1).reshape(*rows.shape[:-1], -1)

    between = list(tap.shape or (1, width))[1:]
    between = between[1:] if axes else between[:-1]
    try:
        with (
            hooks_paused(head),
            torch.random.fork_rng([]),
            torch.autocast(device.type, enabled=False),
        ):
            found = _on_unit_vectors(apply, width, len(between), is_exact=is_exact)
            error = _relative_error(apply, found, [min(length, 3) for length in between])
    except Exception as cause:
        reason = f"could not be called on its features alone ({type(cause).__name__})"
        raise NotAffineError(reason) from cause
    if not error <= (_EXACT_TOLERANCE if is_exact else _ROUGH_TOLERANCE):
        raise NotAffineError("is not affine in its input")
    assert found.bias is not None
    has_bias = found.bias.any() or getattr(head, "bias", None) is not None
    return found if has_bias else Head(found.weight, None)


def _on_unit_vectors(apply: Apply, width: int, inner_axes: int, *, is_exact: bool) -> Head:
    """The affine map that agrees with `apply` at zero and along each of `width` axes."""
    # In low precision a large bias would drown the weights. A power of two adds no rounding.
    scale, step = (1, width) if is_exact else (256, max(_UNIT_VECTORS_PER_CALL, width // 32))
    shape = -1, *[1] * inner_axes, width
    bias = apply(torch.zeros(width, device="cpu").view(shape)).flatten()
    weight = bias.new_empty(len(bias), width)
    for axes in torch.arange(width, device="cpu").split(step):
        images = apply(scale * one_hot(axes, width).view(shape)).flatten(1)
        weight[:, int(axes[0]) : int(axes[-1]) + 1] = ((images - bias) / scale).T
    return Head(weight, bias)


def _relative_error(apply: Apply, head: Head, between: list[int]) -> float:
    """The largest ‖f(φ) − Wφ − b‖/(‖Wφ‖ + ‖b‖) over three scales of random rows φ."""
    weight, bias, errors = head.weight.detach(), head.bias, []
    assert bias is not None
    generator = torch.Generator()
    for scale in (0.01, 1, 100):
        rows = torch.randn(4, *between, weight.shape[1], generator=generator, device="cpu")
        rows = (scale * rows).to(weight)
        linear = rows @ weight.T
        parts = apply(rows) - linear - bias, linear, bias
        error, *sizes = (squared_norm(part).sqrt() for part in parts)
        errors.append(error / (sizes[0] + sizes[1] + 1e-300))
    return float(torch.stack(errors).max())


def _current(head: nn.Module, name: str) -> Any:
    """Hook-based wrappers refresh the attribute only as the head runs, so it lags by a step."""
    for hook in head._forward_pre_hooks.values():
        if isinstance(hook, WeightNorm) and hook.name == name:
            return hook.compute_weight(head)
        if isinstance(hook, SpectralNorm) and hook.name == name:
            return hook.compute_weight(head, do_power_iteration=False)
        if isinstance(hook, BasePruningMethod) and hook._tensor_name == name:
            return hook.apply_mask(head)
    return getattr(head, name, None)
