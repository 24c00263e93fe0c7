"""The arguments that say which rows to read from where, checked in one place for every use."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal, get_args

from lightning_fk._arguments import check_count
from lightning_fk._stats.rows import DEFAULT_MAX_WIDTH

# To a tensor or None. Given that type, LightningCLI would refuse a function with no annotations.
Function = Callable[[Any], Any]
# In this order, so that LightningCLI does not read `false` as a name.
HeadName = Literal[False] | str | None
BatchFunction = Function | Literal[False] | None
MaskOption = Literal[False] | Function | str | None
Pool = Literal["mean", "first", "last"]
Transforms = Function | Mapping[str, Function] | None


@dataclass(kw_only=True)
class CaptureOptions:
    """`FeatureKernelMonitor` describes each."""

    head: HeadName = None
    layers: Sequence[str] | None = ()
    transform: Transforms = None
    mask: MaskOption = None
    pool: Pool | None = None
    max_rows: int | None = None
    max_width: int | None = DEFAULT_MAX_WIDTH
    targets: BatchFunction = False
    ignore_index: int | None = None
    pre_activations: bool = False  # whether "auto" means those layers, and not repeated blocks

    def __post_init__(self) -> None:
        if self.layers is not None:
            self.layers = (self.layers,) if isinstance(self.layers, str) else tuple(self.layers)
        self._check_modules()
        if not isinstance(self.mask, str):
            others = "the name of an entry, None to find the padding, or False for no mask"
            _check_function("mask", self.mask, others)
        if self.pool not in (None, *get_args(Pool)):
            raise ValueError(f"`pool` must be None or in {get_args(Pool)}, but got {self.pool!r}.")
        _check_function("targets", self.targets, "None to find plain labels, or False for none")
        for name, value in (("max_rows", self.max_rows), ("max_width", self.max_width)):
            if value is not None:
                check_count(name, value, least=1)
        if not isinstance(self.ignore_index, Integral | None):
            raise TypeError(
                f"`ignore_index` must be an integer or None, but got {self.ignore_index!r}."
            )

    @property
    def transforms(self) -> Mapping[str, Function]:
        """`transform` as a function for each pattern of layer names."""
        if isinstance(self.transform, Mapping):
            return self.transform
        return {} if self.transform is None else {"**": self.transform}

    def _check_modules(self) -> None:
        is_named = self.head is not None and self.head is not False
        for name in (*([self.head] if is_named else []), *(self.layers or ())):
            if not isinstance(name, str) or not name:
                raise TypeError(
                    f"`head` and `layers` take names from `named_modules()`, but got {name!r}. "
                    "Pass a string such as 'model.fc'."
                )
        if self.head is False and not self.layers:
            raise ValueError(
                "With `head=False` there is nothing to watch. Name modules in `layers=`."
            )
        are_functions = all(map(callable, self.transforms.values()))
        if self.transform is not None and not (self.layers and are_functions):
            raise TypeError(
                "`transform` turns the outputs of `layers` into features. Pass `layers=`, and a "
                "function or a dict from layer names to functions."
            )


def _check_function(name: str, value: object, alternatives: str) -> None:
    if value is not None and value is not False and not callable(value):
        raise TypeError(
            f"`{name}` must be a function of the batch, but got {type(value).__name__}. Pass one "
            f"such as `lambda batch: batch[1]`, {alternatives}."
        )
