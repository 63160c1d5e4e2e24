"""Draws the results of `bench`: a panel for each model, and a line for each library."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from expertway.command.outcome import UsageError, printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

FORMATS = (".png", ".svg", ".pdf")
# Told apart by marker and dashes too, for print and for colour-blind readers.
_STYLES = {
    "Expertway": ("#0072b2", "o-"),
    "Expertway, eager": ("#0072b2", "o:"),
    "All-to-all": ("#d55e00", "s--"),
    "DeepEP": ("#009e73", "^-."),
}
_MOST_COLUMNS = 3
_PANEL_INCHES = (4.8, 3.7)
_LEAST_WIDTH_INCHES = 7.2
_CHARACTERS_PER_INCH = 16


class Panel(NamedTuple):
    name: str
    shape: str
    lines: Mapping[str, Mapping[int, float]]
    """Microseconds by library, then by tokens."""


def require_plotting(path: Path) -> None:
    if path.suffix.lower() not in FORMATS:
        raise UsageError(f"--plot is {str(path)!r}; expected a name that ends in {', '.join(FORMATS)}")
    if find_spec("matplotlib") is None:
        raise UsageError("--plot needs matplotlib; run `pip install matplotlib`")


def _draw_panel(axes: "Axes", panel: Panel) -> None:
    from matplotlib import ticker

    for library, times in panel.lines.items():
        colour, style = _STYLES[library]
        axes.plot(list(times), list(times.values()), style, color=colour, label=library)
    name = panel.name if len(panel.name) <= 48 else f"...{panel.name[-45:]}"
    axes.set_title(printable(f"{name}\n{panel.shape}"), fontsize=10, parse_math=False)
    axes.set(xscale="log", yscale="log", xlabel="Tokens per rank", ylabel="Dispatch + combine, µs (lower is better)")
    tokens = sorted({each for times in panel.lines.values() for each in times})
    axes.set_xticks(tokens, map(str, tokens))
    low, high = axes.get_ylim()
    axes.set_ylim(low / 1.5, high * 1.5)
    axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high < 1000 * low else (1,)))
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.minorticks_off()
    axes.grid(color="0.9")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(fontsize=9)  # Without its frame, its markers pass for measurements.


def draw(title: str, panels: Sequence[Panel], notes: Sequence[str]) -> "Figure":
    """The notes go into the picture, so that it cannot be passed on without them."""
    from matplotlib.figure import Figure

    columns = 2 if len(panels) == 4 else min(len(panels), _MOST_COLUMNS)
    rows = math.ceil(len(panels) / columns)
    width = max(_LEAST_WIDTH_INCHES, columns * _PANEL_INCHES[0])
    wrapper = textwrap.TextWrapper(int(width * _CHARACTERS_PER_INCH), break_on_hyphens=False)
    caption = [line for note in notes for line in wrapper.wrap(printable(note))]
    figure = Figure((width, rows * _PANEL_INCHES[1] + 0.6 + 0.15 * len(caption)), dpi=130, layout="constrained")
    figure.suptitle(textwrap.fill(printable(title), int(width * 10)), parse_math=False)
    figure.supxlabel("\n".join(caption), x=0.01, ha="left", fontsize=8, color="0.3", parse_math=False)
    for index, panel in enumerate(panels, 1):
        _draw_panel(figure.add_subplot(rows, columns, index), panel)
    return figure
