"""A frozen copy of a PyMC model's graph, evaluated for batches of draws without compilation.

B is the number of draws, T of steps, K of states and C of columns.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.replace import clone_replace, vectorize_graph
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.basic import MvNormalRV

from bayeshmm.parameters import Draws, count_draws, select_draws
from bayeshmm.pymc_backend import (
    ArrayFunction,
    build_log_emission,
    find_time_varying,
    get_current_value,
    get_emission_columns,
    use_float64,
)
from bayeshmm.pymc_backend.pymc_internals import (
    change_dist_size,
    get_distribution_name,
    rvs_in_graph,
)
from bayeshmm.types import Floats, Integers
from bayeshmm.validation import validate_probabilities

type _Replacements = dict[TensorVariable, TensorVariable]


class GraphSnapshot:
    """One `HiddenMarkov` variable as a function of the free variables, with `pm.Data` frozen.

    Independent series, on axes before time, are treated as concatenated sequences.

    Attributes
    ----------
    name, n_states
        Those of the variable.
    batch_shape, n_steps, event_shape, n_series
        The shape of its value before, along and after the time axis, and the size of the first.
    values : ndarray, shape (n_series * n_steps, C)
        The data, with NaN where missing.
    lengths : ndarray
        The lengths of the sequences of all series.
    known_states : ndarray of shape (n_steps,), or None
    free_variables, deterministics : dict
        Tensors by name. A `pm.Deterministic` that depends on a random variable is omitted.
    emissions : list of unnamed distributions
    trellis_inputs : dict
        The tensors "emission" (T, K), "transition" (K, K) or (T, K, K), and "initial" (1 or S, K).
    varying_inputs : set
        The names of the trellis inputs that differ between steps or between sequences.
    """

    @use_float64()
    def __init__(self, model: pm.Model, variable: TensorVariable, draws: Draws) -> None:
        op = variable.owner.op
        inputs = op.get_inputs(variable.owner)
        if inputs.structure.n_states:
            raise ValueError(
                f"{variable.name} is a declared model's structured chain, which from_pymc cannot "
                "read; fit it with that model's own sample, fit_map or fit_ml"
            )
        self.name, self.n_states = variable.name, inputs.n_states
        observed = _copy_data(model.rvs_to_values[variable]).astype(np.float64)
        if inputs.missing is not None:
            observed = np.where(_copy_data(inputs.missing), np.nan, observed)
        time_axis = observed.ndim - op.ndim_supp
        self.batch_shape, self.event_shape = (
            observed.shape[:time_axis],
            observed.shape[time_axis + 1 :],
        )
        self.n_series, self.n_steps = int(np.prod(self.batch_shape)), observed.shape[time_axis]
        self.values = observed.reshape(self.n_series * self.n_steps, -1)
        lengths = [self.n_steps] if inputs.lengths is None else _copy_data(inputs.lengths)
        self.lengths = np.tile(lengths, self.n_series)
        self.known_states = None if inputs.known_states is None else _copy_data(inputs.known_states)

        self.free_variables = {
            v.name: pt.tensor(v.name, dtype=v.dtype, shape=draws[v.name].shape[1:])
            for v in model.free_RVs
        }
        outputs = [inputs.initial, inputs.transition, *inputs.emissions, *model.deterministics]
        initial, transition, *others = _clone_frozen(model, outputs, self.free_variables)
        self.emissions, deterministics = (
            others[: len(inputs.emissions)],
            others[len(inputs.emissions) :],
        )
        self.deterministics = {
            original.name: clone
            for original, clone in zip(model.deterministics, deterministics, strict=True)
            if not rvs_in_graph(clone)
        }
        self.trellis_inputs = {
            "emission": self._build_log_emission(pt.constant(observed), time_axis),
            "transition": transition,
            "initial": initial,
        }
        self.varying_inputs = {
            name for name, _ in find_time_varying(transition, self.emissions, None)
        }
        self._functions: dict[Hashable, tuple[dict[str, TensorVariable], ArrayFunction]] = {}

        # `pm.set_data` can leave the shapes inconsistent, and the kernels check no index.
        draw, n = select_draws(draws, slice(1)), self.n_states
        self._validate_input("transition", draw, (n, n), (1, n, n), (self.n_steps, n, n))
        if len(self._validate_input("initial", draw, (1, n), (len(lengths), n))) > 1:
            self.varying_inputs.add("initial")
        self._validate_input("emission", draw, (len(self.values), n))
        if self.known_states is not None and self.known_states.shape != (self.n_steps,):
            raise ValueError(f"known_states has {len(self.known_states)} steps, not {self.n_steps}")

    def _validate_input(self, name: str, draw: Draws, *valid_shapes: tuple[int, ...]) -> Floats:
        """Return a trellis input's value in one `draw`, after checking its shape."""
        try:
            value = self.evaluate_tensor(self.trellis_inputs[name], draw)[0]
        except (ValueError, IndexError, AssertionError) as error:
            raise ValueError(f"{name} does not fit the {self.n_steps} observed steps") from error
        if value.shape not in valid_shapes:
            raise ValueError(
                f"{name} has shape {value.shape}, but the data needs {valid_shapes[-1]}"
            )
        return value if name == "emission" else validate_probabilities(name, value)

    def _build_log_emission(self, values: TensorVariable, n_batch_axes: int = 0) -> TensorVariable:
        log_emission = build_log_emission(self.emissions, values, self.n_states, n_batch_axes)
        return log_emission.reshape((-1, self.n_states)) if n_batch_axes else log_emission

    def find_sources(
        self, outputs: Sequence[TensorVariable], names: Iterable[str]
    ) -> dict[str, TensorVariable]:
        """Return the variables among `names` that are the nearest ancestors of `outputs`."""
        variables = self.free_variables | self.deterministics
        candidates = {name: variables[name] for name in names if name in variables}
        reached = set(ancestors(outputs, blockers=list(candidates.values())))
        return {name: variable for name, variable in candidates.items() if variable in reached}

    def _get_function(
        self,
        key: Hashable,
        outputs: Sequence[TensorVariable],
        draws: Draws,
        build_graph: Callable[..., TensorVariable | list[TensorVariable]],
    ) -> tuple[ArrayFunction, Draws]:
        """Return the cached function of `build_graph`, and its keyword arguments from `draws`.

        `build_graph` takes the replacements for the sources of `outputs`, and then the function's
        other arguments.
        """
        key = (key, tuple(draws))
        if key not in self._functions:
            sources = self.find_sources(outputs, draws)
            function = ArrayFunction(partial(_replace_sources, build_graph, list(sources.values())))
            self._functions.setdefault(key, (sources, function))
        sources, function = self._functions[key]
        return function, {
            f"source_{i}": draws[name].astype(variable.dtype, copy=False)
            for i, (name, variable) in enumerate(sources.items())
        }

    def evaluate_tensor(self, tensor: TensorVariable, draws: Draws) -> Floats:
        """Return a new array with the value of `tensor` in each draw, from its nearest sources."""
        function, arrays = self._get_function(
            tensor, [tensor], draws, partial(vectorize_graph, tensor)
        )
        return _broadcast_to_draws(function(None, **arrays), tensor.ndim, draws)

    def compute_log_emission(self, draws: Draws, values: Floats) -> Floats:
        """Return the (B, T, K) log emission densities of new (T, C) `values`."""

        def build_graph(replacements: _Replacements, y: TensorVariable) -> TensorVariable:
            y = pt.specify_shape(y, (None, *self.event_shape))
            return vectorize_graph(self._build_log_emission(y), replacements)

        function, arrays = self._get_function("log_emission", self.emissions, draws, build_graph)
        log_emission = function(None, **arrays, y=values.reshape(-1, *self.event_shape))
        return _broadcast_to_draws(log_emission, 2, draws)

    def compute_cdf(self, draws: Draws, values: Floats) -> Floats:
        """Return (B, T, K, C) P(Y <= y | state) for each column of (T, C) `values` without NaN."""
        all_columns = get_emission_columns(self.emissions)

        def build_graph(replacements: _Replacements, y: TensorVariable) -> list[TensorVariable]:
            cdfs = [
                _build_marginal_cdf(emission, y[:, :, None, columns])
                for emission, columns in zip(self.emissions, all_columns, strict=True)
            ]
            return vectorize_graph(cdfs, replacements)

        function, arrays = self._get_function("cdf", self.emissions, draws, build_graph)
        n_series = self.n_series if "emission" in self.varying_inputs else 1
        y = values.reshape(n_series, -1, values.shape[1])
        shape = (count_draws(draws), *y.shape[:2], self.n_states)
        cdfs = [np.broadcast_to(x, (*shape, x.shape[-1])) for x in function(None, **arrays, y=y)]
        return np.concatenate(cdfs, axis=-1).reshape(shape[0], len(values), self.n_states, -1)

    def sample_observations(
        self, draws: Draws, states: Integers, rng: np.random.Generator
    ) -> Floats:
        """Return (B, T, C) values for (B, T) `states`."""

        def build_graph(
            replacements: _Replacements, template: TensorVariable
        ) -> list[TensorVariable]:
            size = (*tuple(template.shape), self.n_states)
            return clone_replace([change_dist_size(e, size) for e in self.emissions], replacements)

        function, arrays = self._get_function("sample", self.emissions, draws, build_graph)
        n_steps, is_time_varying = states.shape[1], "emission" in self.varying_inputs
        template = np.empty((self.n_series, self.n_steps) if is_time_varying else (1, n_steps))
        result = np.empty((*states.shape, self.values.shape[1]))
        # One draw at a time, since a composite distribution such as a mixture cannot be vectorized.
        for b, path in enumerate(states):
            samples = function(rng=rng, template=template, **{k: x[b] for k, x in arrays.items()})
            by_state = np.concatenate(
                [x.reshape(n_steps, self.n_states, -1) for x in samples], axis=2
            )
            result[b] = by_state[np.arange(n_steps), path]
        return result


def _copy_data(tensor: TensorVariable) -> np.ndarray:
    if (value := get_current_value(tensor)) is None:
        raise ValueError("the data, lengths, missing and known_states must not be random")
    return value.copy()


def _clone_frozen(
    model: pm.Model, outputs: list[TensorVariable], free_variables: dict[str, TensorVariable]
) -> list[TensorVariable]:
    """Clone `outputs` as functions of `free_variables`, with private copies of all shared data."""
    free = {v: free_variables[v.name] for v in model.free_RVs}
    observed = {v: v.type.filter_variable(model.rvs_to_values[v]) for v in model.observed_RVs}
    outputs = clone_replace(outputs, free | observed)
    copies = {
        v: type(v)(type=v.type, value=deepcopy(v.get_value()), strict=False, name=v.name)
        for v in ancestors(outputs)
        if isinstance(v, SharedVariable)
    }
    return clone_replace(outputs, copies)


def _replace_sources[R](
    build_graph: Callable[..., R], sources: list[TensorVariable], /, **tensors: TensorVariable
) -> R:
    """Call `build_graph` with each source replaced by its tensor, which may have a draw axis."""
    replacements = {}
    for i, source in enumerate(sources):
        tensor = tensors.pop(f"source_{i}")
        shape = (None,) * (tensor.ndim - source.ndim) + source.type.shape
        replacements[source] = pt.specify_shape(tensor, shape)
    return build_graph(replacements, **tensors)


def _build_marginal_cdf(emission: TensorVariable, y: TensorVariable) -> TensorVariable:
    """Return the marginal CDF of each of the emission's columns, along the last axis."""
    op = emission.owner.op
    if isinstance(op, MvNormalRV):
        mean, cov = op.dist_params(emission.owner)
        return pt.erfc((mean - y) / pt.sqrt(2 * pt.diagonal(cov, axis1=-2, axis2=-1))) / 2
    if isinstance(op, pm.Categorical):
        p = op.dist_params(emission.owner)[0]
        return (p * (pt.arange(p.shape[-1]) <= y[..., None])).sum(axis=-1, keepdims=True)
    with suppress(NotImplementedError):
        if not op.ndim_supp:
            return pt.exp(pm.logcdf(emission, y.astype(emission.dtype)))[..., None]
    raise NotImplementedError(
        f"PyMC has no logcdf for the emission {get_distribution_name(emission)}"
    )


def _broadcast_to_draws(value: np.ndarray, core_ndim: int, draws: Draws) -> Floats:
    shape = (count_draws(draws), *np.shape(value)[np.ndim(value) - core_ndim :])
    return np.array(np.broadcast_to(value, shape), dtype=np.float64, order="C")
