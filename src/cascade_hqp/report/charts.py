"""Matplotlib charts as SVG data URIs."""

import io
from collections.abc import Mapping
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure

from cascade_hqp.report.page import format_percent, to_data_uri

_COLORS = ["#1d4ed8", "#0891b2", "#7c8aa0"]
_COCO_SIZE_BOUNDS = (32, 96)

# "default" overrides the user's matplotlibrc while a chart is drawn.
_STYLE: list[Any] = [
    "default",
    {
        "axes.spines.right": False,
        "axes.spines.top": False,
        "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"],
        "svg.fonttype": "none",  # Write <text> elements, which the browser renders in any script.
        "svg.hashsalt": "cascade-hqp",  # Makes element ids reproducible.
        "text.parse_math": False,  # A label that contains `$` is not TeX.
    },
]


@matplotlib.style.context(_STYLE)
def plot_precision_recall(curves: Mapping[str, np.ndarray]) -> str:
    """Plot up to three named curves of precision at evenly spaced recall levels."""
    axes = _create_axes("Recall", "Precision")
    for color, (name, precision) in zip(_COLORS, curves.items(), strict=False):
        axes.plot(np.linspace(0, 1, len(precision)), precision, color=color, label=name, clip_on=False)
    axes.set(xlim=(0, 1), ylim=(0, 1))
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=len(curves), frameon=False)
    return _encode_svg(axes)


@matplotlib.style.context(_STYLE)
def plot_score_bars(scores: Mapping[str, float | None], ylabel: str) -> str:
    """Plot `scores` as percentages. A score of None is labelled "no objects"."""
    axes = _create_axes("", ylabel)
    heights = [100 * (score or 0) for score in scores.values()]
    labels = ["no objects" if score is None else format_percent(score) for score in scores.values()]
    bars = axes.bar(list(scores), heights, width=0.6, color=_COLORS[0])
    axes.bar_label(bars, labels, padding=3)
    axes.set_ylim(0, 100)
    return _encode_svg(axes)


@matplotlib.style.context(_STYLE)
def plot_density(points: np.ndarray, xlabel: str, ylabel: str, *, invert_y: bool = False) -> str:
    """Plot a 2D histogram of `(N, 2)` `points` in the unit square."""
    bin_count = int(np.clip(len(points) ** 0.5 / 2, 10, 40))
    counts, _ = np.histogramdd(points.clip(0, 1), bin_count, [(0, 1), (0, 1)])
    axes = _create_axes(xlabel, ylabel)
    axes.imshow(
        np.ma.masked_equal(counts.T, 0),
        cmap=LinearSegmentedColormap.from_list("density", ["#e4eafa", _COLORS[0]]),
        vmin=0,
        origin="lower",
        extent=(0, 1, 0, 1),
        aspect="auto",
        interpolation="nearest",
    )
    axes.set_title(f"Objects in the darkest cell: {counts.max():,.0f}", fontsize="medium")
    if invert_y:
        axes.invert_yaxis()
    return _encode_svg(axes)


@matplotlib.style.context(_STYLE)
def plot_size_histogram(sizes: np.ndarray) -> str:
    """Plot box `sizes` in pixels on a logarithmic axis, with COCO's bounds for small and medium objects."""
    log_sizes = np.log2(sizes.clip(min=1))
    low = min(int(log_sizes.min()), 4)
    high = max(int(log_sizes.max()) + 1, 7)
    axes = _create_axes("Square root of the box's area, in pixels", "Objects")
    axes.hist(log_sizes, bins=4 * (high - low), range=(low, high), histtype="stepfilled", color=_COLORS[0])
    exponents = range(low, high + 1)
    axes.set_xticks(exponents, [str(2**exponent) for exponent in exponents])
    axes.locator_params(axis="y", integer=True, nbins=5)
    for bound in _COCO_SIZE_BOUNDS:
        axes.axvline(np.log2(bound), color=_COLORS[2], linestyle="--", linewidth=1)
    return _encode_svg(axes)


def _create_axes(xlabel: str, ylabel: str) -> Axes:
    figure = Figure(figsize=(4.6, 3.5))
    # Fixed margins align the charts of a row and avoid the second draw of a layout engine.
    return figure.add_axes((0.17, 0.14, 0.79, 0.76), xlabel=xlabel, ylabel=ylabel)


def _encode_svg(axes: Axes) -> str:
    figure = axes.figure
    assert isinstance(figure, Figure)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return to_data_uri(buffer.getvalue(), "image/svg+xml")
