"""A forward hook that keeps what passes through a module."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_fk._features import values
from lightning_fk._features.flow import Pick
from lightning_fk._features.hooks import Hook
from lightning_fk._features.host import Host
from lightning_fk._features.layers import Axes, Layout, spatial_axes_of_input
from lightning_fk._features.modules import Place
from lightning_fk._features.options import Function
from lightning_fk._features.references import OWN, Referee, Standing
from lightning_fk._features.values import Packing, Width
from lightning_fk._stats.decomposition import Location
from lightning_fk._stats.rows import Rows
from lightning_fk._torch import hidden_from_dispatch_modes, is_in_backward, is_inside_transform


class _Calls:
    """A linked list. torch.compile would recompile a hook for each length of a plain one."""

    def __init__(
        self,
        earlier: _Calls | None = None,
        features: Any = None,
        packing: Packing = None,
        standing: Standing = OWN,
    ) -> None:
        self.earlier, self.features, self.packing = earlier, features, packing
        self.standing = standing
        self.is_from_graph = torch.compiler.is_compiling()

    def in_order(self) -> list[_Calls]:
        calls, call = [], self
        while call.earlier is not None:
            calls.append(call)
            call = call.earlier
        return calls[::-1]


class Tap(Hook):
    """While it listens, keeps a copy of the features at `location`, with no graph.

    A head that does not run as a module is read at the output of its `source`. Of a head whose
    outputs the model uses at one `token` only, that token is kept.
    An error in a call is raised only by `take`, so that it does not end the model's forward pass.
    """

    keeps_graph = False
    _runs_before_a_head = False

    def __init__(
        self,
        host: Host,
        location: Location,
        place: Place,
        transform: Function | None,
        *,
        is_optional: bool,
        is_pooled: bool,
        source: Place | None = None,
        token: Pick | None = None,
    ) -> None:
        super().__init__()
        self.location, self.module, self.transform = location, place.module, transform
        self.place, self.token = source or place, token
        self.reads_input = location.reads_input and source is None
        self.standings: list[Standing] = []  # of the calls that were last taken
        self.is_optional, self.is_pooled = is_optional, is_pooled
        self.failure: Exception | None = None  # for which it is no longer read
        self._error: Exception | None = None
        self.width = Width(location.name)
        self.layout = Layout(place.module, host.model)
        self.spatial_axes = spatial_axes_of_input(place.module) if location.reads_input else 0
        self.has_tokens = False  # whether the last rows that were taken were (batch, tokens, d)
        # Of the tensor in the last uncompiled call:
        self.shape: torch.Size | None = None
        self.is_averaged = False
        self._host, self._referee = host, Referee(host.model)
        self._standing = OWN  # of the call that is being kept
        self._only_if: Callable[[], bool] | None = None
        self._calls = _Calls()

    @property
    def has_run(self) -> bool:
        """Whether it has seen a call since the last `take`, or has nothing more to wait for."""
        return any(part is not None for part in (self._calls.earlier, self._error, self.failure))

    def attach_at_place(self) -> None:
        before = self.reads_input and self._runs_before_a_head
        self.attach(self.place.module, before=before, method=self.place.method)

    def listen(self, only_if: Callable[[], bool] | None = None) -> None:
        self.is_listening, self._only_if = self.failure is None, only_if

    def pause(self) -> None:
        self.is_listening = False

    def give_up(self, cause: Exception) -> Exception:
        """Listen no more. Returns the first cause that was given."""
        self.failure = self.failure or cause
        return self.failure

    def __call__(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any = None
    ) -> Any:
        # torch.compile traces this, and would recompile for each value of any counter here.
        if not self.is_listening or not (self._only_if is None or self._only_if()):
            return
        try:
            self._standing = self._referee.standing(output)
            self.keep(self._value_in(args, kwargs, output))
        except Exception as error:
            self._error = error

    def keep(self, value: Any) -> None:
        """Count a call in which this was the head's input, or the layer's features."""
        if is_inside_transform() or is_in_backward():
            return
        if torch.compiler.is_compiling():
            self._copy(value)
        else:
            with hidden_from_dispatch_modes():
                self._copy(value)

    def _copy(self, value: Any) -> None:
        with torch.no_grad():
            features, packing = self._features_of(value)
            # A later in-place activation would overwrite a mere view.
            features = features.detach().clone()
        self._calls = _Calls(self._calls, features, packing, self._standing)

    def take(self) -> list[Rows]:
        """Stop listening, and return the features (batch, ..., d) of each call since last time."""
        calls, error = self.copy_from_graphs(), self._error
        self.discard()
        self.standings = [call.standing for call in calls]
        if error is not None:
            raise error
        return [self._rows_of(call.features, call.packing) for call in calls]

    def copy_from_graphs(self) -> list[_Calls]:
        """The calls so far. A compiled graph may return a view, or memory that it will reuse."""
        for call in (calls := self._calls.in_order()):
            if call.is_from_graph:
                call.features, call.is_from_graph = call.features.clone(), False
        return calls

    def discard(self) -> None:
        self._calls, self._error, self.is_listening = _Calls(), None, False

    def axes_of_space(self, tensor: Tensor) -> Axes:
        """The axes that the features are the mean over, if `tensor` is a layer's map."""
        if self.transform is not None or self.location.reads_input:
            return ()
        return self.layout.axes_of_space(tensor, remember=not torch.compiler.is_compiling())

    def _value_in(self, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        """The tensor or PackedSequence that holds the features, or all that a transform gets."""
        name, key = self.location.name, self.place.key
        if self.reads_input:
            first = values.first_input(args, kwargs)
            is_plain = isinstance(first, Tensor) and first.ndim and not key
            return first if is_plain else values.features_in(name, first, key=key)
        if self.transform is not None and not key:
            return output
        return values.features_in(name, output, (*args, *kwargs.values()), key)

    def _features_of(self, value: Any) -> tuple[Tensor, Packing]:
        if self.transform is not None:
            value = values.transformed(self.location.name, self.transform, value)
        tensor = values.tensor_of(value)
        return self._with_features_last(self._averaged(tensor)), values.packing_of(value)

    def _averaged(self, tensor: Tensor) -> Tensor:
        axes = self.axes_of_space(tensor)
        if not (torch.compiler.is_compiling() or tensor.is_nested):
            self.shape, self.is_averaged = tensor.shape, bool(axes)
        return values.mean_over(tensor, axes)

    def _with_features_last(self, features: Tensor) -> Tensor:
        """A convolutional head has one row for each position."""
        if features.ndim > self.spatial_axes > 0:
            features = features.movedim(-1 - self.spatial_axes, -1)
        elif self.token is not None and self.token[1] is not None and features.ndim == 3:
            features = features.select(self.token[0], self.token[1])
        return features[None] if features.ndim == 1 and self.location.reads_input else features

    def _rows_of(self, features: Tensor, packing: Packing) -> Rows:
        # A subclass of Tensor would spread to the sums, and from them to checkpoints.
        rows = values.unpacked(self.width.checked(_plain(features)), packing)
        self.has_tokens = rows.features.ndim == 3
        return rows


class DifferentiableTap(Tap):
    """Keeps every call's features with their graph."""

    keeps_graph = True

    def keep(self, value: Any) -> None:
        features, packing = self._features_of(value)
        self._calls = _Calls(self._calls, features.clone(), packing)


def _plain(tensor: Tensor) -> Tensor:
    wraps_others = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return tensor if type(tensor) is Tensor or wraps_others else tensor.as_subclass(Tensor)
