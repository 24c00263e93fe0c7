"""Pictures of results. They need matplotlib, the `plot` extra."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

HOW_TO_DRAW = "Pictures need matplotlib. Run `pip install matplotlib`, or install the `plot` extra."
_MOST_NAMED_LAYERS = 24


def can_draw() -> bool:
    return find_spec("matplotlib") is not None


def new_axes() -> Axes:
    return new_figure().subplots()


def new_figure() -> Figure:
    """One of pyplot's, so that a user can show it."""
    if not can_draw():
        raise ModuleNotFoundError(HOW_TO_DRAW)
    from matplotlib import pyplot

    return pyplot.figure()


def render(draw: Callable[[Figure], None]) -> Any:
    """The pixels (height, width, 3) of what `draw` draws."""
    # Not pyplot, whose current figure and backend belong to the user.
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    figure = Figure(dpi=100)
    canvas: Any = FigureCanvasAgg(figure)
    draw(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3].copy()


def draw_small(plot: Callable[[Axes], None], figure: Figure) -> None:
    """TensorBoard shows a picture about 330 pixels wide, so this is small and its text large."""
    figure.set(dpi=150, size_inches=(4, 3))
    # Fixed margins, since a layout engine would draw everything twice.
    plot(figure.add_axes((0.19, 0.16, 0.78, 0.8)))


def plot_spectra(axes: Axes, spectra: Sequence[tuple[int, Tensor]]) -> None:
    """λᵢ against i on log axes, for the last (step, eigenvalues), with the others faded behind."""
    for position, (step, eigenvalues) in enumerate(spectra, start=1):
        positive = eigenvalues[eigenvalues > 0].cpu().numpy()
        is_last = position == len(spectra)
        axes.plot(
            range(1, len(positive) + 1),
            positive,
            color="tab:blue" if is_last else "gray",
            alpha=1.0 if is_last else 0.2 + 0.5 * position / len(spectra),
            linewidth=1.8 if is_last else 0.8,
            marker="." if is_last else "",
            label=f"step {step}" if is_last or position == 1 else None,
        )
    axes.set(xlabel="index", ylabel="eigenvalue of K/n")
    if any(eigenvalues[0] > 0 for _, eigenvalues in spectra):
        use_log_scale(axes, "x")
        use_log_scale(axes, "y")
    if len(spectra) > 1:
        axes.legend(frameon=False, loc="lower left")


def plot_head_energy(axes: Axes, eigenvalues: Tensor, energy: Tensor) -> None:
    """The share of the head's weights, Σ‖Wvⱼ‖², and of its output, Σλⱼ‖Wvⱼ‖², up to each j."""
    for label, parts in (("output", eigenvalues * energy), ("weights", energy)):
        shares = (parts / parts.sum()).cpu().cumsum(dim=0).numpy()
        axes.plot(range(1, len(shares) + 1), shares, marker=".", label=label)
    use_log_scale(axes, "x")
    axes.set(xlabel="leading eigendirections", ylabel="share of the head's energy", ylim=(0, 1.04))
    axes.legend(frameon=False, loc="best")


def plot_depth(axes: Axes, ranks: Mapping[str, tuple[float, float]]) -> None:
    """The (effective rank, RankMe) of each named layer, from top to bottom."""
    places = range(len(ranks))
    for column, label in enumerate(("effective_rank", "rankme")):
        axes.plot([pair[column] for pair in ranks.values()], places, marker="o", label=label)
    named = places[:: -(-len(ranks) // _MOST_NAMED_LAYERS)]
    names = list(map(short_name, ranks))
    size = 9 if len(named) <= 12 else 6
    axes.set_yticks(named, [names[i] for i in named], parse_math=False, usetex=False, size=size)
    axes.set_position((0.42, 0.16, 0.55, 0.74))
    axes.set(xlabel="rank", xlim=(0, None), ylim=(len(ranks) - 0.5, -0.5))
    axes.legend(frameon=False, loc="lower center", bbox_to_anchor=(0.2, 1), ncols=2, borderpad=0)


def short_name(layer: str, most: int = 20) -> str:
    return layer if len(layer) <= most else f"…{layer[1 - most :]}"


def use_log_scale(axes: Axes, name: str) -> None:
    """With plain labels and no minor ticks, which would take most of the time to draw."""
    from matplotlib import ticker

    axes.set(**{f"{name}scale": "log"})
    axis = getattr(axes, f"{name}axis")
    low, high = axis.get_data_interval()
    subs = (1,) if high > 200 * low else (1, 2, 5)
    axis.set_major_locator(ticker.LogLocator(subs=subs) if high > 5 * low else ticker.AutoLocator())
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axis.set_minor_locator(ticker.NullLocator())
