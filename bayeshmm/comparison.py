"""`compare_estimates`: several fits of one model in one table."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from bayeshmm.fit import Fit, get_fitted_model
from bayeshmm.model import LabelSymmetries
from bayeshmm.parameters import Draws
from bayeshmm.results import (
    DEFAULT_INTERVAL,
    FittedModel,
    build_query,
    build_row_index,
    build_row_mask,
    flatten_draws,
    get_reported_parameters,
    get_tail_probabilities,
)
from bayeshmm.types import Floats


def _compute_smoothed_probabilities(fitted: FittedModel) -> Floats:
    """Return the (1, T, K) state probabilities of the fitted data at the point estimate."""
    smoothed = build_query(fitted).run_forward(fitted.point).smooth()
    return fitted.model.state_mapping.sum_by_state(smoothed)


def _align_draws(fitted: FittedModel, reference: FittedModel) -> Draws:
    """Return the draws with their exchangeable states permuted to match those of `reference`."""
    parameters, n_states = fitted.model.parameters, len(fitted.states)
    data, reference_data = fitted.observations, reference.observations
    if fitted is reference or data is None or reference_data is None:
        return fitted.draws
    if data.known_states is not None or parameters.states_are_observed:
        return fitted.draws
    if not np.array_equal(data.encoded.values, reference_data.encoded.values, equal_nan=True):
        return fitted.draws
    if fitted.model.state_mapping.processes or reference.model.state_mapping.processes:
        return fitted.draws  # both are in the stable order already
    target = _compute_smoothed_probabilities(reference)[0]
    agreement = target.T @ _compute_smoothed_probabilities(fitted)
    is_ordered = fitted.states != tuple(range(n_states)) or fitted.model.order_by
    pinned = range(n_states) if is_ordered else ()
    symmetries = LabelSymmetries.from_parameters(parameters, n_states, pinned)
    return parameters.permute_states(fitted.draws, symmetries.match_states(agreement))


def label_fits(fits: Sequence[Fit], named: Mapping[str, Fit]) -> dict[str, Fit]:
    """Return the fits by keyword, or else by their kind of estimate, numbered if it repeats."""
    for index, fit in enumerate((*fits, *named.values())):
        if not isinstance(fit, Fit):
            raise TypeError(f"compare_estimates takes fits, but argument {index} is {fit!r:.80}")
    if not fits and not named:
        raise TypeError("compare_estimates needs at least one fit")
    labeled: dict[str, Fit] = {}
    for fit in fits:
        kind = fit.estimate if fit.estimate in ("posterior", "known") else fit.estimate.upper()
        label, number = kind, 1
        while label in labeled or label in named:
            number += 1
            label = f"{kind} {number}"
        labeled[label] = fit
    return labeled | dict(named)


def compare_estimates(*fits: Fit, interval: float = DEFAULT_INTERVAL, **named: Fit) -> pd.DataFrame:
    """Tabulate the estimates of several fits side by side.

    Exchangeable, numbered states are permuted to match those of the first fit.

    Parameters
    ----------
    *fits : Fit
        Fits with the same states. Each is labeled by its kind of estimate: `ML`, `MAP`, `known` or
        `posterior`, followed by a number if the kind repeats.
    interval : float, default 0.89
        The probability of a posterior's equal-tailed interval.
    **named : Fit
        Further fits, each labeled by its keyword.

    Returns
    -------
    pandas.DataFrame
        One row per scalar parameter. A point estimate has one column, named by its label, and a
        posterior has three, such as `posterior mean`, `posterior lower` and `posterior upper`.
    """
    by_label = {label: get_fitted_model(fit) for label, fit in label_fits(fits, named).items()}
    tail_probabilities, reference = get_tail_probabilities(interval), next(iter(by_label.values()))
    estimated_names = {
        parameter.name
        for fitted in by_label.values()
        if fitted.estimate != "known"
        for parameter in get_reported_parameters(fitted.model.parameters)
    }
    columns: list[pd.Series] = []
    nonzero_rows: set[str] = set()
    for label, fitted in by_label.items():
        if fitted.states != reference.states:
            raise ValueError(
                f"{label} has states {fitted.states}, but the first fit has {reference.states}"
            )
        parameters, draws = fitted.model.parameters, _align_draws(fitted, reference)
        point = fitted.point if draws is fitted.draws else parameters.compute_mean(draws)
        shown = [p for p in parameters.values() if p.name in estimated_names or not estimated_names]
        rows, estimates = build_row_index(shown), flatten_draws(shown, point)[0]
        nonzero_rows.update(rows[build_row_mask(shown)])
        if fitted.estimate != "posterior":
            columns.append(pd.Series(estimates, rows, name=label))
            continue
        lower, upper = np.quantile(flatten_draws(shown, draws), tail_probabilities, axis=0)
        for statistic, values in {"mean": estimates, "lower": lower, "upper": upper}.items():
            columns.append(pd.Series(values, rows, name=f"{label} {statistic}"))
    table = pd.concat(columns, axis=1, sort=False)
    return table[table.index.isin(nonzero_rows)]
