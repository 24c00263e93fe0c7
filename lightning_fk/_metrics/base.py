"""torchmetrics machinery for a state of moments: float64, lazily shaped, pooled by all-reduce."""

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import astuple
from typing import Any, ClassVar

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_fk._arguments import plain
from lightning_fk._messages import Warner
from lightning_fk._ranks import Ranks
from lightning_fk._stats.decomposition import Decomposition
from lightning_fk._stats.head import DEFAULT_RELATIVE_RIDGE, Head, Ridge, share_head
from lightning_fk._stats.moments import Moments, rows_per_chunk
from lightning_fk._stats.rows import (
    DEFAULT_MAX_WIDTH,
    check_affordable,
    check_width,
    flat_rows,
    unit_length,
)
from lightning_fk._stored import check_format_version, metric_state
from lightning_fk._torch import float64_device

_FORMAT_VERSION = 1
# Each update goes through the list of the batches that wait.
_MOST_WAITING = 64


class MomentMetric(Metric):
    """A Metric that has, for each name in `_parts`, states for `Moments` and for batches that wait.

    torchmetrics shares and copies those tensors and lists, so none is ever changed in place.

    A MetricCollection shares state between metrics whose states have the same names and close
    values after one batch. So subclasses must differ in state names if they differ in `update`.
    """

    is_differentiable = False
    higher_is_better = None
    full_state_update = False

    _parts: tuple[str, ...] = ("sample",)
    __jit_ignored_attributes__: ClassVar = [*Metric.__jit_ignored_attributes__, "_parts"]

    def __init__(
        self,
        *,
        num_features: int | None = None,
        max_width: int | None = DEFAULT_MAX_WIDTH,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if num_features is not None and (not isinstance(num_features, int) or num_features < 1):
            raise ValueError(
                f"`num_features` must be a positive integer, but got {num_features!r}. "
                "Leave it out to take the width from the first update."
            )
        if self.dist_sync_fn is not None:
            raise ValueError(
                "`dist_sync_fn` is a gathering function, and these Metrics pool by all-reduce. "
                "Leave it out, and choose the ranks with `process_group=`."
            )
        check_affordable(num_features or 0, max_width)
        self.num_features = num_features
        self.max_width = plain(max_width)
        self._warned: set[str] = set()
        for part in self._parts:
            for name, default in Moments.empty()._asdict().items():
                self.add_state(f"{part}_{name}", default)
            self.add_state(f"{part}_waiting", [])

    @torch.jit.unused
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Add a batch to the state, and return the value of that batch alone."""
        # The inherited method resets the state first, and would lose it on a bad batch.
        if self._is_synced:
            raise RuntimeError("This Metric is synced. Call `unsync()` before `forward`.")
        batch = copy.copy(self)
        batch.reset()
        batch._to_sync = self.dist_sync_on_step
        batch.update(*args, **kwargs)
        self._reduce_states(batch._copy_state_dict())
        self._forward_cache = batch.compute()
        return self._forward_cache

    def reset(self) -> None:
        # The inherited method empties lists in place, and others may share them.
        for part in self._parts:
            setattr(self, f"{part}_waiting", [])
        super().reset()

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Plot `compute()`, or `val`: one result or a list of them. Returns (figure, axes)."""
        return self._plot(val, ax)

    def state_dict(  # type: ignore[override]
        self, destination: dict[str, Any] | None = None, prefix: str = "", keep_vars: bool = False
    ) -> dict[str, Any]:
        """Empty unless `persistent(True)` was called; then whole `Moments`, and a version."""
        state = super().state_dict(destination, prefix, keep_vars)
        if any(self._persistent.values()):
            for part in self._parts:
                for name in _state_names(part):
                    del state[prefix + name]
                moments = self._moments(part).as_data()
                state.update({f"{prefix}{part}_{name}": value for name, value in moments.items()})
            state[f"{prefix}format_version"] = torch.tensor(_FORMAT_VERSION)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state if "_warned" in state else metric_state(state))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        version = int(state_dict.pop(f"{prefix}format_version", _FORMAT_VERSION))
        check_format_version(f"The stored state of {type(self).__name__}", version, _FORMAT_VERSION)
        has_state = any(prefix + name in state_dict for name in self._defaults)
        for part in self._parts if has_state else ():
            self._store(part, _pop_stored(state_dict, prefix + part))
        super()._load_from_state_dict(state_dict, prefix, *args)
        if has_state:
            self._computed, self._update_count = None, max(self._update_count, 1)

    def _moments(self, part: str = "sample") -> Moments:
        """Of all rows so far, after which none waits."""
        moments = _all_moments(vars(self), part)
        self._store(part, moments)
        return moments

    def _store(self, part: str, moments: Moments, waiting: Sequence[Tensor] = ()) -> None:
        # Module's `__setattr__` would cost more than the rest of an update.
        vars(self).update(zip(_state_names(part), [*moments, list(waiting)], strict=True))

    def _checked_rows(self, features: Tensor) -> Tensor:
        rows = flat_rows(features, self.max_width)
        self._check_width(rows.shape[1])
        return rows.detach()

    def _check_width(self, found: int) -> None:
        widths = (vars(self)[f"{part}_mean"].numel() for part in self._parts)
        if found and (width := self.num_features or max(widths)):
            check_width(found, width)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _add(self, rows: Tensor, part: str) -> None:
        *moments, waiting = map(vars(self).__getitem__, _state_names(part))
        (count, width), known = rows.shape, Moments(*moments)
        if count >= (chunk := rows_per_chunk(width)):
            self._store(part, self._moments(part).plus(rows))
            return
        if not known.width:
            known = Moments.empty(width, rows.device)
        elif sum(map(Tensor.numel, waiting)) >= chunk * width or len(waiting) >= _MOST_WAITING:
            known, waiting = known.plus_batches(waiting), []
        # The caller may reuse the memory of its rows.
        copied = known.mean.new_empty(count, width, dtype=rows.dtype).copy_(rows)
        self._store(part, known, [*waiting, copied])

    def _warn_of_nonfinite_rows(self) -> None:
        count = sum(int(self._moments(part).nonfinite_rows) for part in self._parts)
        Warner(self._warned).nonfinite_rows(count, type(self).__name__)

    def _ranks(self, process_group: Any) -> Ranks:
        """On the accelerator that the features were on, or else where the Metric was put."""
        means = (self._moments(part).mean for part in self._parts)
        device = next((mean.device for mean in means if not mean.is_cpu), self.device)
        return Ranks.of(process_group or self.process_group, device)

    def _reduce_states(self, incoming_state: dict[str, Any]) -> None:
        for part in self._parts:
            if f"{part}_scatter" in incoming_state:  # It is a `state_dict`.
                incoming = _pop_stored(dict(incoming_state), part)
            else:
                incoming = _all_moments(incoming_state, part)
            self._check_width(incoming.width)
            self._store(part, self._moments(part).merge(incoming))
        self._update_count += 1
        self._computed = None

    def _sync_dist(self, dist_sync_fn: Any = None, process_group: Any = None) -> None:
        # The inherited all-gather takes ranks × d² memory, and aborts on a rank with no rows.
        ranks = self._ranks(process_group)
        for part in self._parts:
            self._store(part, self._moments(part).pooled(ranks))

    def _copy_state_dict(self) -> dict[str, Any]:
        # No state is changed in place, so a reference is as safe as a copy.
        for part in self._parts:
            self._moments(part)  # Or each holder would add the waiting rows again.
        return self.metric_state

    def _apply(self, fn: Callable[[Tensor], Tensor], exclude_state: Sequence[str] = "") -> Metric:
        """Follow the owning module to another device, but never to another dtype."""
        self._device = fn(torch.zeros(1, device=self.device)).device
        for name, state in self._copy_state_dict().items():
            if isinstance(state, Tensor):
                setattr(self, name, state.to(float64_device(self._device)))
        return self

    def _wrap_compute(self, compute: Callable[..., Any]) -> Callable[..., Any]:
        """Keep a vector of one element a vector, which torchmetrics would squeeze."""
        squeezing = super()._wrap_compute(compute)

        @functools.wraps(compute)
        def wrapped() -> Any:
            # Other ranks may have had updates since, and would wait for this one.
            if self._to_sync and self.distributed_available_fn():
                self._computed = None
            return torch.atleast_1d(squeezing()) if self._returns_vector() else squeezing()

        return wrapped

    def _returns_vector(self) -> bool:  # TorchScript would try to compile a property.
        return False


class HeadMetric(MomentMetric):
    """A MomentMetric that also holds a copy of the head of the last update."""

    weight: Tensor
    bias: Tensor

    def __init__(
        self,
        ridge: float | None = None,
        *,
        relative_ridge: float = DEFAULT_RELATIVE_RIDGE,
        num_features: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_features=num_features, **kwargs)
        self._ridges = plain(astuple(Ridge(ridge, relative_ridge)))  # Plain data, for pickles.
        # As states, they reach the other members of a MetricCollection's compute group.
        self.add_state("weight", torch.empty(0))
        self.add_state("bias", torch.empty(0))

    def _head(self) -> Head | None:
        bias = self.bias if self.bias.numel() else None
        return Head(self.weight, bias) if self.weight.numel() else None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _add_batch(self, features: Tensor, weight: Tensor, bias: Tensor | None, part: str) -> None:
        rows = self._checked_rows(features)
        head = Head.of(weight, bias, rows.shape[1])
        self._add(rows, part)
        # Weights change in place before `compute`, and by way of `.data` no version counter tells.
        self.weight = head.weight.clone()
        self.bias = torch.empty(0) if head.bias is None else head.bias.clone()

    def _decomposition(self) -> Decomposition | None:
        """The result, or None if no batch of the sample has been seen."""
        self._warn_of_nonfinite_rows()
        if self._head() is None or not self._moments().width:
            return None
        holdout = self._moments("holdout") if "holdout" in self._parts else None
        return Decomposition(self._moments(), self._head(), holdout, Ridge(*self._ridges))

    def _reduce_states(self, incoming_state: dict[str, Any]) -> None:
        super()._reduce_states(incoming_state)
        if incoming_state["weight"].numel():
            self.weight, self.bias = incoming_state["weight"], incoming_state["bias"]

    def _sync_dist(self, dist_sync_fn: Any = None, process_group: Any = None) -> None:
        super()._sync_dist(dist_sync_fn, process_group)
        if head := share_head(self._head(), self._ranks(process_group)):
            self.weight, self.bias = head.weight, torch.empty(0) if head.bias is None else head.bias


class SpectrumMetric(MomentMetric):
    """A MomentMetric of the features alone."""

    def __init__(
        self,
        *,
        centered: bool = False,
        normalize: bool = False,
        num_features: int | None = None,
        **kwargs: Any,
    ) -> None:
        self._parts = ("unit",) if normalize else ("sample",)
        super().__init__(num_features=num_features, **kwargs)
        self.centered = bool(centered)
        self.normalize = bool(normalize)

    def update(self, features: Tensor, *, holdout: bool = False) -> None:
        """Add a batch of rows.

        Args:
            features: A tensor (..., d), with one row for each leading index.
            holdout: Skips these rows, which are meant for a bound in the same collection.
        """
        if not holdout:
            rows = self._checked_rows(features)
            self._add(unit_length(rows) if self.normalize else rows, *self._parts)

    def _decomposition(self) -> Decomposition | None:
        """The result, or None if no batch has been seen."""
        self._warn_of_nonfinite_rows()
        moments = self._moments(*self._parts)
        unit = moments if self.normalize else None
        return Decomposition(moments, centered=self.centered, unit=unit) if moments.width else None


def _all_moments(states: dict[str, Any], part: str) -> Moments:
    *moments, waiting = (states[name] for name in _state_names(part))
    return Moments(*moments).plus_batches(waiting) if waiting else Moments(*moments)


def _pop_stored(state_dict: dict[str, Any], part: str) -> Moments:
    names = Moments.empty().as_data()
    return Moments.from_data({name: state_dict.pop(f"{part}_{name}") for name in names})


@functools.cache
def _state_names(part: str) -> list[str]:
    return [f"{part}_{name}" for name in (*Moments._fields, "waiting")]
