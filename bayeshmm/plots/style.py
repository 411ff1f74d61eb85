"""The colors, labels, panels and legends that all plots share."""

from collections.abc import Collection, Hashable, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import to_rgba_array
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, MaxNLocator
from numpy.typing import NDArray

from bayeshmm.types import Floats

type AxesArray = NDArray[np.object_]
type AxesLike = Axes | Sequence[Axes] | AxesArray
type LegendEntry = tuple[Artist, Hashable]

DARK_GRAY, MEDIUM_GRAY, LIGHT_GRAY = "0.15", "0.55", "0.85"
# An accent color that is distinct from every state's color.
SLATE = "#33475b"
# ArviZ's eight colors, then twelve that are distinct from those and from each other.
_PALETTE = (
    "#36acc6 #f66d7f #fac364 #7c2695 #228306 #a252f4 #63f0ea #a77e4f #1f4fa8 #b3122e "
    "#9bd94a #f07c12 #f7b6e0 #0b5e5e #8c8c8c #d62fb0 #a9bdf5 #5c3a12 #d8d820 #2fbf8a"
)
_GOLDEN_RATIO_CONJUGATE = 0.618034
_MAX_LABEL_LENGTH = 32
_MAX_TICKS = 30
_MAX_LEGEND_ROWS = 10
_MAX_LEGEND_ENTRIES = 30


def get_state_colors(n_states: int) -> Floats:
    """Return (n_states, 4) RGBA colors. The color of a state depends only on its index."""
    palette = to_rgba_array(_PALETTE.split())
    # Multiples of an irrational number modulo 1 never repeat a hue.
    hues = np.arange(1, n_states - len(palette) + 1) * _GOLDEN_RATIO_CONJUGATE % 1
    return np.concatenate([palette, colormaps["turbo"](hues)])[:n_states]


def format_label(name: object, max_length: int = _MAX_LABEL_LENGTH) -> str:
    """Return `name` with mathtext escaped, and its middle elided beyond `max_length`."""
    text = str(name)
    if len(text) > max_length:
        text = f"{text[: max_length // 2]}…{text[len(text) - (max_length - 1) // 2 :]}"
    return text.replace("$", r"\$")


def format_probability(probability: float) -> str:
    """Return `probability` with enough digits to distinguish it from 0 and from 1."""
    distance = float(f"{min(probability, 1 - probability):.0e}")
    if distance < 1e-5:
        return f"{probability:.0f}" if distance <= 0 else f"≈{probability:.0f}"
    return f"{probability:.{max(2, int(np.ceil(-np.log10(distance))))}f}"


def flatten_axes(ax: AxesLike) -> list[Axes]:
    """Return the argument `ax` as a flat list."""
    axes = list(np.ravel(np.asarray(ax, dtype=object)))
    if not all(isinstance(item, Axes) for item in axes):
        raise TypeError(f"ax must be Matplotlib Axes, got {ax!r:.80}")
    return axes


def create_panels(
    ax: AxesLike | None,
    sizes: Sequence[float],
    figsize: tuple[float, float],
    horizontal: bool = False,
) -> list[Axes]:
    """Return one Axes per relative size in `sizes`, from `ax` or else in a new figure.

    If `ax` has too few Axes, the first is subdivided.
    """
    if ax is None:
        import matplotlib.pyplot as plt

        ax = plt.figure(figsize=figsize, layout="constrained").add_subplot()
    supplied = flatten_axes(ax)
    if not 1 <= len(supplied) <= len(sizes):
        raise ValueError(f"ax has {len(supplied)} Axes, but this plot has {len(sizes)} panel(s)")
    n_subdivisions = len(sizes) - len(supplied) + 1
    panels = _split_axes(supplied[0], sizes[:n_subdivisions], horizontal) + supplied[1:]
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
        panel.spines[["left", "bottom"]].set_color("0.33")
    return panels


def create_panel(ax: Axes | None, figsize: tuple[float, float]) -> Axes:
    """Return `ax`, or the Axes of a new figure, in the shared style."""
    return create_panels(ax, [1], figsize)[0]


def _split_axes(ax: Axes, sizes: Sequence[float], horizontal: bool) -> list[Axes]:
    """Subdivide the area of `ax`, which becomes the first part."""
    if len(sizes) == 1:
        return [ax]
    figure, spec, box = ax.figure, ax.get_subplotspec(), ax.get_position()
    if spec is None:
        spec = figure.add_gridspec(left=box.x0, right=box.x1, bottom=box.y0, top=box.y1)[0]
    if horizontal:
        grid = spec.subgridspec(1, len(sizes), width_ratios=sizes)
    else:
        grid = spec.subgridspec(len(sizes), 1, height_ratios=sizes)
    ax.set_subplotspec(grid[0])
    return [ax, *(figure.add_subplot(grid[index]) for index in range(1, len(sizes)))]


def set_tick_labels(axis: Axis, labels: Sequence[object], max_ticks: int = _MAX_TICKS) -> None:
    """Label the positions 0, 1, ... with `labels`, or only a few if they exceed `max_ticks`."""
    if len(labels) <= max_ticks:
        axis.set_ticks(range(len(labels)), [format_label(label) for label in labels])
        return
    axis.set_major_locator(MaxNLocator(6, integer=True))
    axis.set_major_formatter(
        FuncFormatter(lambda x, _: format_label(labels[int(x)]) if 0 <= x < len(labels) else "")
    )


def set_integer_ticks(axis: Axis, max_intervals: int | None = None) -> None:
    """Put the ticks of `axis` at round integers."""
    axis.set_major_locator(MaxNLocator(max_intervals or "auto", steps=[1, 2, 5, 10], integer=True))


def rotate_long_ticks(ax: Axes, labels: Collection[object], max_characters: int = 50) -> None:
    """Rotate the x tick labels if they need more than `max_characters` side by side."""
    width = max(len(format_label(label)) for label in labels) * min(len(labels), _MAX_TICKS)
    if width > max_characters:
        for text in ax.get_xticklabels():
            text.set(rotation=45, horizontalalignment="right", rotation_mode="anchor")


def add_legend(ax: Axes, entries: Sequence[LegendEntry], title: str | None = None) -> None:
    """Add a legend to the right of `ax`, where it covers no data."""
    if len(entries) > _MAX_LEGEND_ENTRIES:
        remainder = f"and {len(entries) - _MAX_LEGEND_ENTRIES + 1} more"
        entries = [*entries[: _MAX_LEGEND_ENTRIES - 1], (Patch(visible=False), remainder)]
    legend = ax.legend(
        [handle for handle, _ in entries],
        ["name"] * len(entries),  # Matplotlib may drop a label that starts with an underscore
        title=title,
        loc="upper left",
        bbox_to_anchor=(1.0, 1.0),
        ncols=-(-len(entries) // _MAX_LEGEND_ROWS),
        frameon=False,
        alignment="left",
        fontsize="medium" if len(entries) <= 6 else "small",
        labelspacing=0.3,
        handlelength=1.3,
        columnspacing=1.0,
    )
    for text, (_, label) in zip(legend.get_texts(), entries, strict=True):
        text.set_text(format_label(label))


def build_state_entries(states: Sequence[Hashable]) -> list[LegendEntry]:
    """Return one legend entry per state, in its color."""
    colors = get_state_colors(len(states))
    return [(Patch(color=tuple(color)), state) for color, state in zip(colors, states, strict=True)]


def add_caption(ax: Axes, text: str) -> None:
    """Add a small right-aligned title, which leaves the center title to the user."""
    ax.set_title(text, loc="right", fontsize="small", weight="normal")
