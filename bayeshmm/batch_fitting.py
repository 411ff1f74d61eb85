"""Batch fitting: a separate fit for each of many series, which can resume after failures."""

from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Executor
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
import xarray as xr

from bayeshmm import parallel
from bayeshmm.cancellation import recover_discarded_interrupts
from bayeshmm.data import DataLike
from bayeshmm.data.reading import describe_absent_column, list_names
from bayeshmm.data.tables import convert_to_pandas, is_table
from bayeshmm.fit import Fit
from bayeshmm.model import Model
from bayeshmm.results import emit_fit_warning
from bayeshmm.worker_failures import Schedule

type SeriesResults = dict[Hashable, Fit | Exception]


@dataclass(frozen=True)
class PendingSeries:
    """The state needed to fit the series that have not run. It holds none of their data."""

    fit_function: Callable[..., Fit]  # takes a series, `seed=` and `options`
    options: Mapping[str, object]
    model: Model
    names: list[Hashable]  # of all the series, in order
    seeds: dict[Hashable, np.random.Generator]  # of the pending ones
    schedule: Schedule


class Fits(dict[Hashable, Fit]):
    """The fits by the name of their series, in the order given.

    Attributes
    ----------
    errors : dict
        The exception of each series that failed.
    """

    errors: dict[Hashable, Exception]
    _pending: PendingSeries | None = None

    @property
    def not_run(self) -> list[Hashable]:
        """The names of the series that an executor left unfinished when it broke."""
        return [] if self._pending is None else list(self._pending.seeds)

    def resume(
        self, data: DataLike, *, executor: Executor | None = None, progressbar: bool = True
    ) -> Fits:
        """Fit the series in `not_run`, with the options and seeds of the original call.

        Parameters
        ----------
        data : list, dict or table
            All the data that `fit_each` was given.
        executor : concurrent.futures.Executor, optional
            Runs the fits.
        progressbar : bool
            Whether to show a progress bar.

        Returns
        -------
        Fits
            These fits and errors together with the new ones.
        """
        if self._pending is None:
            return self
        series = _match_series(split_series(data, self._pending.model), self._pending.names)
        results: SeriesResults = {**self, **self.errors}
        return _fit_pending_series(self._pending, series, results, executor, progressbar)

    @property
    def params(self) -> xr.Dataset:
        """The `params` of every fit, concatenated along the dimension `sequence`."""
        if not self:
            raise ValueError("no series has a fit; call resume(data) to fit those in not_run")
        names = pd.Index(list(self), name="sequence", tupleize_cols=False)
        return xr.concat([fit.params for fit in self.values()], names, join="outer")

    def __repr__(self) -> str:
        not_run = f", {len(self.not_run)} not run" if self.not_run else ""
        return f"<Fits: {len(self)} fitted, {len(self.errors)} failed{not_run}>"


def split_series(data: DataLike, model: Model) -> dict[Hashable, DataLike]:
    """Return the series in a dict, in a list, or in a table that `model.by` splits."""
    by, table = model.by, convert_to_pandas(data, model.time)
    if isinstance(table, pd.DataFrame | pd.Series) and by is not None:
        if by not in (names := list_names(table)):
            raise ValueError(describe_absent_column("by", by, "data", names))
        return dict(iter(table.groupby(by, sort=False, dropna=False, observed=True)))
    if not isinstance(data, Mapping | list | tuple):
        raise TypeError("fit_each takes a list or dict of series, or a table and a model with by=")
    items = data.items() if isinstance(data, Mapping) else enumerate(data)
    # As an item of a list, a series needs no `by` of its own.
    return {
        name: [item]
        if by is not None and (is_table(item) or isinstance(item, xr.DataArray))
        else item
        for name, item in items
    }


def _match_series[T](series: Mapping[Hashable, T], names: list[Hashable]) -> dict[Hashable, T]:
    """Return `series` with `names` as its keys, after checking that it has the same names."""
    if len(series) != len(names):
        raise ValueError(f"data has {len(series)} series, but fit_each was given {len(names)}")
    for name, expected in zip(series, names, strict=True):
        if repr(name) != repr(expected):  # a NaN group key is not equal to itself
            raise ValueError(f"data has the series {name!r} where fit_each was given {expected!r}")
    return dict(zip(names, series.values(), strict=True))


def _fit_series(fit_function: Callable[..., Fit], job: tuple[DataLike, np.random.Generator]) -> Fit:
    series, seed = job
    fit = fit_function(series, seed=seed)
    fit.warnings  # noqa: B018 (the convergence checks belong on the worker too)
    return fit


def _warn_about_problems(fits: Fits, total: int, executor_error: Exception | None) -> None:
    if fits.not_run:
        emit_fit_warning(
            f"{len(fits.not_run)} of {total} series were not run, and are in .not_run, because the "
            f"executor failed with {executor_error!r}. To fit them, call .resume(data)."
        )
    first_warnings = {name: fit.warnings[0] for name, fit in fits.items() if fit.warnings}
    for problems, description in (
        (fits.errors, "failed, and are in .errors"),
        (first_warnings, "have warnings, in each fit's .warnings"),
    ):
        for name, problem in list(problems.items())[:1]:
            emit_fit_warning(
                f"{len(problems)} of {total} series {description}. For {name!r}: {problem}"
            )


@recover_discarded_interrupts()
def _fit_pending_series(
    pending: PendingSeries,
    series: Mapping[Hashable, DataLike],
    results: SeriesResults,
    executor: Executor | None,
    progressbar: bool,
) -> Fits:
    """Add the pending series to `results`, and return them all. `pending` is left unchanged."""
    has_executor = isinstance(parallel.resolve_workers(None, executor), Executor)
    defaults = {"cores": 1} if has_executor else {}
    fit_function = partial(pending.fit_function, **{**defaults, **pending.options})
    jobs = {name: (series[name], deepcopy(seed)) for name, seed in pending.seeds.items()}
    schedule = deepcopy(pending.schedule)
    with parallel.show_progress("Fitting each series", len(jobs), progressbar) as advance:

        def record_result(name: Hashable, result: Fit | Exception) -> None:
            results[name] = result
            advance(1)

        error = schedule.run_jobs(partial(_fit_series, fit_function), jobs, executor, record_result)
    ordered = [(name, results[name]) for name in series if name in results]
    fits = Fits({name: result for name, result in ordered if isinstance(result, Fit)})
    fits.errors = {name: result for name, result in ordered if isinstance(result, Exception)}
    if seeds := {name: seed for name, seed in pending.seeds.items() if name not in results}:
        fits._pending = replace(pending, seeds=seeds, schedule=schedule)
    elif fits.errors and not fits:
        raise next(iter(fits.errors.values()))
    _warn_about_problems(fits, len(series), error)
    return fits


def fit_each_series(
    fit_function: Callable[..., Fit],
    options: Mapping[str, object],
    data: DataLike,
    model: Model,
    rng: np.random.Generator,
    executor: Executor | None,
    progressbar: bool,
) -> Fits:
    """Return `fit_function(series, seed=..., **options)` for each series in `data`."""
    series = split_series(data, model)
    names = list(series)
    seeds = dict(zip(names, rng.spawn(len(names)), strict=True))
    pending = PendingSeries(fit_function, options, model, names, seeds, Schedule.from_keys(names))
    return _fit_pending_series(pending, series, {}, executor, progressbar)
