"""The Op behind `HiddenMarkov`, with its graphs for simulation and for the log density."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.scalar import Cast
from pytensor.tensor import TensorLike, TensorVariable

from bayeshmm.pymc_backend.array_ops import rewrite_as_state_major
from bayeshmm.pymc_backend.emission_density import build_log_emission, undo_precision_rewrite
from bayeshmm.pymc_backend.kernel_op import Tensors
from bayeshmm.pymc_backend.pymc_internals import (
    SymbolicRandomVariable,
    change_dist_size,
    check_parameters,
    register_log_density,
    register_resize,
    register_support_point,
    set_distribution_name,
    support_point,
)
from bayeshmm.pymc_backend.tensors import (
    build_normalization_check,
    build_stable_log,
    is_elementwise,
    split_gather,
)
from bayeshmm.pymc_backend.trellis_ops import Forward, Simulate, flatten_transition
from bayeshmm.trellis.batch import ONE_MATRIX
from bayeshmm.trellis.operators import Sparse, TransitionOperator
from bayeshmm.types import Integers


@dataclass(frozen=True, eq=False)
class ChainStructure:
    """The structure of a declared model's chain, which `HiddenMarkov`'s public arguments lack.

    Attributes
    ----------
    emission_states : array, shape (N,) or (N, number of emissions), or None
        The emission's state for each of the N trellis states. None is the identity.
    operator : TransitionOperator or None
        If given, `transition` holds its (E,) or (T, E) weights, with E in the static shape.
    n_states : int
        N, or 0 to take it from the shape of `transition`.
    """

    emission_states: Integers | None = None
    operator: TransitionOperator | None = None
    n_states: int = 0

    def count_emission_states(self, n_states: int) -> int:
        """Return the length of the emissions' state axis, for a trellis of `n_states` states."""
        return n_states if self.emission_states is None else int(self.emission_states.max()) + 1

    def map_path(self, path: TensorVariable, emission_index: int) -> TensorVariable:
        """Return a `path` of trellis states as states of one emission in the list."""
        if (states := self.emission_states) is None:
            return path
        return pt.constant(states if states.ndim == 1 else states[:, emission_index])[path]

    def to_dense(self, weights: TensorVariable) -> TensorVariable:
        """Return (M, E) `weights` as flat dense matrices (M, N * N)."""
        if self.operator is None:
            return weights
        if not isinstance(self.operator, Sparse):
            return self.operator.to_dense(weights, self.n_states)
        source, target, weight_index = self.operator.edges.T.astype(np.int64)
        dense = pt.zeros((weights.shape[0], self.n_states**2))
        return dense[:, source * self.n_states + target].set(weights[:, weight_index])


DENSE_STRUCTURE = ChainStructure()


class _ChainInputs(NamedTuple):
    """The inputs that the Ops of `trellis_ops` share."""

    initial: TensorVariable
    weights: TensorVariable
    matrix_index: TensorVariable
    bounds: TensorVariable


def build_bounds(lengths: TensorVariable | None, n_steps: TensorVariable | None) -> TensorVariable:
    """Return the (S + 1,) sequence boundaries. Without `lengths`, there is one of `n_steps`."""
    ends = pt.stack([n_steps]) if lengths is None else pt.cumsum(lengths)
    return pt.concatenate([np.zeros(1, dtype=np.int64), ends])


@dataclass(frozen=True)
class HiddenMarkovInputs:
    """The inputs of a `HiddenMarkov` variable, for S sequences, T steps and K states."""

    n_states: int
    n_steps: TensorVariable
    initial: TensorVariable  # (1 or S, K) probabilities
    transition: TensorVariable  # (K, K) or (T, K, K) probabilities, or the operator's weights
    emissions: list[TensorVariable]  # not resized
    lengths: TensorVariable | None  # (S,)
    known_states: TensorVariable | None  # (T,), -1 where unknown; or a (T, K) mask of states
    missing: TensorVariable | None  # None if missing values are already NaN in the observed value
    structure: ChainStructure = DENSE_STRUCTURE

    def build_chain(self, n_series: TensorVariable | None, in_log_space: bool) -> _ChainInputs:
        """Return the chain over one series, or over `n_series` concatenated ones."""
        convert = build_stable_log if in_log_space else pt.as_tensor_variable
        initial, bounds = convert(self.initial), build_bounds(self.lengths, self.n_steps)
        is_dense = self.structure.operator is None
        is_time_varying = self.transition.ndim == (3 if is_dense else 2)
        # Steps that share a matrix also share its logarithm and its expected counts.
        matrices, gather_index = (
            split_gather(self.transition) if is_time_varying else (self.transition, None)
        )
        weights = convert(matrices)
        if is_dense:
            weights, index = flatten_transition(weights, self.n_states)
        else:
            index = pt.arange(weights.shape[0]) if is_time_varying else pt.constant(ONE_MATRIX)
            weights = pt.atleast_2d(weights)
        if gather_index is not None:
            index = gather_index
        if n_series is not None:
            if not initial.type.broadcastable[0]:
                initial = pt.tile(initial, (n_series, 1))
            if is_time_varying:
                index = pt.tile(index, n_series)
            bounds = build_bounds(pt.tile(pt.diff(bounds), n_series), None)
        return _ChainInputs(initial, weights, index, bounds)


class HiddenMarkovRV(SymbolicRandomVariable):
    """The Op of a `HiddenMarkov` variable.

    Its inputs are the random generator, `size`, the tensors of `HiddenMarkovInputs` (with an empty
    vector for None), and each emission again, resized to one draw for each step and state.
    """

    structure = DENSE_STRUCTURE

    @classmethod
    def build_variable(
        cls, inputs: HiddenMarkovInputs, size: Sequence[TensorLike], ndim_supp: int, dtype: str
    ) -> TensorVariable:
        """Return `size` independent series, each with `ndim_supp` axes, time first."""
        structure, size = inputs.structure, tuple(size)
        draw_size = (*size, inputs.n_steps, structure.count_emission_states(inputs.n_states))
        draws = [change_dist_size(emission, draw_size) for emission in inputs.emissions]
        optional = (inputs.lengths, inputs.known_states, inputs.missing)
        outer_inputs = [
            pt.random.shared_rng(seed=None),
            pt.as_tensor(size, ndim=1, dtype="int64"),
            inputs.n_steps,
            inputs.initial,
            inputs.transition,
            *(pt.constant(np.empty(0, dtype=np.int64)) if x is None else x for x in optional),
            *inputs.emissions,
            *draws,
        ]
        inner_inputs = [x.type() for x in outer_inputs]
        next_rng, path = _simulate_path(inner_inputs, structure, is_batched=bool(size))
        value = _select_draws(structure, inner_inputs[-len(draws) :], path, len(size) + ndim_supp)
        static_shape = draws[0].type.shape[: len(size) + 1] + (None,) * (ndim_supp - 1)
        op = cls(
            inputs=inner_inputs,
            outputs=[next_rng, pt.specify_shape(value.astype(dtype), static_shape)],
            extended_signature=_format_signature(outer_inputs[1:], ndim_supp),
        )
        op.structure = structure
        return op(*outer_inputs)

    def get_inputs(self, node: Apply) -> HiddenMarkovInputs:
        """Return the named inputs of a `node` of this Op."""
        return _unpack_inputs(node.inputs, self.structure)

    def dist_params(self, node: Apply) -> Tensors:
        inputs = self.get_inputs(node)
        return (inputs.transition, *inputs.emissions, inputs.initial)

    def update(self, node: Apply) -> dict[Variable, Variable]:
        return {node.inputs[0]: node.outputs[0]}


set_distribution_name(HiddenMarkovRV, "HiddenMarkov")


def _unpack_inputs(op_inputs: Sequence[Variable], structure: ChainStructure) -> HiddenMarkovInputs:
    _, _, n_steps, initial, transition, lengths, known_states, missing, *distributions = op_inputs
    lengths, known_states, missing = (
        None if x.type.shape == (0,) else x for x in (lengths, known_states, missing)
    )
    emissions, n_states = distributions[: len(distributions) // 2], initial.type.shape[-1]
    return HiddenMarkovInputs(
        n_states, n_steps, initial, transition, emissions, lengths, known_states, missing, structure
    )


def _format_signature(tensors: Tensors, ndim_supp: int) -> str:
    """Return the extended signature in which every axis of `tensors` is a core axis."""
    core_axes = [",".join(f"a{i}_{j}" for j in range(x.ndim)) for i, x in enumerate(tensors)]
    inputs = ",".join(f"({axes})" for axes in core_axes)
    output = ",".join(f"y{j}" for j in range(ndim_supp))
    return f"[rng],{inputs}->[rng],({output})"


def _simulate_path(
    op_inputs: Sequence[Variable], structure: ChainStructure, is_batched: bool
) -> tuple[Variable, TensorVariable]:
    """Return the next random generator, and a (*size, T) path of trellis states."""
    rng, size = op_inputs[0], tuple(op_inputs[1]) if is_batched else ()
    inputs = _unpack_inputs(op_inputs, structure)
    next_rng, uniforms = pt.random.uniform(
        size=(*size, inputs.n_steps), rng=rng, return_next_rng=True
    )
    chain = inputs.build_chain(pt.prod(size) if is_batched else None, in_log_space=False)
    chain = chain._replace(weights=structure.to_dense(chain.weights))
    return next_rng, Simulate(inputs.n_states)(*chain, uniforms.ravel()).reshape(uniforms.shape)


def _select_draws(
    structure: ChainStructure, draws: Tensors, path: TensorVariable, ndim: int
) -> TensorVariable:
    """Select each emission's draw for the state of `path` at each step, and join their columns."""
    selected = []
    for emission_index, draw in enumerate(draws):
        states = pt.shape_padright(structure.map_path(path, emission_index), draw.ndim - path.ndim)
        selected.append(pt.take_along_axis(draw, states, axis=path.ndim).squeeze(path.ndim))
    if len(selected) == 1 and selected[0].ndim == ndim:
        return selected[0]
    return pt.concatenate([x if x.ndim == ndim else x[..., None] for x in selected], axis=-1)


@register_resize(HiddenMarkovRV)
def _resize_variable(
    op: HiddenMarkovRV, rv: TensorVariable, new_size: Sequence[TensorLike], expand: bool
) -> TensorVariable:
    old_size = [rv.owner.inputs[1][i] for i in range(op.batch_ndim(rv.owner))] if expand else []
    return op.build_variable(
        op.get_inputs(rv.owner), (*new_size, *old_size), op.ndim_supp, rv.dtype
    )


@register_support_point(HiddenMarkovRV)
def _build_support_point(
    op: HiddenMarkovRV, rv: TensorVariable, *op_inputs: Variable
) -> TensorVariable:
    """Return the emissions' support points in the most probable initial state, at every step."""
    inputs = _unpack_inputs(op_inputs, op.structure)
    points = [support_point(draw) for draw in op_inputs[-len(inputs.emissions) :]]
    path_shape = [points[0].shape[i] for i in range(rv.ndim - op.ndim_supp + 1)]
    path = pt.full(path_shape, pt.argmax(inputs.initial[0]))
    return _select_draws(op.structure, points, path, rv.ndim)


def _build_known_state_mask(known_states: TensorVariable, n_states: int) -> TensorVariable:
    """Return (T, K): -inf for the states that `known_states` excludes, and 0 elsewhere."""
    if known_states.dtype == "bool":
        return pt.switch(known_states, 0.0, -np.inf)
    labels = known_states[..., None]
    return pt.switch(pt.eq(labels, -1) | pt.eq(labels, np.arange(n_states)), 0.0, -np.inf)


def _marginalize_states(
    inputs: HiddenMarkovInputs, log_emission: TensorVariable, batch_shape: Tensors
) -> TensorVariable:
    """Return log-likelihoods of shape `batch_shape`, with a last axis S if there are lengths."""
    n_states, operator = inputs.n_states, inputs.structure.operator
    if operator is None:
        forward = Forward(n_states)
    else:
        forward = Forward(n_states, operator, inputs.transition.type.shape[-1])
    if batch_shape:
        n_series, log_emission = pt.prod(batch_shape), log_emission.reshape((-1, n_states))
    else:
        n_series, log_emission = None, rewrite_as_state_major(log_emission, n_states)
    log_initial, log_weights, index, bounds = inputs.build_chain(n_series, in_log_space=True)
    log_likelihood = forward(log_initial, log_weights, index, log_emission, bounds)[0]
    if batch_shape:
        return log_likelihood.reshape(batch_shape if inputs.lengths is None else [*batch_shape, -1])
    return log_likelihood.squeeze(0) if inputs.lengths is None else log_likelihood


@register_log_density(HiddenMarkovRV)
def _build_log_density(
    op: HiddenMarkovRV, values: Tensors, *op_inputs: Variable, **_: object
) -> TensorVariable:
    (value,) = values
    if is_elementwise(value, Cast) and value.owner.inputs[0].dtype.startswith("float"):
        value = value.owner.inputs[0]  # PyMC's cast to integers would hide a 2.5 or a NaN
    n_batch_axes = value.ndim - op.ndim_supp
    if n_batch_axes < 0:
        raise ValueError(f"the value must have {op.ndim_supp} axes, time first, got {value.ndim}")
    inputs = replace(_unpack_inputs(op_inputs, op.structure), n_steps=value.shape[n_batch_axes])
    batch_shape = [value.shape[i] for i in range(n_batch_axes)]
    if inputs.missing is not None:
        value = pt.switch(inputs.missing, np.nan, value.astype("float64"))
    # The resized emissions have the axes of `size`, time and state, and then those of one value.
    n_leading_axes = op_inputs[1].type.shape[0] + 2
    log_emission = build_log_emission(
        [undo_precision_rewrite(emission) for emission in inputs.emissions],
        value,
        inputs.n_states,
        n_batch_axes,
        support_ndims=[draw.ndim - n_leading_axes for draw in op_inputs[-len(inputs.emissions) :]],
        emission_states=op.structure.emission_states,
    )
    if inputs.known_states is not None:
        log_emission += _build_known_state_mask(inputs.known_states, inputs.n_states)
    log_likelihood = _marginalize_states(inputs, log_emission, batch_shape)
    distributions = (inputs.initial, inputs.transition) if op.structure.operator is None else ()
    checks = [build_normalization_check(x) for x in distributions if not isinstance(x, Constant)]
    message = "initial and the rows of transition sum to 1"
    return check_parameters(log_likelihood, *checks, msg=message) if checks else log_likelihood
