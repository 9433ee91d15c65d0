"""The figures' common look: a row of panels, seeds as bands, and one legend below."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

# Okabe and Ito's colours, which stay apart under colour blindness.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
REFERENCE = {"color": "#777777", "linestyle": ":"}


def panels(*labels: tuple[str, str, str]) -> tuple[Figure, Sequence[Axes]]:
    """One panel for each (title, x label, y label)."""
    figure = Figure(figsize=(3.8 * len(labels), 4.0), dpi=100, layout="constrained")
    row = figure.subplots(1, len(labels))
    for axes, (title, x, y) in zip(row, labels, strict=True):
        axes.set(xlabel=x, ylabel=y)
        axes.set_title(title, loc="left", fontsize=11)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.2)
    return figure, row


def band(axes: Axes, x: ArrayLike, by_seed: ArrayLike, **style: Any) -> None:
    """The mean of [seeds, points], with a standard deviation either side."""
    mean, deviation = _summary(by_seed)
    (line,) = axes.plot(x, mean, **style)
    axes.fill_between(x, mean - deviation, mean + deviation, color=line.get_color(), alpha=0.15, linewidth=0)


def legend(figure: Figure, columns: int) -> None:
    entries = {
        label: handle for axes in figure.axes for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend(entries.values(), entries.keys(), loc="outside lower center", ncols=columns, frameon=False)


def _summary(by_seed: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    values = np.asarray(by_seed, dtype=float)
    return values.mean(0), values.std(0, ddof=min(len(values) - 1, 1))
