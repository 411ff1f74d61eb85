"""The (T, K) log emission densities of PyMC distributions, with missing values marginalized."""

from collections.abc import Sequence
from functools import singledispatch

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant
from pytensor.graph.op import Op
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import TensorLike, TensorVariable
from pytensor.tensor.random.basic import MvNormalRV

from bayeshmm.pymc_backend.kernel_op import Tensors
from bayeshmm.pymc_backend.pymc_internals import (
    MixtureRV,
    PrecisionMvNormalRV,
    check_parameters,
    get_distribution_name,
)
from bayeshmm.pymc_backend.tensors import (
    build_normalization_check,
    build_stable_log,
    get_current_value,
    is_discrete,
    require_length,
)
from bayeshmm.types import Integers


def build_log_emission(
    emissions: Tensors,
    value: TensorLike,
    n_states: int | None = None,
    n_batch_axes: int = 0,
    *,
    support_ndims: Sequence[int] | None = None,
    emission_states: Integers | None = None,
) -> TensorVariable:
    """Return log p(value at step t | state k), with missing values marginalized.

    Parameters
    ----------
    emissions : list of `.dist()`
        Independent given the state. The batch shape of each broadcasts to (T, K).
    value : array or tensor, shape (..., T) or (..., T, C)
        The emissions' values in adjacent columns, with NaN where missing. A constant or a bare
        `pm.Data` without NaN when the graph is built is assumed to stay complete. Partly missing
        rows are supported if the data has some then. A symbolic input may hold anything.
    n_states : int, optional
        Needed only if no emission has a state axis.
    n_batch_axes : int
        The number of axes of independent series before time.
    support_ndims : list of int, optional
        The number of axes of each emission's value, in case PyMC's rewrites have replaced its Op.
    emission_states : array, optional
        As in `ChainStructure`.

    Returns
    -------
    tensor, shape (..., T, K)
    """
    value = pt.as_tensor_variable(value)
    ndims = support_ndims or _get_support_ndims(emissions)
    current = get_current_value(value) if isinstance(value, Constant | SharedVariable) else None
    parts = _split_columns(
        emissions, ndims, current if isinstance(value, Constant) else value, n_batch_axes
    )
    if current is None:
        may_be_missing = [not is_discrete(value)] * len(emissions)
    else:
        current_parts = _split_columns(emissions, ndims, current, n_batch_axes)
        may_be_missing = [bool(np.isnan(part).any()) for part in current_parts]
    terms = []
    for dist, ndim, part, has_missing in zip(emissions, ndims, parts, may_be_missing, strict=True):
        build = _build_masked_log_density if has_missing else _build_log_density
        terms.append(build(dist, ndim, pt.as_tensor_variable(part)))
    if emission_states is not None and emission_states.ndim == 2:
        terms = [term[..., states] for term, states in zip(terms, emission_states.T, strict=True)]
    total = sum(terms[1:], terms[0]).astype("float64")
    if (
        emission_states is not None
        and emission_states.ndim == 1
        and not total.type.broadcastable[-1]
    ):
        total = total[..., emission_states]
    if n_states is not None and total.type.broadcastable[-1]:
        return pt.broadcast_to(total, (*tuple(value.shape)[: n_batch_axes + 1], n_states))
    return total


def undo_precision_rewrite(emission: TensorVariable) -> TensorVariable:
    """Undo PyMC's rewrite of `MvNormal(tau=...)`, whose density cannot take batch axes."""
    replacements = {}
    for variable in ancestors([emission]):
        if isinstance(variable.owner_op, PrecisionMvNormalRV) and variable.index == 1:
            _, size, mean, tau = variable.owner.inputs
            replacements[variable] = pm.MvNormal.dist(mean, tau=tau, size=size)
    if emission in replacements:
        return replacements[emission]
    return graph_replace(emission, replacements) if replacements else emission


# The columns of a list of emissions


def _get_support_ndims(emissions: Tensors) -> list[int]:
    return [dist.owner.op.ndim_supp for dist in emissions]


def get_emission_columns(
    emissions: Tensors, support_ndims: Sequence[int] | None = None
) -> list[int | slice]:
    """Return each emission's columns in a (T, C) array: an index, or a slice if it is a vector."""
    columns: list[int | slice] = []
    start = 0
    for dist, ndim in zip(emissions, support_ndims or _get_support_ndims(emissions), strict=True):
        stop = start + (require_length("emission", dist, -1) if ndim else 1)
        columns.append(slice(start, stop) if ndim else start)
        start = stop
    return columns


def count_emission_columns(emissions: Tensors, support_ndims: Sequence[int] | None = None) -> int:
    """Return C, the total number of columns of `emissions`."""
    last = get_emission_columns(emissions, support_ndims)[-1]
    return int(last.stop) if isinstance(last, slice) else last + 1


def _split_columns(
    emissions: Tensors, support_ndims: Sequence[int], value: TensorLike, n_batch_axes: int
) -> list[TensorLike]:
    """Return each emission's part of an array or tensor."""
    if len(emissions) == 1 and value.ndim == n_batch_axes + 1 + support_ndims[0]:
        return [value]
    n_columns = count_emission_columns(emissions, support_ndims)
    if value.ndim != n_batch_axes + 2:
        raise ValueError(
            f"a list of emissions needs values (steps, columns), got {value.ndim} axes"
        )
    if isinstance(value, TensorVariable):
        value = pt.specify_shape(value, (None,) * (n_batch_axes + 1) + (n_columns,))
    elif value.shape[-1] != n_columns:
        raise ValueError(f"the emissions take {n_columns} columns, but there are {value.shape[-1]}")
    return [value[..., columns] for columns in get_emission_columns(emissions, support_ndims)]


# Complete values


def _build_categorical_log_density(p: TensorVariable, symbols: TensorVariable) -> TensorVariable:
    """Index the rows of log `p`, which takes no logarithm for each step and has a gradient at 0."""
    log_p = check_parameters(
        build_stable_log(p), p >= 0, build_normalization_check(p), msg="p sums to 1"
    ).T
    log_p = pt.concatenate([log_p, pt.full_like(log_p[:1], -np.inf)])
    is_in_range = (symbols >= 0) & (symbols < p.shape[-1])
    return log_p[pt.switch(is_in_range, symbols, -1)]


def _build_mvnormal_log_density(
    mean: TensorVariable, cov: TensorVariable, value: TensorVariable
) -> TensorVariable:
    """Whiten all steps with one triangular solve for each state; PyMC solves once for each step."""
    cholesky = pt.linalg.cholesky(cov)
    residuals = pt.moveaxis(value[..., None, :] - mean, -3, -1)
    whitened = pt.linalg.solve_triangular(cholesky, residuals, lower=True, b_ndim=2)
    diagonal = pt.diagonal(cholesky, axis1=-2, axis2=-1)
    log_normalizer = pt.log(diagonal).sum(axis=-1) + 0.5 * np.log(2 * np.pi) * value.shape[-1]
    log_density = -0.5 * pt.square(whitened).sum(axis=-2).mT - log_normalizer
    return check_parameters(log_density, diagonal > 0, msg="posdef covariance")


def _build_log_density(
    dist: TensorVariable, support_ndim: int, value: TensorVariable
) -> TensorVariable:
    """Return the (..., T, K) log densities of one emission's complete `value`."""
    op, state_axis = dist.owner.op, value.ndim - support_ndim
    cast_value = value.astype("int64" if is_discrete(dist) else "float64")
    if isinstance(op, pm.Categorical) and (p := op.dist_params(dist.owner)[0]).ndim == 2:
        log_density = _build_categorical_log_density(p, cast_value)
    elif isinstance(op, MvNormalRV) and all(op.dist_params(dist.owner)[1].broadcastable[:-3]):
        mean, cov = op.dist_params(dist.owner)
        log_density = _build_mvnormal_log_density(
            mean, cov[0] if cov.ndim == 4 else cov, cast_value
        )
    else:
        log_density = pm.logp(dist, pt.expand_dims(cast_value, state_axis))
    if is_discrete(value) or not is_discrete(dist):
        return log_density
    is_integer = pt.eq(cast_value, value).all(axis=tuple(range(state_axis, value.ndim)))
    return pt.switch(is_integer[..., None], log_density, -np.inf)


# Missing values


def _build_masked_log_density(
    dist: TensorVariable, support_ndim: int, value: TensorVariable
) -> TensorVariable:
    """Return `_build_log_density` of a `value` that may have NaN, with 0 for a missing step."""
    support_axes = tuple(range(value.ndim - support_ndim, value.ndim))
    has_missing = pt.isnan(value).any(axis=support_axes)
    # A missing step is evaluated at an observed value: masking a NaN density leaves a NaN gradient.
    steps = value if has_missing.ndim == 1 else pt.join_dims(value, 0, has_missing.ndim)
    first_complete = steps[pt.argmin(has_missing.ravel())]
    fill_value = pt.switch(
        pt.isnan(first_complete), 0.0 if is_discrete(dist) else 0.5, first_complete
    )
    filled = pt.switch(pt.expand_dims(has_missing, support_axes), fill_value, value)

    def build_complete_rows(values: TensorVariable) -> TensorVariable:
        return pt.switch(
            has_missing[..., None], 0.0, _build_log_density(dist, support_ndim, values)
        )

    if not support_ndim:
        return build_complete_rows(filled)
    is_partial = has_missing & ~pt.isnan(value).all(axis=support_axes)
    current = get_current_value(is_partial)
    if current is not None and not current.any():
        # Marginals are slow to compile, so they are omitted unless the data needs them.
        message = "a row of observed became partly missing after compilation: compile again"
        return build_complete_rows(CheckAndRaise(ValueError, message)(filled, ~is_partial.any()))
    try:
        return _replace_partial_rows(dist, value, is_partial, build_complete_rows(filled))
    except NotImplementedError:
        reason = (
            f"is partly missing, but the emission {get_distribution_name(dist)} has no known "
            "marginal: mark the whole row as missing, or give a list of emissions, one for each "
            "column"
        )
    if current is not None:
        raise ValueError(f"observed[{', '.join(map(str, np.argwhere(current)[0]))}] {reason}")
    check = CheckAndRaise(ValueError, f"a row of observed {reason}")
    return build_complete_rows(check(filled, ~is_partial.any()))


def _replace_partial_rows(
    dist: TensorVariable,
    value: TensorVariable,
    is_partial: TensorVariable,
    log_density: TensorVariable,
) -> TensorVariable:
    """Replace the rows of `log_density` whose value is partly missing by marginal densities."""
    # The first row is always included, since batched linear algebra rejects an empty batch.
    rows = pt.nonzero(is_partial[(0,) * is_partial.ndim].set(np.array(True)))
    marginal = build_marginal_log_density(dist.owner.op, dist, value[rows][:, None], rows[-1])
    return log_density[rows].set(marginal)


@singledispatch
def build_marginal_log_density(
    op: Op, dist: TensorVariable, value: TensorVariable, rows: TensorVariable
) -> TensorVariable:
    """Return the marginal log density of the entries of `value` that are not NaN.

    Register a multivariate distribution's Op here to support partly missing rows. `value` has all
    the batch axes of the result, time first, and holds only the steps `rows`, so time-varying
    parameters must go through `select_parameter_rows`.
    """
    raise NotImplementedError


def select_parameter_rows(
    parameter: TensorVariable, core_ndim: int, value: TensorVariable, rows: TensorVariable
) -> TensorVariable:
    """Return `parameter` at the steps `rows` if it has a time axis, and otherwise unchanged."""
    has_all_batch_axes = parameter.ndim - core_ndim == value.ndim - 1
    return (
        parameter[rows] if has_all_batch_axes and not parameter.type.broadcastable[0] else parameter
    )


@build_marginal_log_density.register(MvNormalRV)
def _marginalize_mvnormal(
    op: MvNormalRV, dist: TensorVariable, value: TensorVariable, rows: TensorVariable
) -> TensorVariable:
    mean, cov = op.dist_params(dist.owner)
    mean = select_parameter_rows(mean, 1, value, rows)
    cov = select_parameter_rows(cov, 2, value, rows)
    # A missing entry becomes an independent standard normal at 0, whose density is then subtracted.
    is_missing = pt.isnan(value)
    cov = pt.switch(is_missing[..., None] | is_missing[..., None, :], pt.eye(value.shape[-1]), cov)
    padded = pm.MvNormal.logp(
        pt.switch(is_missing, 0.0, value), pt.switch(is_missing, 0.0, mean), cov
    )
    return padded + 0.5 * np.log(2 * np.pi) * is_missing.sum(axis=-1)


@build_marginal_log_density.register(MixtureRV)
def _marginalize_mixture(
    op: MixtureRV, dist: TensorVariable, value: TensorVariable, rows: TensorVariable
) -> TensorVariable:
    _, weights, *components = dist.owner.inputs
    if len(components) == 1:
        (component,) = components
        terms = build_marginal_log_density(component.owner.op, component, value[..., None, :], rows)
    else:
        marginals = [build_marginal_log_density(c.owner.op, c, value, rows) for c in components]
        terms = pt.stack(pt.broadcast_arrays(*marginals), axis=-1)
    return pt.logsumexp(pt.log(select_parameter_rows(weights, 1, value, rows)) + terms, axis=-1)
