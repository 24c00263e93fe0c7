"""Run a model over a loader for the rows of its modules, and leave both as they were."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from operator import index, length_hint
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils.data import BatchSampler, DataLoader
from tqdm.auto import tqdm

from lightning_fk._features.batches import Batch, map_tensors
from lightning_fk._features.capture import Calls, Capture
from lightning_fk._features.choice import Stage
from lightning_fk._features.host import Forward, Host, ModelCall
from lightning_fk._features.options import CaptureOptions, Function
from lightning_fk._features.taps import Tap
from lightning_fk._messages import Warner
from lightning_fk._probe.drawing import Samples, indices_of, is_indexed
from lightning_fk._probe.fingerprints import checksum_of, fingerprints
from lightning_fk._probe.isolation import fixed_randomness
from lightning_fk._probe.runner import Runner, call_on_inputs
from lightning_fk._stats.rows import as_tensor


class LoaderRunner:
    """Until `close`, reads the modules that `options` name or that the first batch shows.

    `prepare` turns a loader's batch into the model's, and `forward` runs the model on that.
    """

    def __init__(
        self,
        host: Host,
        options: CaptureOptions,
        warn: Warner,
        forward: Forward | None,
        prepare: Function | None = None,
        tap: type[Tap] = Tap,
    ) -> None:
        self._host, self._runner = host, Runner(host)
        self._forward, self._prepare = forward, prepare
        self.capture = Capture(host, options, self._runner, warn, tap)

    def close(self) -> None:
        self.capture.close()

    def check_one_module(self) -> None:
        if len(taps := self.capture.taps) > 1:
            raise ValueError(
                f"A kernel is of one module, but `layer` fits {[at.name for at in taps]}. "
                "Name one of them, or get a kernel for each from an `fk.Tracker` with `layers=`."
            )

    def read(
        self, samples: Samples, on_batch: Callable[[Calls, Any, int], None], title: str | None
    ) -> int:
        """Give `on_batch` the rows of each batch, the batch as the model got it, and its number.

        A `title` shows a progress bar. Returns a checksum of the loader's samples and their order.
        """
        capture, host, forward, checksum = self.capture, self._host, self._forward, 0
        call = call_on_inputs("forward") if forward is None else ModelCall("forward", forward)
        total = length_hint(samples.loader if samples.indices is None else samples.indices, 0)
        # The user's function may collect what it sees in a list of the model's.
        with self._runner.isolated(call, samples.state, keeps_lists=forward is not None):
            bar = tqdm(samples.batches(), title, total or None, disable=not title, leave=False)
            for number, batch in enumerate(bar):
                hashes = fingerprints(batch)
                checksum = checksum_of([hashes if len(hashes) else batch], checksum)
                batch = map_tensors(torch.clone, batch)
                batch = batch if self._prepare is None else self._prepare(batch)
                batch = host.transfer(batch if forward else with_tensors(batch, host.model))
                if not number:
                    capture.finder.look(call, Batch.of(batch, capture.options), Stage.PROBE)
                on_batch(self._runner.run(capture, call, batch), batch, number)
        if not any(tap.width.value for tap in capture.taps.values()):
            subject = next((repr(location.name) for location in capture.taps), "a head")
            raise ValueError(
                f"There are no features: the loader is empty, or {subject} never ran. Name a "
                "module that runs with `head=` or `layer=`, or pass a `forward=` that reaches it."
                + capture.those_that_ran()
            )
        return checksum


def one_module(head: str | None, layer: str | None) -> dict[str, Any]:
    """The options `head` and `layers` that read one module, given a user's `head` and `layer`."""
    if head is not None and layer is not None:
        raise ValueError("The features are one module's. Pass `head=` or `layer=`, but not both.")
    return {"head": head} if layer is None else {"head": False, "layers": [layer]}


def samples_of(loader: Iterable[Any]) -> Samples:
    """The batches of `loader`, in an order that it gives."""
    if isinstance(loader, Tensor | np.ndarray):
        raise TypeError("`loader` must give batches. For one batch of inputs, pass `[inputs]`.")
    with fixed_randomness(torch.device("cpu")):
        return Samples(loader, indices_of(loader))


def each_sample_once(loader: Any) -> Samples:
    """The samples of `loader`, to be read several times in one order.

    A plain DataLoader is read in the order of its data set, and keeps its last batch.
    """
    if isinstance(loader, Iterator):
        raise TypeError(
            f"`loader` is read more than once, which a {type(loader).__name__} cannot be. Pass a "
            "DataLoader, or a list of batches."
        )
    if not is_indexed(loader) or type(batches := loader.batch_sampler) is not BatchSampler:
        samples = samples_of(loader)
        if samples.indices and all(isinstance(item, int) for item in samples.indices):
            samples.indices.sort()  # Each item of the data set is a whole batch.
        return samples
    sampler, size = batches.sampler, batches.batch_size
    items: Any = samples_of(DataLoader(loader.dataset, None, sampler=sampler)).indices
    if getattr(sampler, "replacement", False):
        items = np.flatnonzero(getattr(sampler, "weights", np.ones(len(loader.dataset))))
    with suppress(TypeError):  # The keys of a data set need not be numbers.
        items = sorted(set(map(index, items)))
    return Samples(loader, [items[start : start + size] for start in range(0, len(items), size)])


def check_steady_order(samples: Samples) -> None:
    """Raise for a stream that shuffles, whose samples the user could not find by their place."""
    if samples.indices is None:
        with fixed_randomness(torch.device("cpu")):
            check_same_samples(*(checksum_of([samples.first_batch()]) for _ in range(2)))


def check_same_samples(checksum: int, expected: int) -> None:
    """Given the checksums of two passes, raise if their rows cannot be paired."""
    if checksum != expected:
        raise ValueError(
            "The loader gave other samples, or another order, when it was read again. Turn off "
            "its shuffling and its random augmentation, or pass `list(loader)`."
        )


def with_tensors(inputs: Any, model: nn.Module) -> Any:
    """`inputs` with tensors for its NumPy arrays, in float32 unless `model` is in float64."""
    is_double = all(weight.dtype == torch.float64 for weight in model.parameters())

    def converted(array: Any) -> Any:
        tensor = as_tensor(array)
        return tensor.float() if tensor.dtype == torch.float64 and not is_double else tensor

    def is_numeric(part: object) -> bool:
        return isinstance(part, np.ndarray) and part.dtype.kind in "biuf"

    return pytree.tree_map_only(is_numeric, converted, inputs)
