"""What `compare` returns, as a table and as a picture."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import combinations
from typing import Any

from torch import Tensor

from lightning_fk._figures import new_figure, short_name
from lightning_fk._messages import listed
from lightning_fk._output.curves import Scalars

_SCORES = "linear_probe_accuracy", "linear_probe_average_precision", "linear_probe_r2"
_RANKS = "effective_rank", "rankme"
_MOST_TICKS = 16


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """The values of each layer of several models, and the CKA of every layer with every other."""

    _values: dict[str, dict[str, Scalars]]  # by model, layer and name
    _cka: Tensor  # of all layers of all models, in that order

    @property
    def layers(self) -> dict[str, list[str]]:
        """Each model's layers, in the order in which they run. The head's input is called ""."""
        return {model: list(layers) for model, layers in self._values.items()}

    def cka(self, first: str, second: str) -> Tensor:
        """The unbiased linear CKA of each layer of one model with each layer of another.

        Args:
            first: The name of a model.
            second: The name of another, or the same.

        Returns:
            A tensor (layers of the first, layers of the second), in the order of `layers`.
        """
        return self._cka[self._places_of(first)][:, self._places_of(second)].clone()

    def to_dataframe(self) -> Any:
        """All values as a table. This needs pandas.

        Returns:
            A DataFrame with one row for each value, and the columns model, layer, name and value.
        """
        import pandas

        rows = [
            (model, layer, *item)
            for model, layers in self._values.items()
            for layer, values in layers.items()
            for item in values.items()
        ]
        return pandas.DataFrame(rows, columns=["model", "layer", "name", "value"])

    def plot(self) -> Any:
        """Draw rank and score by depth, and heat maps of the CKA. This needs matplotlib.

        Up to three models get a map for each pair. More are each set against the first.

        Returns:
            The figure.
        """
        first, *others = models = list(self._values)
        pairs = list(combinations(models, 2))[: max(3, len(others))] or [(first, first)]
        names, columns = [*self._among(_RANKS)[:1], *self._among(_SCORES)[:1]], min(len(pairs), 3)
        lines = -(-len(pairs) // columns)
        figure: Any = new_figure()
        figure.set_layout_engine("constrained")
        if len(pairs) == 1:
            figure.set_size_inches(14, 4.4)
            by_depth, maps = figure.subfigures(1, 2, width_ratios=(1.8, 1))
        else:
            figure.set_size_inches(11, 3.6 * (lines + 1))
            by_depth, maps = figure.subfigures(2, 1, height_ratios=(1, lines))
        for place, name in enumerate(names, start=1):
            self._plot_by_depth(by_depth.add_subplot(1, len(names), place), name)
        for place, (one, other) in enumerate(pairs, start=1):
            axes = maps.add_subplot(lines, columns, place)
            image = axes.imshow(self.cka(one, other).numpy(), vmin=0, vmax=1, cmap="magma")
            _name_ticks(axes.yaxis, self.layers[one], one)
            _name_ticks(axes.xaxis, self.layers[other], other)
        maps.colorbar(image, ax=maps.axes, label="CKA")
        return figure

    def __repr__(self) -> str:
        """The table. Its last column is the CKA with the first model's layer of the same name."""
        names, first = self._among((*_RANKS, *_SCORES)), next(iter(self._values))
        lines = [["model", "layer", *names, f"cka to {first}"]]
        for model, layers in self._values.items():
            for (layer, values), ckas in zip(layers.items(), self.cka(model, first), strict=True):
                alike = dict(zip(self._values[first], ckas.tolist(), strict=True)).get(layer)
                cells = [
                    "" if value is None else f"{value:.{1 if name in _RANKS else 3}f}"
                    for name, value in (*((name, values.get(name)) for name in names), ("", alike))
                ]
                lines.append([str(model), _shown(layer), *cells])
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        form = "  ".join(f"{{:{'<' if at < 2 else '>'}{width}}}" for at, width in enumerate(widths))
        return "\n".join(form.format(*line).rstrip() for line in lines)

    def _among(self, names: tuple[str, ...]) -> list[str]:
        """Those of `names` that some layer has."""
        known = [values for layers in self._values.values() for values in layers.values()]
        return [name for name in names if any(name in values for values in known)]

    def _places_of(self, model: str) -> slice:
        start = 0
        for name, layers in self._values.items():
            if name == model:
                return slice(start, start + len(layers))
            start += len(layers)
        raise ValueError(f"There is no model {model!r}. They are {listed(list(self._values))}.")

    def _plot_by_depth(self, axes: Any, name: str) -> None:
        """Against the layers' names if all models have the same, and else their relative depth."""
        first, *others = self.layers.values()
        are_alike = all(layers == first for layers in others)
        for layers in self._values.values():
            depths = [at if are_alike else (at + 1) / len(layers) for at in range(len(layers))]
            axes.plot(depths, [x.get(name, float("nan")) for x in layers.values()], marker="o")
        axes.set(ylabel=name, xlabel="relative depth")
        if are_alike:
            _name_ticks(axes.xaxis, first, "")
        # An older matplotlib would drop a name that begins with an underscore.
        legend = axes.legend(axes.lines, ["model"] * len(axes.lines), frameon=False)
        for text, model in zip(legend.texts, self._values, strict=True):
            text.set(text=str(model), parse_math=False, usetex=False)


def _shown(layer: str) -> str:
    return layer or "head's input"


def _name_ticks(axis: Any, layers: list[str], title: str) -> None:
    """Label `axis` with `title` and some of the `layers`, always with the last, as plain text."""
    places = range(len(layers))[::-1][:: -(-len(layers) // _MOST_TICKS)]
    plain = {"parse_math": False, "usetex": False}
    slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    names = [short_name(_shown(layers[at])) for at in places]
    axis.set_ticks(places, names, size=8, **plain, **slant if axis.axis_name == "x" else {})
    axis.set_label_text(title, **plain)
