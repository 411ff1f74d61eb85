"""Leave-one-out and leave-future-out cross-validation, with results in ArviZ's types.

Both use Pareto-smoothed importance sampling (PSIS; Vehtari, Simpson, Gelman, Yao and Gabry), and
equal `az.loo` and `az.lfo_cv`. Those process one point at a time, which for a long series is slower
than sampling, and fail at a point whose log density is equal in all draws. N is the number of
points and B of draws. `efficiency` is the effective sample size per draw.
"""

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from bayeshmm import parallel
from bayeshmm.cancellation import recover_discarded_interrupts
from bayeshmm.data import DataLike, Sequences, times
from bayeshmm.global_state import lock_global_state
from bayeshmm.inference import Objective, select_fastest_sampler
from bayeshmm.model import DeclaredModel, reset_model_priors
from bayeshmm.parameters import Draws
from bayeshmm.results.fitted_model import FittedModel
from bayeshmm.results.fitting import emit_fit_warning, fit_model
from bayeshmm.results.labeling import label_steps
from bayeshmm.results.query import Query, build_query, restore_known_states
from bayeshmm.trellis.batch import log
from bayeshmm.types import Floats, Integers, Seed
from bayeshmm.validation import check_memory, validate_choice, validate_count

if TYPE_CHECKING:
    from arviz_stats.utils import ELPDDataLFO, ELPDDataLOO

# Above this Pareto shape, importance sampling fails for any practical number of draws.
MAX_PARETO_SHAPE = 0.7
# Gibbs chains start at the mode and have nothing to adapt.
_GIBBS_TUNE = 100
# The generalized Pareto distribution is not fitted to fewer values than this.
_MIN_TAIL_LENGTH = 5


def _fit_generalized_pareto(exceedances: Floats) -> tuple[Floats, Floats]:
    """Return the (N, 1) shape and scale for ascending rows, by Zhang and Stephens' estimator."""
    n = exceedances.shape[1]
    grid_size = 30 + math.isqrt(n)
    quartile = exceedances[:, [int(n / 4 - 0.5)]]
    offsets = 1 - np.sqrt(grid_size / (np.arange(grid_size) + 0.5))
    grid = 1 / exceedances[:, -1:] + offsets / (3 * quartile)
    shapes = np.log1p(-grid[..., None] * exceedances[:, None]).mean(axis=2)
    profile_likelihood = n * (np.log(-grid / shapes) - shapes - 1)
    weights = np.exp(profile_likelihood - profile_likelihood.max(axis=1, keepdims=True))
    rate = (np.vecdot(grid, weights) / weights.sum(axis=1))[:, None]
    shape = np.log1p(-rate * exceedances).mean(axis=1, keepdims=True)
    # A prior with the weight of ten draws shrinks the shape toward 0.5.
    shrunk_shape = np.where(quartile > exceedances[:, :1], (n * shape + 5) / (n + 10), np.nan)
    return shrunk_shape, -shape / rate


def _get_tail_length(n_draws: int, efficiency: float) -> int:
    return int(3 * math.sqrt(n_draws / efficiency) if n_draws * efficiency > 225 else n_draws / 5)


def _smooth_tail(log_ratios: Floats, cutoff: Floats) -> tuple[Floats, Floats]:
    """Return smoothed log ratios and (N,) shapes, for ascending ratios from `cutoff` to 1."""
    length = log_ratios.shape[1]
    with np.errstate(all="ignore"):
        shape, scale = _fit_generalized_pareto(np.exp(log_ratios) - cutoff)
        log_survival = np.log1p(-(np.arange(length) + 0.5) / length)
        smoothed = np.log(cutoff + scale * np.expm1(-shape * log_survival) / shape)
    smoothed = np.where(np.isfinite(smoothed), np.minimum(smoothed, 0.0), log_ratios)
    # The fit fails for a constant tail (shape 0), and for one that mostly underflows (shape inf).
    fallback = np.where(log_ratios[:, 0] >= math.log(np.finfo(np.float64).tiny), 0.0, np.inf)
    return smoothed, np.where(np.isnan(shape[:, 0]), fallback, shape[:, 0])


def _compute_log_mean_exp(values: Floats) -> Floats:
    """Return the (N,) logarithm of the mean of exp(`values`) along each row."""
    maximum = np.nan_to_num(values.max(axis=1, keepdims=True), neginf=0.0)
    return np.asarray(log(np.exp(values - maximum).mean(axis=1)) + maximum[:, 0])


def compute_psis_loo(log_densities: Floats, efficiency: float) -> Floats:
    """Return (3, N): the leave-one-out score, the in-sample score and the Pareto shape."""
    (n_points, n_draws), in_sample = log_densities.shape, _compute_log_mean_exp(log_densities)
    tail_length = _get_tail_length(n_draws, efficiency)
    minimum = log_densities.min(axis=1, keepdims=True)
    log_ratios = np.subtract(minimum, log_densities, order="C")
    if tail_length < _MIN_TAIL_LENGTH:
        scores = minimum[:, 0] - _compute_log_mean_exp(log_ratios)
        return np.array([scores, in_sample, np.full(n_points, np.inf)])
    log_ratios.partition(n_draws - tail_length - 1, axis=1)
    body, tail = np.exp(log_ratios[:, :-tail_length]), np.sort(log_ratios[:, -tail_length:], axis=1)
    smoothed, shapes = _smooth_tail(tail, body[:, -1:])
    # An unsmoothed weight times its density is the same for every draw.
    log_numerator = np.logaddexp(
        math.log(n_draws - tail_length), np.logaddexp.reduce(smoothed - tail, axis=1)
    )
    log_denominator = np.log(body.sum(axis=1) + np.exp(smoothed).sum(axis=1))
    return np.array([minimum[:, 0] + log_numerator - log_denominator, in_sample, shapes])


@np.errstate(invalid="ignore")
def _compute_psis_scores(
    log_densities: Floats, log_ratios: Floats, efficiency: float
) -> tuple[Floats, Floats]:
    """Return the (N,) log of the PSIS-weighted mean of the (N, B) densities, and the shapes."""
    n_points, n_draws = log_densities.shape
    log_weights = log_ratios - log_ratios.max(axis=1, keepdims=True)
    tail_length, shapes = _get_tail_length(n_draws, efficiency), np.full(n_points, np.inf)
    if tail_length >= _MIN_TAIL_LENGTH:
        rows = np.arange(n_points)[:, None]
        # The indices of the cutoff and of the tail, in ascending order of weight.
        indices = log_weights.argpartition(-tail_length - 1, axis=1)[:, -tail_length - 1 :]
        indices = indices[rows, log_weights[rows, indices].argsort(axis=1)]
        largest = log_weights[rows, indices]
        smoothed, shapes = _smooth_tail(largest[:, 1:], np.exp(largest[:, :1]))
        log_weights[rows, indices[:, 1:]] = smoothed
    scores = _compute_log_mean_exp(log_weights + log_densities) - _compute_log_mean_exp(log_weights)
    return scores, shapes


def _compute_sum_error(scores: Floats) -> float:
    """Return the standard error of the sum of pointwise scores, from their sample variance."""
    return math.sqrt(len(scores) * scores.var(ddof=min(1, len(scores) - 1)))


def _run_psis_loo(log_densities: Floats, points: Integers, efficiency: float) -> Floats:
    """Run `compute_psis_loo` on the columns `points` of the (B, N) `log_densities`."""

    def run_batch(batch: slice) -> Floats:
        return compute_psis_loo(log_densities.T[points[batch]], efficiency)

    batches = parallel.split_batches(len(points), len(log_densities) // 2)
    return np.hstack(list(parallel.map_parallel(run_batch, batches)))


def compute_loo(fitted: FittedModel, data: DataLike = None, by: str = "step") -> "ELPDDataLOO":
    """Return the leave-one-out scores, without emitting a warning. See `Fit.loo`."""
    from arviz_stats.utils import ELPDDataLOO

    validate_choice("by", by, ("step", "sequence"))
    query = build_query(fitted, data)
    if (training_query := restore_known_states(fitted, query)) is not None:
        query = training_query
    elif fitted.n_draws > 1:
        raise ValueError(
            "the loo of a posterior needs the fitted data; for new data, use log_score"
        )
    sequences, observed_mask = query.observations.data, query.observations.encoded.observed_mask
    if by == "step":
        query.check_leave_one_out('loo(by="step")', 'use lfo, or by="sequence"')
        row_steps = sequences.label_array(np.arange(sequences.n_steps), ("time",)).values
        points, n_terms = row_steps[observed_mask[row_steps]], sequences.n_steps
    else:
        points = np.flatnonzero(np.logical_or.reduceat(observed_mask, sequences.bounds[:-1]))
        n_terms = sequences.n_sequences
        if len(points) < 2:
            raise ValueError('by="sequence" needs several sequences; for one, use by="step"')

    def compute_log_densities(draws: Draws) -> Floats:
        forward = query.run_forward(draws)
        return forward.leave_one_out()[1] if by == "step" else forward.log_likelihood

    @lock_global_state
    def label_points(values: Floats, name: str) -> xr.DataArray:
        if by == "step":
            return label_steps(sequences, values, points, name)
        return xr.DataArray(values, {by: sequences.names[points].rename(by)}, (by,), name)

    log_densities = query.collect_batches(compute_log_densities, fitted.draws, n_terms)
    scores = in_sample = log_densities[0, points]
    pareto_k, max_shape, is_unreliable = None, MAX_PARETO_SHAPE, False
    if fitted.n_draws > 1:
        scores, in_sample, shapes = _run_psis_loo(log_densities, points, fitted.relative_efficiency)
        max_shape = min(1 - 1 / math.log10(fitted.n_draws), max_shape)
        pareto_k, is_unreliable = label_points(shapes, "pareto_k"), bool((shapes > max_shape).any())
    return ELPDDataLOO(
        elpd=float(scores.sum()),
        se=_compute_sum_error(scores),
        p=float((in_sample - scores).sum()),
        n_samples=fitted.n_draws,
        n_data_points=len(scores),
        scale="log",
        warning=is_unreliable,
        good_k=max_shape,
        elpd_i=label_points(scores, "elpd_i"),
        pareto_k=pareto_k,  # type: ignore[arg-type]
    )


def warn_about_loo(loo: "ELPDDataLOO", by: str) -> None:
    """Emit a `FitWarning` if some Pareto shapes of `loo` are too high."""
    if loo.warning:
        n_unreliable = int((loo.pareto_k > loo.good_k).sum())
        emit_fit_warning(
            f"The Pareto shape is above {loo.good_k:.2f} for {n_unreliable} of "
            f"{loo.n_data_points} {by}s: they are too influential for importance sampling, so loo "
            "is likely too high. pareto_k identifies them; lfo and log_score are not affected."
        )


class ExpandingWindow:
    """Refits of a model to the beginning of its data.

    Observed steps are numbered in the order of their time, or else of their position in the
    sequence. The forecast origin n has the first n of them for training.

    Attributes
    ----------
    observed_steps : (N,) array
        The step of each observation, in that order.
    warnings : list of str
        A message for each refit that did not converge.
    """

    def __init__(self, fitted: FittedModel, seed: Seed, options: Mapping[str, object]) -> None:
        self._observations = fitted.require_observations("lfo")
        self._model, self._estimate = fitted.require_declared_model("lfo"), fitted.estimate
        if fitted.estimate not in ("posterior", "map", "ml"):
            raise ValueError(
                f"an {fitted.estimate.upper()} estimate cannot be refitted from its data"
            )
        self._candidate_options = self._list_refit_options(fitted, seed, dict(options))
        self._refit_model: DeclaredModel | None = None
        self.data = self._observations.data
        bounds, values = self.data.bounds, self.data.time_values
        ticks = times.compute_positions(bounds) if values is None else times.get_ticks(values)
        self._sorted_steps = np.argsort(ticks, kind="stable")
        observed_mask = self._observations.encoded.observed_mask
        self._observed_ranks = np.flatnonzero(observed_mask[self._sorted_steps])
        self.observed_steps = self._sorted_steps[self._observed_ranks]
        self.warnings: list[str] = []

    def _list_refit_options(
        self, fitted: FittedModel, seed: Seed, overrides: dict[str, object]
    ) -> list[dict[str, object]]:
        """Return the options for refits. Each set is used until a refit does not converge."""
        options: dict[str, object] = {"method": fitted.method, "seed": np.random.default_rng(seed)}
        if fitted.estimate != "posterior":
            return [options | overrides]
        n_chains = fitted.result.n_chains
        options |= {"draws": fitted.n_draws // n_chains, "chains": n_chains, "progressbar": False}
        gibbs_options = options | {"method": "gibbs", "tune": _GIBBS_TUNE}
        if overrides.get("method", fitted.method) == "gibbs":
            return [gibbs_options | overrides]
        if fitted.method == "nuts" and not overrides:
            objective = Objective(self._model, self._observations, self._model.parameters)
            if select_fastest_sampler(objective) == "gibbs":
                return [gibbs_options, options]
        return [options | overrides]

    def select_training_data(self, origin: int) -> tuple[Sequences, np.ndarray | None]:
        """Return the data before `origin`, and its known states as indices or None."""
        steps = np.sort(self._sorted_steps[: self._observed_ranks[origin - 1] + 1])
        data = self.data.take_steps(steps, np.unique(np.searchsorted(steps, self.data.bounds)))
        if (known_states := self._observations.known_states) is None:
            return data, None
        codes = known_states[steps if data.rows is None else steps[data.rows]]
        return data, np.array([*range(len(self._model.states)), None])[codes]

    def refit_model(self, origin: int) -> FittedModel:
        """Fit the model to the data before `origin`."""
        data, known_states = self.select_training_data(origin)
        if self._refit_model is None:
            # A refit could not match state names to its states, and no score depends on them.
            numbered = self._model.rename_states(tuple(range(len(self._model.states))))
            # The original default priors depend on held-out data.
            self._refit_model = reset_model_priors(numbered).resolve(data)
        run_fit: Callable[..., FittedModel] = fit_model
        while True:
            options = self._candidate_options[0]
            refit = run_fit(
                self._refit_model, self._estimate, data, known_states=known_states, **options
            )
            if refit.converged or len(self._candidate_options) == 1:
                break
            del self._candidate_options[0]
        if not refit.converged:
            self.warnings.append(refit.warnings[-1])
        return refit

    def compute_log_densities(
        self, fitted: FittedModel, start: int, stop: int, horizon: int = 1
    ) -> Floats:
        """Return (origins, B): log p(the next `horizon` observations | earlier steps, draw)."""
        model = fitted.require_declared_model("lfo")
        query = Query(model, model.encode_sequences(self.data, self._observations.known_states))
        steps = self.observed_steps[start : stop + horizon - 1]

        def predict_steps(draws: Draws) -> Floats:
            return query.build_trellis(draws).forward().predict()[1].take(steps, axis=1)

        log_densities = query.collect_batches(predict_steps, fitted.draws, len(steps)).T
        # The steps after an impossible one are NaN, and count as impossible too.
        return _sum_windows(np.fmax(log_densities, -np.inf, out=log_densities), horizon)

    def score_origins(
        self, start: int, horizon: int, max_shape: float | None, advance: Callable[[int], None]
    ) -> tuple[Floats, Floats, list[int]]:
        """Return the score and Pareto shape of each origin from `start`, and the refit origins.

        A refit is reweighted until the shape exceeds `max_shape`. With None, it is used once.
        """
        end = len(self.observed_steps) - horizon + 1
        scores, shapes = np.full((2, end), np.nan)
        refit_origins, origin = [], start
        while origin < end:
            refit, stop = self.refit_model(origin), origin + 1 if max_shape is None else end
            refit_origins.append(origin)
            log_densities = self.compute_log_densities(refit, origin, stop + horizon - 1)
            scores[origin] = _compute_log_mean_exp(_sum_windows(log_densities[:horizon], horizon))[
                0
            ]
            n_scored = 1  # `shapes[origin]` keeps the value that caused this refit
            if max_shape is not None:
                outputs = scores[origin + 1 :], shapes[origin + 1 :]
                efficiency = refit.relative_efficiency
                n_scored += _reweight_origins(
                    log_densities, horizon, efficiency, max_shape, *outputs
                )
            advance(n_scored)
            origin += n_scored
        return scores[start:], shapes[start:], refit_origins


def _sum_windows(values: Floats, length: int) -> Floats:
    """Return the sum of each window of `length` consecutive rows."""
    if length == 1:
        return values
    return np.asarray(np.lib.stride_tricks.sliding_window_view(values, length, axis=0).sum(axis=2))


def _reweight_origins(
    log_densities: Floats,
    horizon: int,
    efficiency: float,
    max_shape: float,
    scores: Floats,
    shapes: Floats,
) -> int:
    """Fill `scores` and `shapes` for the origins after a refit's own, by PSIS.

    Return the number of origins before the first whose shape exceeds `max_shape`.
    """
    n_origins, n_draws = len(scores), log_densities.shape[1]
    previous_log_ratios = np.zeros(n_draws)
    for batch in parallel.split_batches(n_origins, n_draws):
        block = np.ascontiguousarray(log_densities[batch.start : batch.stop + horizon])
        log_ratios = previous_log_ratios + block[:-horizon].cumsum(axis=0)
        held_out, previous_log_ratios = _sum_windows(block[1:], horizon), log_ratios[-1]
        scores[batch], shapes[batch] = _compute_psis_scores(held_out, log_ratios, efficiency)
        if len(failures := np.flatnonzero(shapes[batch] > max_shape)):
            return int(batch.start + failures[0])
    return n_origins


@recover_discarded_interrupts()
def compute_lfo(
    fitted: FittedModel,
    *,
    min_observations: int | None,
    horizon: int,
    exact: bool,
    k_threshold: float,
    seed: Seed,
    progressbar: bool,
    refit_options: Mapping[str, object],
) -> "ELPDDataLFO":
    """Return the leave-future-out scores, and warn about failed refits. See `Fit.lfo`."""
    from arviz_stats.utils import ELPDDataLFO

    window = ExpandingWindow(fitted, seed, refit_options)
    n_observed, horizon = len(window.observed_steps), validate_count("horizon", horizon)
    start = n_observed // 2 if min_observations is None else min_observations
    start, end = validate_count("min_observations", start), n_observed - horizon + 1
    if start >= end:
        raise ValueError(
            f"min_observations ({start}) plus horizon ({horizon}) is more than the {n_observed} "
            "observed steps"
        )
    check_memory("lfo", 5 * fitted.n_draws * n_observed, "use fewer draws")
    max_shape = None if exact or fitted.n_draws == 1 else k_threshold
    in_sample = _compute_log_mean_exp(window.compute_log_densities(fitted, start, end, horizon))
    with parallel.show_progress("Leave-future-out", end - start, progressbar) as advance:
        scores, shapes, refit_origins = window.score_origins(start, horizon, max_shape, advance)
    if window.warnings:
        emit_fit_warning(f"{len(window.warnings)} refits did not converge. {window.warnings[0]}")

    def label_origins(values: Floats, name: str) -> xr.DataArray:
        return label_steps(window.data, values, window.observed_steps[start:end], name)

    refits = np.array(refit_origins if max_shape is None else refit_origins[1:], dtype=np.int64)
    pareto_k = None if max_shape is None else label_origins(shapes, "pareto_k")
    with np.errstate(invalid="ignore"):  # the error is NaN if a score is -inf
        standard_error = _compute_sum_error(scores)
    return ELPDDataLFO(
        elpd=float(scores.sum()),
        se=standard_error,
        p=float((in_sample - scores).sum()),
        n_samples=fitted.n_draws,
        n_data_points=len(scores),
        scale="log",
        warning=bool(window.warnings),
        good_k=max_shape,  # type: ignore[arg-type]
        elpd_i=label_origins(scores, "elpd_i"),
        pareto_k=pareto_k,  # type: ignore[arg-type]
        forecast_horizon=horizon,
        min_observations=start,
        refits=refits,
        n_refits=len(refits),
        p_lfo_i=label_origins(in_sample - scores, "p_lfo_i"),
    )
