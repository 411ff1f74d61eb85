"""L-BFGS (Liu and Nocedal 1989) on the PyMC model's log density, in unconstrained coordinates."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from bayeshmm.inference.method import Optimizer
from bayeshmm.inference.objective import Objective
from bayeshmm.inference.result import OptimizationRun
from bayeshmm.parameters import Draws, compute_negative_hessian, select_draws
from bayeshmm.types import Floats

if TYPE_CHECKING:
    from scipy.optimize import OptimizeResult
    from threadpoolctl import ThreadpoolController

# Maps a (P,) point to its log density and (P,) gradient. It may reuse the gradient's buffer.
type LogDensityFunction = Callable[[Floats], tuple[float, Floats]]

# The unconstrained coordinate that replaces the infinite one of a value on the boundary.
_BOUNDARY_COORDINATE = 20.0
_HESSIAN_STEP = 1e-5
# Preconditioning costs one gradient for each coordinate, and is skipped beyond this many.
_MAX_PRECONDITIONED_COORDINATES = 2000


@dataclass(frozen=True)
class LBFGS(Optimizer):
    """L-BFGS with a diagonal preconditioner, restarted until the objective stops increasing."""

    # Whether to find the mode of the density of the unconstrained coordinates.
    include_jacobian: bool = False

    def maximize_objective(
        self, objective: Objective, starts: Draws, max_iter: int, tolerance: float
    ) -> list[OptimizationRun]:
        log_density = objective.compiled_density.get_value_and_gradient(
            prior=not any(parameter.ignores_prior for parameter in objective.parameters.free),
            jacobian=self.include_jacobian,
        )
        runs = []
        for start in unconstrain_finite(objective, starts):
            with np.errstate(all="ignore"), limit_blas_threads():
                trajectory = maximize_log_density(log_density, start, max_iter, tolerance)
                runs.append(_build_run(objective, *trajectory))
        return runs


def _build_run(
    objective: Objective, points: list[Floats], values: list[float], converged: bool
) -> OptimizationRun:
    """Return the run that ends at the last of `points` that is not degenerate."""
    iterates, last = objective.constrain_coordinates(np.array(points)), len(points) - 1
    while last and objective.find_degenerate_draws(select_draws(iterates, [last]))[0]:
        last -= 1
    is_degenerate = last < len(points) - 1
    history = tuple(-np.inf if np.isnan(value) else value for value in values[: last + 1])
    return OptimizationRun(
        select_draws(iterates, [last]), history, converged and not is_degenerate, is_degenerate
    )


def unconstrain_finite(objective: Objective, draws: Draws) -> Floats:
    """Return (B, n_free) unconstrained coordinates, with values on the boundary moved inside."""
    coordinates = objective.parameters.unconstrain_draws(draws)
    return np.nan_to_num(
        coordinates, nan=0.0, posinf=_BOUNDARY_COORDINATE, neginf=-_BOUNDARY_COORDINATE
    )


def estimate_precision(log_density: LogDensityFunction, point: Floats) -> Floats:
    """Return the (P, P) negated Hessian of `log_density` at `point`."""
    return compute_negative_hessian(lambda x: log_density(x)[1], point, _HESSIAN_STEP)


def maximize_log_density(
    log_density: LogDensityFunction, start: Floats, max_iter: int, tolerance: float
) -> tuple[list[Floats], list[float], bool]:
    """Return the iterates from `start`, their log densities, and whether they converged."""
    points, values, converged = [start], [log_density(start)[0]], False
    # A restart recomputes the preconditioner, which distinguishes slow progress from an optimum.
    while np.isfinite(values[0]) and not converged and len(points) <= max_iter:
        previous_value = values[-1]
        _extend_trajectory(log_density, points, values, max_iter + 1 - len(points), tolerance)
        converged = values[-1] - previous_value <= tolerance
    return points, values, converged


def _extend_trajectory(
    log_density: LogDensityFunction,
    points: list[Floats],
    values: list[float],
    max_iter: int,
    tolerance: float,
) -> None:
    """Append the iterates of one L-BFGS run from `points[-1]` to `points` and `values`."""
    from scipy.optimize import minimize

    origin, origin_value = points[-1], values[-1]
    scale: Floats | float = 1.0
    if len(origin) <= _MAX_PRECONDITIONED_COORDINATES:
        scale = 1 / np.sqrt(np.maximum(abs(np.diag(estimate_precision(log_density, origin))), 1.0))

    def compute_loss(step: Floats) -> tuple[float, Floats]:
        value, gradient = log_density(origin + scale * step)
        if not np.isfinite(value + gradient.sum()):
            return 1.0, np.zeros_like(step)  # worse than the origin, so the line search backtracks
        return origin_value - value, -gradient * scale

    def record_iterate(intermediate_result: "OptimizeResult") -> None:
        points.append(origin + scale * intermediate_result.x)
        values.append(origin_value - intermediate_result.fun)

    minimize(
        compute_loss,
        np.zeros_like(origin),
        jac=True,
        method="L-BFGS-B",
        callback=record_iterate,
        options={"maxiter": max_iter, "maxcor": 30, "ftol": tolerance / 100, "gtol": 0},
    )


# The BLAS thread limit is process-wide, so the first caller sets it and the last one removes it.
_BLAS_LOCK, _BLAS_LIMIT = threading.Lock(), ExitStack()
_blas_caller_count = 0


@cache
def _get_threadpool_controller() -> "ThreadpoolController":
    """Find the BLAS libraries once, which takes milliseconds. PyMC has loaded them by now."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Restrict BLAS to one thread, for a loop of gradient evaluations.

    BLAS threads busy-wait for each other. If one shares a core with a thread of this library, a
    solve of microseconds takes a whole scheduler time slice.
    """
    global _blas_caller_count
    with _BLAS_LOCK:
        if not _blas_caller_count:
            _BLAS_LIMIT.enter_context(_get_threadpool_controller().limit(limits=1, user_api="blas"))
        _blas_caller_count += 1
    try:
        yield
    finally:
        with _BLAS_LOCK:
            _blas_caller_count -= 1
            if not _blas_caller_count:
                _BLAS_LIMIT.close()
