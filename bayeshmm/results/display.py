"""Text and HTML representations of models and fits.

Debuggers and notebooks request these implicitly, so they are quick and never raise.
"""

from collections.abc import Hashable, Iterable
from contextlib import suppress
from dataclasses import replace
from html import escape

import numpy as np
import pandas as pd

from bayeshmm.model import DeclaredModel
from bayeshmm.results.fitted_model import FittedModel
from bayeshmm.results.labeling import (
    DEFAULT_INTERVAL,
    build_row_index,
    build_row_mask,
    flatten_draws,
    get_reported_parameters,
    get_tail_probabilities,
)

_MAX_ITEMS = 10
_MAX_ROWS = 40
_MAX_MODEL_LINES = 30
_MAX_LINE_LENGTH = 300
_MAX_NAME_LENGTH = 60
# The number of entries shown along each axis, by the number of axes; 2 for larger arrays.
_MAX_AXIS_LENGTH = {1: 8, 2: 4}
# Convergence is checked only up to this many parameters times draws.
_MAX_DIAGNOSTICS_SIZE = 200_000
_TITLES = {
    "posterior": "Posterior",
    "map": "MAP estimate",
    "ml": "Maximum likelihood estimate",
    "mmi": "Maximum mutual information estimate",
    "mdi": "Minimum discrimination information estimate",
    "known": "Known parameters",
}


def _truncate_text(value: object, max_length: int = _MAX_LINE_LENGTH) -> str:
    text = str(value)
    return text if len(text) <= max_length else f"{text[: max_length - 1]}…"


def _truncate_items(items: list[str], max_items: int = _MAX_ITEMS) -> list[str]:
    note = [f"… and {len(items) - max_items:,} more"] if len(items) > max_items else []
    return [_truncate_text(item) for item in items[:max_items]] + note


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _format_states(states: tuple[Hashable, ...]) -> str:
    if not states:
        return "the states of the data"
    names = _truncate_items([_truncate_text(state, _MAX_NAME_LENGTH) for state in states])
    return f"{_format_count(len(states), 'state')}: {', '.join(names)}"


def _format_title(fitted: FittedModel) -> str:
    title = _TITLES[fitted.estimate]
    return title if fitted.estimate == "known" else f"{title} by {fitted.method}"


def _format_header(fitted: FittedModel) -> list[str]:
    """Return lines for the states, the size of the data, convergence and the warnings."""
    lines = [_format_states(fitted.states)]
    if fitted.observations is not None:
        data = fitted.observations.data
        steps = _format_count(data.n_steps, "step")
        lines.append(f"{steps} in {_format_count(data.n_sequences, 'sequence')}")
    if fitted.estimate == "known":
        return lines
    is_small = sum(values.size for values in fitted.draws.values()) <= _MAX_DIAGNOSTICS_SIZE
    if fitted.estimate != "posterior" or is_small or fitted.has_cached_diagnostics:
        status, warnings = "converged" if fitted.converged else "not converged", fitted.warnings
    else:
        status = "convergence not yet checked (see .converged)"
        warnings = list(fitted.result.warnings)
    if fitted.estimate == "posterior":
        chains = _format_count(fitted.result.n_chains, "chain")
        status = f"{_format_count(fitted.n_draws, 'draw')} in {chains}, {status}"
    return [*lines, status, *_truncate_items([f"Warning: {message}" for message in warnings])]


def _format_estimates(fitted: FittedModel) -> tuple[pd.DataFrame, list[str]]:
    """Return the leading entries of each parameter as text, and a line for the omitted ones.

    This avoids `build_summary`, whose standard errors and diagnostics can be slow.
    """
    parameters, truncated, draws = get_reported_parameters(fitted.model.parameters), [], {}
    for parameter in parameters[:_MAX_ROWS]:
        length = _MAX_AXIS_LENGTH.get(len(parameter.axes), 2)
        axes = {dim: labels[:length] for dim, labels in parameter.axes.items()}
        truncated.append(replace(parameter, axes=axes))
        draws[parameter.name] = fitted.draws[parameter.name][:, *[slice(length)] * len(axes)]
    rows = build_row_index(truncated)[:_MAX_ROWS]
    values = flatten_draws(truncated, draws)[:, :_MAX_ROWS]
    columns = {"estimate": values[0]}
    if fitted.estimate == "posterior":
        means = [p.constraint.compute_mean(draws[p.name]).ravel() for p in truncated]
        columns = {
            "mean": np.concatenate(means)[:_MAX_ROWS],
            "sd": values.std(axis=0, ddof=min(1, len(values) - 1)),
        }
        for probability in get_tail_probabilities(DEFAULT_INTERVAL):
            columns[f"{probability:.1%}"] = np.quantile(values, probability, axis=0)
    table = pd.DataFrame(columns, [_truncate_text(name, _MAX_NAME_LENGTH) for name in rows])
    table = table[build_row_mask(truncated)[:_MAX_ROWS]]
    n_omitted = int(build_row_mask(parameters).sum()) - len(table)
    footer = [f"… and {n_omitted:,} more in .summary()"] if n_omitted else []
    return table.map("{:.4g}".format), footer


def _render_lines(lines: Iterable[str]) -> str:
    return "".join(f"<div>{escape(line)}</div>" for line in lines)


def _render_container(title: str, body: str) -> str:
    # The classes stop MathJax from typesetting the text between two dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore"><b>{escape(title)}</b>{body}</div>'


def format_fit(fitted: FittedModel) -> str | None:
    """Return the text representation of a fit, or None if building it fails."""
    with suppress(Exception):
        table, footer = _format_estimates(fitted)
        header = [f"  {line}" for line in _format_header(fitted)]
        return "\n".join([f"<Fit: {_format_title(fitted)}>", *header, table.to_string(), *footer])
    return None


def render_fit(fitted: FittedModel) -> str | None:
    """Return the HTML representation of a fit, or None, which makes a notebook use the text."""
    with suppress(Exception):
        table, footer = _format_estimates(fitted)
        header = _render_lines(_format_header(fitted))
        body = header + table.to_html(border=0) + _render_lines(footer)
        return _render_container(_format_title(fitted), body)
    return None


def render_model(title: str, model: DeclaredModel) -> str | None:
    """Return the states and priors of a model as HTML, or None if building it fails."""
    with suppress(Exception):
        lines = escape("\n".join(_truncate_items(model.format_lines(), _MAX_MODEL_LINES)))
        listing = f'<pre style="white-space: pre-wrap">{lines}</pre>'
        return _render_container(title, _render_lines([_format_states(model.states)]) + listing)
    return None
