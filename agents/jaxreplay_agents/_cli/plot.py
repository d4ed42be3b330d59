"""The picture of a run's learning curve."""

import io
from collections.abc import Sequence

import numpy as np

from jaxreplay_agents._training.curve import Point


def plot_curve(points: Sequence[Point], title: str, unit: str) -> bytes:
    """Returns a PNG with the median over the seeds, and with each seed if there are several."""
    # This is imported late, as it takes half a second. A bare Figure needs no display.
    from matplotlib.figure import Figure

    steps = [point.step for point in points]
    label, curves = _curves(points)
    seeds = len(points[0].figures["loss"])

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, values in curves.items():
        legend = [name] if name else []
        if seeds > 1:
            legend.append(f"median of {seeds}")
        axes.plot(steps, np.median(values, axis=1), "o-", markersize=3, label=", ".join(legend))
        if seeds > 1:
            seed_lines = axes.plot(steps, values, color="0.7", linewidth=0.8, zorder=1)
    if seeds > 1:
        seed_lines[0].set_label("each seed")
    if seeds > 1 or len(curves) > 1:
        axes.legend()
    axes.set(title=title, xlabel=unit, ylabel=label)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.grid(alpha=0.3)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=130)
    return image.getvalue()


def _curves(points: Sequence[Point]) -> tuple[str, dict[str, np.ndarray]]:
    """Returns what to plot: the label of the axis, and each curve's [points, seeds] by its name."""

    def column(name: str) -> np.ndarray:
        return np.stack([point.figures[name] for point in points])

    if not np.isnan(column("greedy_return")).all():
        return "mean greedy return", {"": column("greedy_return")}
    if "holdout_loss" in points[0].figures:
        return "loss", {"training": column("loss"), "held out": column("holdout_loss")}
    return "loss", {"": column("loss")}
