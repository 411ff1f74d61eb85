"""`HiddenMarkov`, the PyMC distribution."""

from collections.abc import Sequence

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import TensorLike, TensorVariable

from bayeshmm.pymc_backend import arguments
from bayeshmm.pymc_backend.compiling import use_float64
from bayeshmm.pymc_backend.emission_density import build_log_emission
from bayeshmm.pymc_backend.kernel_op import Tensors
from bayeshmm.pymc_backend.pymc_internals import convert_shape, convert_size
from bayeshmm.pymc_backend.random_variable import (
    DENSE_STRUCTURE,
    ChainStructure,
    HiddenMarkovInputs,
    HiddenMarkovRV,
    build_bounds,
)
from bayeshmm.pymc_backend.tensors import (
    get_current_length,
    get_current_shape,
    get_current_value,
    is_discrete,
)
from bayeshmm.pymc_backend.trellis_ops import count_states

type _Length = int | TensorVariable
# A length is None if it is unknown while the graph is built.
type _KnownShape = tuple[int | None, ...]


class HiddenMarkov(pm.Distribution):
    """The observations of a hidden Markov model, with the hidden states marginalized.

    T is the number of steps, K of states, S of sequences and C of columns. The log density comes
    from the forward algorithm and is differentiable, so NUTS can sample the parameters. It has one
    value for each sequence: a scalar, or shape (S,) with `lengths`.

    Parameters
    ----------
    name : str
        The name of the variable in the model.
    transition : tensor_like, shape (K, K) or (T, K, K)
        Transition probabilities; rows are "from" and columns are "to". Entry t of a stack is the
        transition into step t. Zeros are allowed.
    emission : unnamed distribution, or list of them
        The distribution of one step's value, created with ``.dist()``. Its batch shape broadcasts
        to (T, K), so the last batch axis is the state. The distributions in a list are independent
        given the state, and their values are adjacent columns of a (T, C) float array.
    initial : tensor_like of shape (K,) or (S, K), or "stationary", optional
        The distribution of each sequence's first state. The default is uniform. With a stack of
        transitions, "stationary" uses each sequence's first matrix.
    lengths : tensor_like of int, shape (S,), optional
        The lengths of S independent sequences, which sum to T. It may be `pm.Data`.
    observed : array_like, pandas object or `pm.Data`, optional
        The data, of shape (T,) or (T, C). NaN, None, `pd.NA` and masked entries are marginalized,
        not imputed, and make the variable a float for any emission. Part of a row may be missing
        for a list of emissions, for `pm.MvNormal` and for mixtures of it.
    missing : tensor_like of bool, optional
        The missing entries, in the shape of `observed`, whose values there are ignored. Use it with
        `pm.Data`, which cannot hold NaN.
    known_states : tensor_like of int, shape (T,), optional
        State indices, with -1, NaN or None where unknown. The log density is then joint with these
        states. Simulation samples new paths, and ignores both this and `missing`.
    **kwargs
        `dims`, `shape`, `size` and the other arguments of a PyMC distribution. Axes before time are
        independent series that share the parameters.

    Returns
    -------
    TensorVariable
        The model's random variable, of shape (..., T) or (..., T, C).

    Raises
    ------
    ValueError
        If the shapes disagree, probabilities do not sum to 1, or an observed value is outside the
        support of its emission.
    TypeError
        If `emission` is not a distribution created with ``.dist()``.

    See Also
    --------
    Fit.from_pymc : Decode, forecast and check a model that has this variable.

    Examples
    --------
    >>> with pm.Model():  # doctest: +SKIP
    ...     P = pm.Dirichlet("P", np.ones((3, 3)))
    ...     rate = pm.Gamma("rate", 1, 0.05, shape=3)
    ...     HiddenMarkov("y", transition=P, emission=pm.Poisson.dist(rate), observed=counts)
    ...     idata = pm.sample()
    """

    rv_type = HiddenMarkovRV

    def __new__(
        cls,
        name: str,
        transition: TensorLike,
        emission: TensorVariable | Tensors,
        initial: TensorLike | str | None = None,
        lengths: TensorLike | None = None,
        *,
        observed: TensorLike | None = None,
        missing: TensorLike | None = None,
        known_states: TensorLike | None = None,
        **kwargs: object,
    ) -> TensorVariable:
        with use_float64() as float_x:  # PyMC would round `observed` to `floatX`
            if observed is None:
                kwargs["missing"] = missing
                kwargs["_float_dtype"] = float_x  # samplers accept no other dtype
            else:
                observed = kwargs["_observed"] = arguments.convert_observed(observed, missing)
                if all(kwargs.get(key) is None for key in ("dims", "shape", "size")):
                    kwargs["size"] = ()  # or PyMC would read (T, C) data as T series of C steps
            return super().__new__(
                cls,
                name,
                transition,
                emission,
                initial,
                lengths,
                observed=observed,
                known_states=known_states,
                **kwargs,
            )

    @classmethod
    @use_float64()
    def dist(
        cls,
        transition: TensorLike,
        emission: TensorVariable | Tensors,
        initial: TensorLike | str | None = None,
        lengths: TensorLike | None = None,
        *,
        missing: TensorLike | None = None,
        known_states: TensorLike | None = None,
        shape: _Length | Sequence[_Length] | None = None,
        size: _Length | Sequence[_Length] | None = None,
        _observed: TensorVariable | None = None,
        _cannot_simulate: str | None = None,
        _structure: ChainStructure = DENSE_STRUCTURE,
        _float_dtype: str = "float64",
    ) -> TensorVariable:
        """Create the distribution without adding it to a model, for `pm.logp` and `pm.draw`.

        Parameters
        ----------
        transition, emission, initial, lengths, missing, known_states
            As for `HiddenMarkov`.
        shape : int or tuple of int, optional
            The shape of the value, including the time axis. Simulation needs it, unless another
            argument determines T.
        size : int or tuple of int, optional
            The shape of the axes before time. It cannot be combined with `shape`.

        Returns
        -------
        TensorVariable
            An unnamed random variable, of shape (..., T) or (..., T, C).
        """
        if _structure.operator is None:
            transition = arguments.convert_probabilities("transition", transition)
        n_states = _structure.n_states or count_states(transition)
        is_list = isinstance(emission, list | tuple)
        emissions = arguments.validate_emissions(
            emission, _structure.count_emission_states(n_states)
        )
        event_shape = arguments.get_event_shape(emissions, is_list)
        if known_states is not None and _structure is DENSE_STRUCTURE:
            known_states = arguments.convert_known_states(known_states, n_states)
        time_varying = arguments.find_time_varying(transition, emissions, known_states)
        if _structure.operator is not None and transition.ndim == 2:
            time_varying.append(("transition", transition))

        batch_shape, n_steps = _infer_leading_shape(shape, size, event_shape, _observed)
        n_steps, lengths = _resolve_step_count(n_steps, lengths, time_varying)
        if _cannot_simulate is not None:
            # Only simulation evaluates `n_steps`: the log density takes T from the value.
            check = CheckAndRaise(NotImplementedError, _cannot_simulate)
            n_steps = check(n_steps, pytensor.shared(np.int64(0)) > 0)

        is_integer = not is_list and is_discrete(emissions[0])
        if _observed is not None:
            _check_observed(_observed, emissions, is_list, len(batch_shape))
            is_integer &= not _can_have_missing(_observed)
        bounds = build_bounds(lengths, n_steps)
        inputs = HiddenMarkovInputs(
            n_states=n_states,
            n_steps=n_steps,
            initial=arguments.convert_initial(
                initial, transition, n_states, bounds, has_lengths=lengths is not None
            ),
            transition=transition,
            emissions=emissions,
            lengths=lengths,
            known_states=known_states,
            missing=None if missing is None else arguments.convert_mask(missing),
            structure=_structure,
        )
        dtype = "int64" if is_integer else _float_dtype
        return HiddenMarkovRV.build_variable(inputs, batch_shape, 1 + len(event_shape), dtype)


def _evaluate_length(length: _Length) -> int | None:
    if not isinstance(length, TensorVariable):
        return int(length)
    return get_current_length(pt.empty((length,)), 0)


def _format_expected_shape(event_shape: _KnownShape, n_batch_axes: int = 0) -> str:
    axes = [*["series"] * n_batch_axes, "steps", *map(str, event_shape)]
    return f"({', '.join(axes)}{',' * (len(axes) == 1)})"


def _infer_leading_shape(
    shape: _Length | Sequence[_Length] | None,
    size: _Length | Sequence[_Length] | None,
    event_shape: _KnownShape,
    observed: TensorVariable | None,
) -> tuple[Sequence[_Length], _Length | None]:
    """Return the shape of the axes before time, and T if `shape` or `observed` determines it."""
    if shape is not None and size is not None:
        raise ValueError("give either shape or size, not both")
    if shape is not None:
        *leading_shape, n_steps = _remove_event_shape(convert_shape(shape), event_shape, observed)
        return leading_shape, n_steps
    batch_shape = convert_size(size) or ()
    if observed is None:
        return batch_shape, None
    if observed.ndim != len(batch_shape) + 1 + len(event_shape):
        raise ValueError(
            f"observed has shape {get_current_shape(observed)}, but this emission needs "
            f"{_format_expected_shape(event_shape, len(batch_shape))}. Give a list of emissions "
            "for several columns, and lengths= for several sequences"
        )
    full_shape = (*batch_shape, *tuple(observed.shape)[len(batch_shape) :])
    return batch_shape, _remove_event_shape(full_shape, event_shape, observed)[-1]


def _remove_event_shape(
    shape: Sequence[_Length], event_shape: _KnownShape, observed: TensorVariable | None
) -> Sequence[_Length]:
    """Return `shape` up to the time axis, after checking it against the emission and the data."""
    name, actual = "the series", tuple(map(_evaluate_length, shape))
    if observed is not None:
        name, observed_shape = "observed", get_current_shape(observed)
        if None not in (*observed_shape, *actual) and observed_shape != actual:
            raise ValueError(
                f"observed has shape {observed_shape}, but dims or shape give {actual}"
            )
    n_leading_axes = len(actual) - len(event_shape)
    if n_leading_axes < 1 or any(
        None not in (length, expected) and length != expected
        for length, expected in zip(actual[n_leading_axes:], event_shape, strict=True)
    ):
        expected_shape = _format_expected_shape(event_shape)
        raise ValueError(f"{name} has shape {actual}, but this emission needs {expected_shape}")
    if (n_steps := actual[n_leading_axes - 1]) is not None and n_steps < 1:
        raise ValueError(f"{name} has shape {actual}, but there must be at least one step")
    return shape[:n_leading_axes]


def _resolve_step_count(
    n_steps: _Length | None,
    lengths: TensorLike | None,
    time_varying: list[tuple[str, TensorVariable]],
) -> tuple[TensorVariable, TensorVariable | None]:
    """Return T and `lengths` as tensors, after checking that all arguments agree on T.

    If no argument determines T, it is a tensor that raises when simulation evaluates it.
    """
    if n_steps is None and time_varying:
        n_steps = time_varying[0][1].shape[0]
    expected = None if n_steps is None else _evaluate_length(n_steps)
    if lengths is not None:
        lengths = arguments.convert_lengths(lengths, expected)
        if n_steps is None:
            n_steps = lengths.sum()
    for name, tensor in time_varying if expected is not None else ():
        if (actual := get_current_length(tensor, 0)) not in (None, expected):
            raise ValueError(f"{name} has {actual} steps, but the series has {expected}")
    if n_steps is not None:
        return pt.as_tensor(n_steps).astype("int64"), lengths
    zero = pytensor.shared(np.int64(0))
    check = CheckAndRaise(ValueError, "HiddenMarkov needs shape= to be simulated")
    return check(zero, zero > 0), lengths


def _check_observed(
    observed: TensorVariable, emissions: Tensors, is_list: bool, n_batch_axes: int
) -> None:
    """Raise a ValueError if the current value of `observed` is invalid for `emissions`."""
    if (values := get_current_value(observed)) is None:
        return
    arguments.check_observed_values(values, emissions, is_list)
    if np.isnan(values).any() and any(dist.owner.op.ndim_supp for dist in emissions):
        # This raises for a partly missing row of an emission that has no marginal.
        build_log_emission(emissions, pt.constant(values), None, n_batch_axes)


def _can_have_missing(observed: TensorVariable) -> bool:
    """Return whether `observed` has NaN, or is a float expression that may have some later."""
    if is_discrete(observed):
        return False
    values = None if observed.owner is not None else get_current_value(observed)
    return values is None or bool(np.isnan(values).any())
