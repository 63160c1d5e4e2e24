"""Draws a report. A slow rank is a dark column, and a slow link a dark cell."""

from typing import TYPE_CHECKING

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from expertway.statistics.suspects import Shares

if TYPE_CHECKING:
    from expertway.statistics.report import Report

_PANEL_INCHES = 4.2
_MOST_TICKS = 8


def _draw_map(axes: Axes, cells: Shares, nodes: list[int], colours: str, top: float, unit: str) -> None:
    image = axes.imshow(cells, cmap=colormaps[colours].with_extremes(bad="0.85"), vmin=0, vmax=top or 1)
    axes.figure.colorbar(image, ax=axes, label=unit, shrink=0.8)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(_MOST_TICKS, integer=True, min_n_ticks=1))
    for border in np.flatnonzero(np.diff(nodes)) + 0.5:
        axes.axhline(border, color="0.3", linewidth=0.6)
        axes.axvline(border, color="0.3", linewidth=0.6)


def draw(report: "Report") -> Figure:
    waits = {"Waits for a rank to begin": report.dispatch_waits + report.combine_waits}
    if max(report.nodes) > 0:
        waits["Waits for rows from another node"] = report.link_waits
    findings = report.findings()
    panels = len(waits) + 1
    figure = Figure((max(panels * _PANEL_INCHES, 10), 6 + 0.2 * len(findings)), dpi=130, layout="constrained")
    figure.suptitle("\n".join(findings))
    key = "Grey pairs do not wait for each other directly." + " Lines separate nodes." * (max(report.nodes) > 0)
    figure.supxlabel(key, x=0.01, ha="left", fontsize=9, color="0.3")
    grid = figure.add_gridspec(2, panels, height_ratios=(2.2, 1), wspace=0.08)

    # One scale, on which noise stays pale.
    top = max(2 * report.threshold, *(np.nan_to_num(shares).max() for shares in waits.values()))
    for column, (title, shares) in enumerate(waits.items()):
        axes = figure.add_subplot(grid[0, column], title=title, xlabel="Awaited rank", ylabel="Waiting rank")
        _draw_map(axes, 100 * shares, report.nodes, "Reds", 100 * top, "% of the time")

    megabytes = (report.table("dispatch_bytes") + report.table("combine_bytes").T) / 1e6
    axes = figure.add_subplot(grid[0, -1], title="Rows moved", xlabel="To rank", ylabel="From rank")
    _draw_map(axes, megabytes, report.nodes, "Blues", megabytes.max(), "MB")

    axes = figure.add_subplot(grid[1, :], xlabel="Expert", ylabel="Tokens")
    axes.stairs(report.expert_tokens, np.arange(len(report.expert_tokens) + 1) - 0.5, fill=True, color="#0072b2")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.margins(x=0)
    axes.spines[["top", "right"]].set_visible(False)
    return figure
