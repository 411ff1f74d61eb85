"""Runs nutpie on a Python log density. This is the only module that uses its private API.

It relies on `nutpie.compiled_pyfunc.from_pyfunc`, on the `wait`, `abort` and `cancel` methods of
the background sampler, and on each draw being recorded by the thread that computed its gradients.
tests/inference/test_nutpie_internals.py fails if any of these changes.
"""

import ctypes
import threading
from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from bayeshmm.cancellation import INTERRUPTS, POLL_INTERVAL_SECONDS, raise_if_cancelled
from bayeshmm.global_state import GLOBAL_STATE_LOCK
from bayeshmm.inference.gradient import LogDensityFunction
from bayeshmm.inference.result import SampleStats
from bayeshmm.types import Floats

if TYPE_CHECKING:
    from nutpie.sample import CompiledModel

_VARIABLE_NAME = "point"


def import_nutpie() -> None:
    """Import nutpie under the lock, because the import changes the warning filters temporarily."""
    with GLOBAL_STATE_LOCK:
        import_module("nutpie")


def run_nutpie(
    log_density: LogDensityFunction,
    n_coordinates: int,
    initial_radius: float,
    keep_partial_draws: bool,
    options: Mapping[str, object],
) -> list[tuple[Floats, SampleStats]]:
    """Return each chain's (draws, n_coordinates) points and (draws,) statistics.

    Chains start uniformly within `initial_radius` of 0. `options` go to `nutpie.sample`. With
    `keep_partial_draws`, an interrupt returns short or no chains instead of propagating.
    """
    stopped = threading.Event()
    model = _build_model(log_density, n_coordinates, initial_radius, stopped)
    trace = _wait_for_trace(model, stopped, keep_partial_draws, options)
    if "posterior" not in trace.children or _VARIABLE_NAME not in trace["posterior"]:
        return []
    statistics = {
        str(name): values.to_numpy()
        for name, values in trace["sample_stats"].data_vars.items()
        if values.ndim == 2 and values.dtype.kind in "biuf"
    }
    chains = []
    for chain, points in enumerate(trace["posterior"][_VARIABLE_NAME].to_numpy()):
        points = points[~np.isnan(points[:, 0])]
        chains.append((points, {name: x[chain, : len(points)] for name, x in statistics.items()}))
    return chains


class _ThreadStateHolder(threading.local):
    """Keeps the Python thread state of a nutpie thread alive for all the gradients of one draw.

    Python otherwise creates and frees one for every call, which costs as much as a small gradient.
    """

    _gil_state: int | None = None

    def retain_state(self) -> None:
        if self._gil_state is None:
            self._gil_state = ctypes.pythonapi.PyGILState_Ensure()

    def release_state(self) -> None:
        if self._gil_state is not None:
            ctypes.pythonapi.PyGILState_Release(self.__dict__.pop("_gil_state"))


def _build_model(
    log_density: LogDensityFunction,
    n_coordinates: int,
    initial_radius: float,
    stopped: threading.Event,
) -> "CompiledModel":
    """Return the nutpie model of `log_density`.

    nutpie stops only between draws, and one draw can take 1,023 gradients. So once `stopped` is
    set, the density is a standard normal, which is cheap, and draws are recorded as NaN.
    """
    from nutpie.compiled_pyfunc import from_pyfunc

    thread_state = _ThreadStateHolder()

    def compute_log_density(point: Floats) -> tuple[float, Floats]:
        thread_state.retain_state()
        return (-0.5 * float(point @ point), -point) if stopped.is_set() else log_density(point)

    def record_draw(point: Floats) -> dict[str, Floats]:
        thread_state.release_state()
        return {
            _VARIABLE_NAME: np.full(n_coordinates, np.nan) if stopped.is_set() else point.copy()
        }

    def sample_initial_point(seed: int) -> Floats:
        return np.random.default_rng(seed).uniform(-initial_radius, initial_radius, n_coordinates)

    return from_pyfunc(
        n_coordinates,
        lambda: compute_log_density,
        lambda *_: record_draw,
        [np.dtype(np.float64)],
        [(n_coordinates,)],
        [_VARIABLE_NAME],
        make_initial_point_fn=sample_initial_point,
    )


def _wait_for_trace(
    model: "CompiledModel",
    stopped: threading.Event,
    keep_partial_draws: bool,
    options: Mapping[str, object],
) -> xr.DataTree:
    """Sample in the background. nutpie's blocking mode discards Ctrl-C, and cannot be canceled."""
    import nutpie

    sampler = nutpie.sample(model, blocking=False, **options)
    try:
        while True:
            raise_if_cancelled()
            with suppress(TimeoutError):
                return sampler.wait(timeout=POLL_INTERVAL_SECONDS)
    except INTERRUPTS:
        stopped.set()
        # If sampling had finished, `wait` consumed the trace, and nutpie raises ValueError.
        with suppress(ValueError):
            if keep_partial_draws:
                return sampler.abort()
            sampler.cancel()
        raise
