"""The Mercer features of a kernel, and what each responds to (section 4.2.2)."""

from __future__ import annotations

from contextlib import closing
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_fk._analysis.extraction import location_of, options_at
from lightning_fk._capture.host import Host
from lightning_fk._capture.isolation import left_untouched
from lightning_fk._capture.reader import FeatureReader
from lightning_fk._capture.tap import DifferentiableTap
from lightning_fk._messages import Warner
from lightning_fk._stats.decomposition import Location
from lightning_fk._stats.kernel import FeatureKernel, decomposition_of
from lightning_fk._stats.rows import as_rows, check_width, float64_device, unit_length


class MercerFeatures(nn.Module):
    """z ↦ [u₁(z), …, u_rank(z)] (eq. 4.16, 4.18), differentiable in z (eq. 4.19).

    Call it as you would `model`, which it runs in eval mode and reads where the kernel's features
    were read. With no model, call it on features (..., d). The result is (..., k), in the features'
    dtype but float32 at least, and orthonormal on the kernel's sample.

    `first=k` keeps u₁ to u_k (eq. 4.20). `last=k` keeps the k weakest, from u_rank down (eq. 4.21).

    >>> kernel = FeatureKernel.from_features(torch.tensor([[2.0, 0.0], [0.0, 1.0]]) * 2**0.5)
    >>> MercerFeatures(kernel, first=1)(torch.tensor([[6.0, 7.0]])).round().tolist()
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
            self._reader(model).close()  # for the error, if the model has no such module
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
            return (*args, *kwargs.values())[0]  # type: ignore[no-any-return]
        with left_untouched(self.model), closing(self._reader(self.model)) as reader:
            reader.listen()
            self.model(*args, **kwargs)
            ((location, calls),) = reader.take().items()
        if len(calls) != 1:
            raise RuntimeError(
                f"{location.name!r} ran {len(calls)} times in the model's `forward`, and must run "
                "once. Leave `model` out, and pass the features that you compute yourself."
            )
        return calls[0].features

    def _reader(self, model: nn.Module) -> FeatureReader[DifferentiableTap]:
        # Any warning about these rows was given when the kernel was made.
        options, silent = options_at(Location(*self._source)), Warner(is_silent=True)
        return FeatureReader(Host(model, False), options, silent, DifferentiableTap)


class Extremes(NamedTuple):
    most: Tensor  # indices, from the highest value down
    least: Tensor  # indices, from the lowest value up


def extreme_samples(
    kernel: FeatureKernel, features: Tensor, index: int, count: int = 8
) -> Extremes:
    """The `count` rows of `features` (n, d) on which Mercer feature `index` is highest and lowest.

    `index` counts from 0. A feature's sign is a convention, so both ends matter alike.
    """
    _check_index(index, kernel.rank)
    check_how_many(count)
    values = kernel.eigenfunctions(as_rows(features).detach())[:, index]
    order = values.argsort(stable=True)
    order = order[values[order].isfinite()].to(features.device)
    return Extremes(most=order.flip(0)[:count], least=order[:count])


@torch.inference_mode(False)
def excite(
    mercer_features: MercerFeatures,
    index: int,
    start: Tensor,
    bounds: tuple[float | Tensor, float | Tensor],
    *,
    minimize: bool = False,
    steps: int = 200,
    step_size: float = 0.02,
) -> Tensor:
    """Inputs within `bounds` (low, high) that drive Mercer feature `index` up, or down.

    It is projected gradient ascent with Adam from each input of the batch `start`, in steps of
    about `step_size` × (high − low). Returns the best input found from each, shaped like `start`.
    A feature with several rows for an input, such as tokens, is averaged over them.
    """
    # Adam's constants underflow in half precision.
    dtype = torch.promote_types(start.dtype, torch.float32)
    low, high = (
        torch.as_tensor(bound, dtype=dtype, device=start.device).clone() for bound in bounds
    )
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


def check_how_many(count: int) -> None:
    if count < 1:
        raise ValueError(f"`count` must be at least 1, but got {count}.")


def _check_index(index: int, count: int) -> None:
    if not 0 <= index < count:
        raise ValueError(
            f"There is no Mercer feature {index}. Pass an index from 0 to {count - 1}."
        )
