"""The Mercer features of a kernel, and what each responds to (section 4.2.2)."""

from __future__ import annotations

from contextlib import closing, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_fk._analysis.extraction import location_of, options_at
from lightning_fk._analysis.loaders import with_tensors
from lightning_fk._arguments import check_count
from lightning_fk._features.capture import Capture
from lightning_fk._features.choice import Stage
from lightning_fk._features.host import Host
from lightning_fk._features.taps import DifferentiableTap
from lightning_fk._messages import Warner
from lightning_fk._probe.runner import Runner
from lightning_fk._stats.decomposition import Location
from lightning_fk._stats.kernel import FeatureKernel, decomposition_of
from lightning_fk._stats.rows import Array, as_rows, as_tensor, check_width, unit_length
from lightning_fk._torch import float64_device


class MercerFeatures(nn.Module):
    """A differentiable module from an input z to a kernel's eigenfunctions u₁(z), u₂(z), and so on.

    These are the Mercer features (eq. 4.16 to 4.19), which are orthonormal on the kernel's sample.
    Call the module as you would `model`. It returns a tensor (..., k), in the features' dtype but
    float32 at least.

    Args:
        kernel: The kernel whose eigenfunctions are computed.
        model: The network, which is run in eval mode and read where the kernel's features were
            read. With None, call the module on features (..., d).
        first: Keeps only this many of the strongest, from u₁ on (eq. 4.20).
        last: Keeps only this many of the weakest, from the very weakest on (eq. 4.21).

    Examples:
        >>> import torch, lightning_fk as fk
        >>> kernel = fk.FeatureKernel.from_features(torch.tensor([[2.0, 0.0], [0.0, 1.0]]) * 2**0.5)
        >>> fk.analysis.MercerFeatures(kernel, first=1)(torch.tensor([[6.0, 7.0]])).round().tolist()
        [[3.0]]
    """

    __module__ = "lightning_fk.analysis"

    def __init__(
        self,
        kernel: FeatureKernel,
        model: nn.Module | None = None,
        *,
        first: int | None = None,
        last: int | None = None,
    ) -> None:
        super().__init__()
        if first is not None and last is not None:
            raise ValueError("Keep the `first` or the `last` features, but not both.")
        columns = torch.arange(kernel.rank)
        if first is not None:
            columns = columns[: checked_count(kernel, "first", first)]
        if last is not None:
            columns = columns.flip(0)[: checked_count(kernel, "last", last)]
        self.model = model
        self._source: tuple[Any, ...] = location_of(kernel)[:2]
        if model is not None:
            self._capture(model)[0].close()  # for the error, if the model has no such module
        self._normalize = kernel.normalized
        # As buffers, these would be rounded by `.float()` or `.half()`, which the weakest features
        # do not survive. Copies are ordinary tensors even if the kernel is from inference mode.
        with torch.inference_mode(False):
            self._origin = decomposition_of(kernel).origin.clone()
            self._whitening = decomposition_of(kernel).whitening[:, columns].clone()

    def get_extra_state(self) -> dict[str, Any]:
        return {"origin": self._origin, "whitening": self._whitening, "normalize": self._normalize}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._origin, self._whitening = state["origin"], state["whitening"]
        self._normalize = state["normalize"]

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        features = self._features(*args, **kwargs)
        rows = as_rows(unit_length(features) if self._normalize else features)
        check_width(rows.shape[1], len(self._origin))
        device = float64_device(features.device)
        self._origin, self._whitening = self._origin.to(device), self._whitening.to(device)
        values = (rows - self._origin) @ self._whitening
        values = values.to(torch.promote_types(features.dtype, torch.float32)).to(features.device)
        return values.reshape(*features.shape[:-1], values.shape[1])

    def _features(self, *args: Any, **kwargs: Any) -> Tensor:
        if self.model is None:
            return as_tensor((*args, *kwargs.values())[0])
        has_gradients = torch.is_grad_enabled()
        capture, runner = self._capture(self.model)
        args, kwargs = with_tensors((args, kwargs), self.model)
        # cuDNN has no backward pass for a recurrent layer in eval mode.
        is_recurrent = any(isinstance(module, nn.RNNBase) for module in self.model.modules())
        avoids_cudnn = has_gradients and is_recurrent
        with (
            closing(capture),
            runner.isolated(None),
            torch.set_grad_enabled(has_gradients),
            torch.backends.cudnn.flags(enabled=False) if avoids_cudnn else nullcontext(),
            capture.step(None, Stage.PROBE) as step,
        ):
            self.model(*args, **kwargs)
            ((location, calls),) = step.rows().items()
        if len(calls) != 1:
            raise RuntimeError(
                f"{location.name!r} ran {len(calls)} times in the model's `forward`, and must run "
                "once. Leave `model` out, and pass the features that you compute yourself."
            )
        return calls[0].features

    def _capture(self, model: nn.Module) -> tuple[Capture[DifferentiableTap], Runner]:
        # Any warning about these rows was given when the kernel was made.
        options, silent = options_at(Location(*self._source)), Warner(is_silent=True)
        runner = Runner(host := Host(model, False))
        return Capture(host, options, runner, silent, DifferentiableTap), runner


class Extremes(NamedTuple):
    most: Tensor  # indices, from the highest value down
    least: Tensor  # indices, from the lowest value up


def extreme_samples(kernel: FeatureKernel, features: Array, index: int, count: int = 8) -> Extremes:
    """Find the rows on which one Mercer feature is highest and lowest.

    A feature's sign is a convention, so both ends matter alike.

    Args:
        kernel: The kernel whose Mercer feature is used.
        features: The rows (n, d) to search.
        index: Which Mercer feature, where 0 is the strongest.
        count: How many rows to take from each end.

    Returns:
        A named tuple of indices into `features`. `most` runs from the highest value down, and
            `least` from the lowest up.

    Examples:
        >>> import torch, lightning_fk as fk
        >>> features = torch.tensor([[1.0, 0.0], [-4.0, 0.0], [3.0, 0.0]])
        >>> kernel = fk.FeatureKernel.from_features(features)
        >>> fk.analysis.extreme_samples(kernel, features, index=0, count=1)
        Extremes(most=tensor([2]), least=tensor([1]))
    """
    _check_index(index, kernel.rank)
    check_count("count", count, least=1)
    features = as_tensor(features)
    values = kernel.eigenfunctions(as_rows(features).detach())[:, index]
    order = values.argsort(stable=True)
    order = order[values[order].isfinite()].to(features.device)
    return Extremes(most=order.flip(0)[:count], least=order[:count])


@torch.inference_mode(False)
def excite(
    mercer_features: MercerFeatures,
    index: int,
    start: Array,
    bounds: tuple[float | Array, float | Array],
    *,
    minimize: bool = False,
    steps: int = 200,
    step_size: float = 0.02,
) -> Tensor:
    """Search for inputs that drive one Mercer feature up or down, by gradient ascent with Adam.

    A feature with several rows for one input, such as tokens, is averaged over them.

    Args:
        mercer_features: The module from inputs to Mercer features.
        index: Which of its outputs, from 0.
        start: A batch of inputs to start from.
        bounds: The range (low, high) within which the inputs stay.
        minimize: Drives the feature down.
        steps: The number of steps.
        step_size: The rough size of a step, as a share of high − low.

    Returns:
        The best input that was found from each start, shaped like `start`.

    Examples:
        >>> import torch, lightning_fk as fk
        >>> kernel = fk.FeatureKernel.from_features(torch.tensor([[2.0, 0.0], [0.0, 1.0]]))
        >>> mercer = fk.analysis.MercerFeatures(kernel)
        >>> fk.analysis.excite(mercer, 0, torch.zeros(1, 2), bounds=(-1, 1), steps=50).tolist()
        [[1.0, 0.0]]
    """
    if not isinstance(start, Tensor):
        start = with_tensors(as_tensor(start).numpy(), mercer_features)
        assert isinstance(start, Tensor)
    # Adam's constants underflow in half precision.
    dtype = torch.promote_types(start.dtype, torch.float32)
    low, high = (as_tensor(bound).to(dtype).to(start.device, copy=True) for bound in bounds)
    if not (start.is_floating_point() and ((high - low).isfinite() & (low < high)).all()):
        raise ValueError(
            "Gradient ascent needs floating-point inputs and finite bounds (low, high) with "
            "low < high. Pass the range of your inputs."
        )
    position = ((start.detach() - low) / (high - low)).clamp(0, 1).requires_grad_()
    optimizer = torch.optim.Adam([position], lr=step_size, maximize=True)
    best, best_score = start.detach().clone(), torch.full((len(start),), -torch.inf).to(low)
    for _ in range(steps + 1):
        with torch.enable_grad():
            inputs = torch.lerp(low, high, position).to(start.dtype)
            values = mercer_features(inputs)
            _check_index(index, values.shape[-1])
            score = values[..., index].reshape(len(start), -1).mean(dim=1) * (-1 if minimize else 1)
            # Unlike `backward`, this leaves the gradients of the model's parameters alone.
            (position.grad,) = torch.autograd.grad(score.sum(), position)
        with torch.no_grad():
            is_better = score > best_score
            best[is_better], best_score[is_better] = inputs[is_better], score[is_better].to(low)
            optimizer.step()
            position.clamp_(0, 1)
    return best


def checked_count(kernel: FeatureKernel, name: str, count: int) -> int:
    if not 1 <= count <= kernel.rank:
        raise ValueError(
            f"`{name}={count}` is out of range: the kernel has {kernel.rank} directions with a "
            f"nonzero eigenvalue. Pass a number from 1 to {kernel.rank}."
        )
    return count


def _check_index(index: int, count: int) -> None:
    if not 0 <= index < count:
        raise ValueError(
            f"There is no Mercer feature {index}. Pass an index from 0 to {count - 1}."
        )
