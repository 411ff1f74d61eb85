"""Node-and-edge diagrams: the state diagram, the Viterbi trellis and the influence diagram.

Points of the plane are complex numbers. T is the number of steps shown and N of trellis states.
"""

from collections.abc import Hashable

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgba
from matplotlib.patches import Circle, FancyArrowPatch, Rectangle
from matplotlib.path import Path
from matplotlib.typing import ColorType

from bayeshmm.data import DataLike, times
from bayeshmm.fit import Fit, get_fitted_model
from bayeshmm.model_wrapper import ModelWrapper, get_declared_model
from bayeshmm.parameters import STATE_NODE, DependencyEdge, DependencyNode
from bayeshmm.plots import style
from bayeshmm.plots.plot_data import run_viterbi, unwrap_single_chain_fit
from bayeshmm.plots.style import format_probability
from bayeshmm.plots.time_axis import select_steps
from bayeshmm.plots.transitions import CovariateValues, add_covariate_title, compute_mean_matrix
from bayeshmm.results import Query, build_query
from bayeshmm.types import Booleans, Floats, Integers
from bayeshmm.validation import validate_count

_MAX_DIAGRAM_STATES = 50
_MAX_STATES_WITH_ARROW_LABELS = 8
# The control points of a self-loop, for a node of radius 1 at the origin and a loop to its right.
_LOOP_POINTS = np.array([1, 3.2, 3.2, 1]) * np.exp(1j * np.array([0.5, 0.65, -0.65, -0.5]))
_LOOP_EXTENT = 2.3  # in node radii

_DEFAULT_TRELLIS_STEPS = 10
_MAX_TRELLIS_NODES = 10_000
_MAX_STEPS_WITH_SCORES = 16
_MAX_STATES_WITH_SCORES = 20

_NODE_RADIUS = 0.27
_STEP_SPACING = 1.5
_MAX_INFLUENCE_STEPS = 20
_MAX_INFLUENCE_ROWS = 20


def _compute_arc(start: complex, end: complex, radius: float, curvature: float) -> list[complex]:
    """Return the Bézier control points of an arc between the circumferences of two nodes."""
    middle = (start + end) / 2 + 1j * curvature * (end - start)
    first, last = (node + radius * (middle - node) / abs(middle - node) for node in (start, end))
    return [first, middle, last]


def _add_arrow(ax: Axes, points: list[complex], color: ColorType, linewidth: float) -> None:
    """Add an arrow along the Bézier curve with three or four control `points`."""
    codes = [Path.MOVETO] + [Path.CURVE3 if len(points) == 3 else Path.CURVE4] * (len(points) - 1)
    path = Path([(point.real, point.imag) for point in points], codes)
    ax.add_patch(
        FancyArrowPatch(
            path=path, arrowstyle="-|>", mutation_scale=13, color=color, linewidth=linewidth
        )
    )


# State diagram


def plot_state_diagram(
    fit: Fit,
    *,
    ax: Axes | None = None,
    moves: int | None = None,
    covariates: CovariateValues | None = None,
) -> Axes:
    """Plot the states on a circle, with arrows whose width increases with their probability.

    Parameters
    ----------
    fit : Fit
        A fit of a single chain, or one process of a fit, with at most 50 states.
    ax : matplotlib.axes.Axes, optional
    moves : int, optional
        The number of most probable transitions to other states to draw for each state. By default
        all of them for up to 5 states, and otherwise 2.
    covariates : dict, optional
        As for `plot_transition`.

    Returns
    -------
    matplotlib.axes.Axes
    """
    fitted = unwrap_single_chain_fit(fit)
    n_states = len(fitted.states)
    max_arrows = (4 if n_states <= 5 else 2) if moves is None else validate_count("moves", moves)
    if n_states > _MAX_DIAGRAM_STATES:
        raise ValueError(
            f"a diagram shows at most {_MAX_DIAGRAM_STATES} states, but the fit has {n_states}; "
            "use plot_transition"
        )
    ax = style.create_panel(
        ax, (7, 3) if n_states <= 2 else (6.5, 5.5) if n_states <= 8 else (9, 8)
    )
    matrix, colors = compute_mean_matrix(fitted, covariates), style.get_state_colors(n_states)
    add_covariate_title(ax, fitted, covariates)
    off_diagonal = matrix * (1 - np.eye(n_states))

    # The states run clockwise from the top, or from the left if there are two.
    first_angle = np.pi if n_states == 2 else np.pi / 2
    directions = np.exp(1j * (first_angle - 2 * np.pi * np.arange(n_states) / n_states))
    centers, radius = directions * (n_states > 1), min(0.26, 1.7 / n_states)
    names = [style.format_label(state, 20) for state in fitted.states]
    names_fit_inside = all(len(str(state)) <= 3 for state in fitted.states)
    for state, (center, direction) in enumerate(zip(centers, directions, strict=True)):
        color, self_transition = tuple(colors[state]), matrix[state, state]
        _add_state_node(ax, center, radius, color, names[state] if names_fit_inside else None)
        lines, distance = [] if names_fit_inside else [names[state]], radius
        if self_transition > 0:
            loop = list(center + radius * direction * _LOOP_POINTS)
            _add_arrow(ax, loop, color, _get_arrow_width(self_transition))
            lines.append(format_probability(self_transition))
            distance *= _LOOP_EXTENT
        _add_outer_label(ax, center + direction * (distance + 0.04), direction, "\n".join(lines))
        for target in np.argsort(-off_diagonal[state], kind="stable")[:max_arrows]:
            if (probability := off_diagonal[state, target]) > 0:
                arc = _compute_arc(center, centers[target], radius, curvature=0.16)
                _add_transition_arrow(ax, arc, probability, color, n_states)

    if (np.count_nonzero(off_diagonal, axis=1) > max_arrows).any():
        noun = "transition" if max_arrows == 1 else "transitions"
        style.add_caption(ax, f"the {max_arrows} most probable {noun} out of each state")
    y_margin = _LOOP_EXTENT * radius + 0.25
    x_margin = y_margin + (0 if names_fit_inside else 0.04 * max(map(len, names)))
    ax.set_xlim(centers.real.min() - x_margin, centers.real.max() + x_margin)
    ax.set_ylim(centers.imag.min() - y_margin, centers.imag.max() + y_margin)
    ax.set_aspect("equal")
    ax.set_axis_off()
    return ax


def _get_arrow_width(probability: float) -> float:
    return float(0.8 + 3 * np.sqrt(probability))


def _add_state_node(
    ax: Axes, center: complex, radius: float, color: ColorType, label: str | None
) -> None:
    ax.add_patch(Circle((center.real, center.imag), radius, color=color, zorder=3))
    if label is not None:
        luminance = np.dot(to_rgba(color)[:3], [0.3, 0.6, 0.1])
        text_color = "white" if luminance < 0.45 else style.DARK_GRAY
        ax.text(center.real, center.imag, label, ha="center", va="center", color=text_color)


def _add_outer_label(ax: Axes, anchor: complex, direction: complex, text: str) -> None:
    """Add `text` so that it extends from `anchor` in the unit `direction`."""
    horizontal = (
        "center" if abs(direction.real) < 0.2 else "left" if direction.real > 0 else "right"
    )
    vertical = "center" if abs(direction.imag) < 0.6 else "bottom" if direction.imag > 0 else "top"
    ax.text(anchor.real, anchor.imag, text, ha=horizontal, va=vertical, ma="center", size=10)


def _add_transition_arrow(
    ax: Axes, arc: list[complex], probability: float, color: ColorType, n_states: int
) -> None:
    _add_arrow(ax, arc, color, _get_arrow_width(probability))
    if n_states > _MAX_STATES_WITH_ARROW_LABELS:
        return
    # With more states, a label near its source avoids the crossings at the center.
    t = 0.5 if n_states <= 3 else 0.3
    anchor = np.dot([(1 - t) ** 2, 2 * t * (1 - t), t**2], arc)
    box = {"facecolor": "white", "edgecolor": "none", "pad": 1, "alpha": 0.85}
    text = format_probability(probability)
    ax.text(anchor.real, anchor.imag, text, ha="center", va="center", size=9, bbox=box)


# Viterbi trellis


def plot_trellis(
    fit: Fit,
    data: DataLike = None,
    *,
    ax: Axes | None = None,
    steps: slice | None = None,
    sequence: Hashable = None,
    known_states: DataLike = None,
    continues: bool = False,
) -> Axes:
    """Plot the Viterbi trellis at `Fit.params`: its scores, its backpointers and the best path.

    The score of a node is the log probability of the best path that ends there, jointly with the
    data up to that step. A gray line leads to the previous state of that path. Hollow nodes are
    unreachable.

    Parameters
    ----------
    fit : Fit
        A fit of a single chain, or one process of a fit.
    data : array, Series, DataFrame or list of them, optional
        New data. By default, the fitted data.
    ax : matplotlib.axes.Axes, optional
    steps : slice, optional
        The indices of the steps to show, by default the first 10. Decoding still uses all the
        data. Scores are printed for up to 16 steps.
    sequence : hashable, optional
        The name of the sequence that `steps` indexes.
    known_states, continues
        As for `Fit.viterbi`.

    Returns
    -------
    matplotlib.axes.Axes
    """
    fitted = unwrap_single_chain_fit(fit)
    query, mapping = build_query(fitted, data, known_states, continues), fitted.model.state_mapping
    steps = slice(_DEFAULT_TRELLIS_STEPS) if steps is None else steps
    window = select_steps(query.observations.data, sequence, steps)
    n_steps, n_rows = window.stop - window.start, mapping.n_trellis_states
    if n_steps * n_rows > _MAX_TRELLIS_NODES:
        raise ValueError(
            f"steps selects {n_steps:,} steps of {n_rows} states, over the limit of "
            f"{_MAX_TRELLIS_NODES:,} nodes; select fewer, or use plot_states"
        )
    tables = run_viterbi(fitted, query, backpointers=True)
    scores, path = tables.log_scores[0, window], tables.paths[0, window]
    row_states, is_reachable = mapping.map_paths(np.arange(n_rows)), np.isfinite(scores)

    figsize = (float(np.clip(2 + 0.85 * n_steps, 5, 14)), min(10, 1.8 + 0.55 * n_rows))
    ax = style.create_panel(ax, figsize)
    _plot_trellis_edges(ax, tables.backpointers[0, window], is_reachable, path)
    row_colors = style.get_state_colors(len(fitted.states))[row_states]
    _plot_trellis_nodes(ax, row_colors, is_reachable, path)
    caption = "black: best path; gray: backpointers"
    if n_steps <= _MAX_STEPS_WITH_SCORES and n_rows <= _MAX_STATES_WITH_SCORES:
        _annotate_scores(ax, scores, path)
        caption += "; numbers: log scores"
    style.add_caption(ax, caption)
    _label_trellis_steps(ax, query, window)
    style.set_tick_labels(ax.yaxis, [fitted.states[state] for state in row_states])
    ax.set(xlim=(-0.5, n_steps - 0.5), ylim=(n_rows - 0.6, -0.7), ylabel="state")
    return ax


def _plot_trellis_edges(
    ax: Axes, backpointers: Integers, is_reachable: Booleans, path: Integers
) -> None:
    """Plot the (T, N) `backpointers`, which are negative at a first step, and the best `path`."""
    steps, rows = np.nonzero(is_reachable & (backpointers >= 0))
    lines = np.stack([steps - 1, backpointers[steps, rows], steps, rows], axis=1).reshape(-1, 2, 2)
    ax.add_collection(LineCollection(list(lines), colors="0.7", lw=0.9, label="backpointers"))
    # One segment per step: the path enters from before the window, and breaks between sequences.
    steps = np.arange(len(path))
    previous = backpointers[steps, path]
    x = np.column_stack([steps - 1, steps, np.full(len(path), np.nan)])
    y = np.column_stack([np.where(previous < 0, np.nan, previous), path, path])
    ax.plot(x.ravel(), y.ravel(), color=style.DARK_GRAY, linewidth=2.5, label="best path")


def _plot_trellis_nodes(
    ax: Axes, row_colors: Floats, is_reachable: Booleans, path: Integers
) -> None:
    n_steps, n_rows = is_reachable.shape
    steps, rows = np.indices(is_reachable.shape).reshape(2, -1)
    faces = np.where(is_reachable.reshape(-1, 1), row_colors[rows], 1.0)
    outlines = np.where((rows == path[steps])[:, None], to_rgba(style.DARK_GRAY), row_colors[rows])
    area = min(130, 4000 / max(n_steps, 2 * n_rows))
    ax.scatter(steps, rows, area, faces, edgecolors=list(outlines), linewidths=1.5, zorder=3)


def _annotate_scores(ax: Axes, scores: Floats, path: Integers) -> None:
    for step, row in zip(*np.nonzero(np.isfinite(scores)), strict=True):
        ax.annotate(
            f"{scores[step, row]:.1f}",
            (step, row),
            (0, 9),
            textcoords="offset points",
            ha="center",
            size=8,
            weight="bold" if path[step] == row else "normal",
            bbox={"facecolor": "white", "edgecolor": "none", "pad": 0.5, "alpha": 0.8},
        )


def _label_trellis_steps(ax: Axes, query: Query, window: slice) -> None:
    """Label each step with its time, and with its observation if that is a scalar."""
    step_times, values = query.observations.data.step_times, query.observations.encoded.values
    labels = [times.format_label(time) for time in step_times[window]]
    if isinstance(step_times, pd.DatetimeIndex):
        labels = [label.replace(" ", "\n") for label in labels]
    if is_scalar := values.shape[1] == 1:
        symbols = query.model.variables[0].symbols
        observations = (
            "missing" if np.isnan(value) else symbols[int(value)] if symbols else f"{value:.4g}"
            for value in values[window, 0]
        )
        labels = [f"{time}\n{value}" for time, value in zip(labels, observations, strict=True)]
    style.set_tick_labels(ax.xaxis, labels, _MAX_STEPS_WITH_SCORES)
    ax.tick_params(axis="x", labelsize="small")
    if len(labels) <= _MAX_STEPS_WITH_SCORES:
        longest_lines = [max(label.split("\n"), key=len) for label in labels]
        style.rotate_long_ticks(ax, longest_lines, 11 * len(labels))
    ax.set_xlabel("step and observation" if is_scalar else "step")


# Influence diagram


def plot_influence(model: ModelWrapper | Fit, steps: int = 3, *, ax: Axes | None = None) -> Axes:
    """Plot the graphical model, unrolled over a few steps.

    Hidden variables are open circles, observed ones are shaded circles, and covariates are squares.

    Parameters
    ----------
    model : HMM, MarkovChain or Fit
        A model with at most 20 variables per step.
    steps : int, default 3
        The number of steps to unroll, at most 20.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    if isinstance(model, Fit):
        edges = get_fitted_model(model).model.get_dependencies()
    elif isinstance(model, ModelWrapper):
        edges = get_declared_model(model).get_dependencies()
    else:
        raise TypeError(f"model must be an HMM or a Fit, got {model!r:.80}")
    if validate_count("steps", steps) > _MAX_INFLUENCE_STEPS:
        raise ValueError(f"steps must be at most {_MAX_INFLUENCE_STEPS}, got {steps}")
    # Only a chain of independent observed states has no edges.
    nodes = _sort_nodes(edges) or [DependencyNode(STATE_NODE.name, "observed")]
    if len(nodes) > _MAX_INFLUENCE_ROWS:
        raise ValueError(
            f"a diagram shows at most {_MAX_INFLUENCE_ROWS} variables, but the model has "
            f"{len(nodes)}"
        )

    ax = style.create_panel(ax, (min(14, 2 + 1.3 * steps), 0.7 + 0.9 * len(nodes)))
    x = [_STEP_SPACING * step for step in range(steps)]
    for row, node in enumerate(nodes):
        for step in range(steps):
            _add_variable_node(ax, node, x[step], row)
    for source, target, lag in edges:
        source_row, target_row = nodes.index(source), nodes.index(target)
        crosses_node = lag > 1 or (lag == 0 and abs(target_row - source_row) > 1)
        for step in range(lag, steps):
            start, end = complex(x[step - lag], source_row), complex(x[step], target_row)
            arc = _compute_arc(start, end, _NODE_RADIUS, curvature=-0.3 if crosses_node else 0)
            _add_arrow(ax, arc, style.DARK_GRAY, linewidth=1.2)

    ax.set_xticks(x, [f"t = {step}" for step in range(steps)])
    style.set_tick_labels(ax.yaxis, [node.name for node in nodes])
    # The margins leave room for the curved arrows.
    right = x[-1] + max(0.5, 0.2 * len(nodes))
    top = -max(0.5, 0.15 + 0.25 * max((edge.lag for edge in edges), default=0))
    ax.set(xlim=(-0.5, right), ylim=(len(nodes) - 0.5, top), aspect="equal")
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0)
    return ax


def _sort_nodes(edges: list[DependencyEdge]) -> list[DependencyNode]:
    """Return the nodes in rows: covariates of the chain, hidden, observed, other covariates."""
    chain_inputs = {edge.source for edge in edges if edge.target.kind == "hidden"}
    nodes = dict.fromkeys(node for edge in edges for node in (edge.source, edge.target))
    ranks = {"hidden": 1, "observed": 2}
    return sorted(nodes, key=lambda node: ranks.get(node.kind, 0 if node in chain_inputs else 3))


def _add_variable_node(ax: Axes, node: DependencyNode, x: float, y: float) -> None:
    side = 1.5 * _NODE_RADIUS
    shape = (
        Rectangle((x - side / 2, y - side / 2), side, side)
        if node.kind == "covariate"
        else Circle((x, y), _NODE_RADIUS)
    )
    face_color = "white" if node.kind == "hidden" else style.LIGHT_GRAY
    shape.set(facecolor=face_color, edgecolor=style.DARK_GRAY)
    ax.add_patch(shape)
