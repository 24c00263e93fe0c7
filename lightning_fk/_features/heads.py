"""Read the affine map Wφ + b that a head applies, if it is one."""

from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from lightning_fk._features.hooks import hooks_paused
from lightning_fk._features.layers import (
    CONVOLUTIONS,
    eval_mode,
    has_lazy_weights,
    is_pointwise_convolution,
)
from lightning_fk._features.sharding import is_sharded, whole
from lightning_fk._features.taps import Tap
from lightning_fk._stats.head import Head
from lightning_fk._torch import float64_device

_PLAIN_FORWARDS = [kind.forward for kind in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)]
# Rounding in float64 is far below this, and any activation far above.
_AFFINE_TOLERANCE = 1e-9


class NotAffineError(ValueError):
    """Says why a head has no weights W and b, as the rest of a sentence about it."""


def applies_its_weight(head: nn.Module) -> bool:
    """Whether the class of `head` is known to apply its `weight` and `bias` to each row."""
    kind = f"{type(head).__module__}.{type(head).__name__}"
    is_plain = type(head).forward in _PLAIN_FORWARDS or kind == "timm.layers.linear.Linear"
    return is_plain and (isinstance(head, nn.Linear) or is_pointwise_convolution(head))


def count_outputs(model: nn.Module, tap: Tap | None) -> int | None:
    """How many outputs the last linear layer or convolution of a head has, or else of `model`."""
    head, kinds = tap.place.module if tap else None, (nn.Linear, CONVOLUTIONS)
    found = [m for m in (model if head is None else head).modules() if isinstance(m, kinds)]
    last = found[-1] if found else head
    return getattr(last, "out_features", getattr(last, "out_channels", None))


def attached_head(tap: Tap) -> Head:
    """The weights of the head that `tap` reads, with their gradients, or a NotAffineError.

    If they are sharded, all ranks must call.
    """
    head = tap.place.module
    # In training mode, merely reading a spectrally normalised weight advances its power iteration.
    with eval_mode(head):
        if not applies_its_weight(head):
            return _measured_head(tap)
        weight, bias = _current(head, "weight"), _current(head, "bias")
    return Head(whole(weight).flatten(start_dim=1), None if bias is None else whole(bias))


def snapshot_head(tap: Tap | None, on_failure: Callable[[Tap, str], None]) -> Head | None:
    """A copy on the CPU, or None. If the weights are sharded, all ranks must call."""
    if tap is None or has_lazy_weights(tap.place.module):
        return None
    if not (tap.width.value or applies_its_weight(tap.place.module)):
        return None
    try:
        with torch.no_grad():
            return attached_head(tap).snapshot()
    except NotAffineError as error:
        on_failure(tap, str(error))
        return None


def _measured_head(tap: Tap) -> Head:
    """b = f(0) and W = f(I) − b for the head f in float64, checked on random rows."""
    head, width, axes = tap.place.module, tap.width.value, tap.spatial_axes
    if isinstance(head, CONVOLUTIONS) and not is_pointwise_convolution(head):
        raise NotAffineError("is a convolution that mixes positions or splits its channels")
    if is_sharded(head) or tap.place.method not in ("", "forward"):
        raise NotAffineError("is sharded or is a method, so it cannot be checked to be affine")
    device = float64_device(next(head.parameters(), torch.empty(0)).device)
    state = {
        name: tensor.to(device, torch.float64 if tensor.is_floating_point() else None, copy=True)
        for name, tensor in chain(head.named_parameters(), head.named_buffers())
    }

    def apply(rows: Tensor) -> Tensor:
        """From (..., d) to (..., k)."""
        inputs = rows.movedim(-1, -1 - axes).contiguous()
        output: Tensor = torch.func.functional_call(head, state, inputs)
        return output.movedim(-1 - axes, -1).reshape(*rows.shape[:-1], -1)

    between = list(tap.shape or (1, width))[1:]
    between = between[1:] if axes else between[:-1]
    try:
        with hooks_paused(head), torch.random.fork_rng([]):
            basis = torch.eye(width + 1, width, dtype=torch.float64, device=device)
            images = apply(basis.view(-1, *[1] * len(between), width)).flatten(1)
            bias = images[-1]
            weight = (images[:-1] - bias).T
            shape, generator = (3, *[min(n, 3) for n in between], width), torch.Generator()
            rows = torch.randn(shape, generator=generator, device="cpu").to(basis)
            rows = rows * basis.new_tensor([0.01, 1, 1000]).view(3, *[1] * (rows.ndim - 1))
            error = (apply(rows) - rows @ weight.T - bias).abs()
    except Exception as cause:
        reason = f"could not be called on its features alone ({type(cause).__name__})"
        raise NotAffineError(reason) from cause
    if not (error <= _AFFINE_TOLERANCE * (rows.abs() @ weight.abs().T + bias.abs().max())).all():
        raise NotAffineError("is not affine in its input")
    return Head(weight, bias if bias.any() or getattr(head, "bias", None) is not None else None)


def _current(head: nn.Module, name: str) -> Any:
    """Hook-based wrappers refresh the attribute only as the head runs, so it lags by a step."""
    for hook in head._forward_pre_hooks.values():
        if isinstance(hook, WeightNorm) and hook.name == name:
            return hook.compute_weight(head)
        if isinstance(hook, SpectralNorm) and hook.name == name:
            return hook.compute_weight(head, do_power_iteration=False)
        if isinstance(hook, BasePruningMethod) and hook._tensor_name == name:
            return hook.apply_mask(head)
    return getattr(head, name)
