"""Validation of arguments. Shapes are always checked, and values wherever they are not traced."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike, NDArray

from .chunks import Schedule, choose_schedule

SUM_TOLERANCE = 1e-6

type Arguments = tuple[Array, Array, Array, Array]


def is_traced(value: object) -> bool:
    """Return whether `value` contains a tracer of `jit`, `vmap` or `grad`."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def check_entries(name: str, values: NDArray, is_valid: NDArray[np.bool_], expected: str) -> None:
    """Raise `ValueError` for the first entry of `values` where `is_valid` is False."""
    if not is_valid.all():
        index = np.unravel_index(np.argmin(is_valid), is_valid.shape)
        entry = f"{name}[{', '.join(map(str, index))}]" if index else name
        raise ValueError(f"{entry} is {values[index]}, but must be {expected}")


def _convert_real_array(name: str, value: ArrayLike) -> Array | NDArray:
    """Return `value` as an array. Inside `jit`, NumPy keeps a constant's values readable."""
    array = jnp.asarray(value) if is_traced(value) else value
    array = array if isinstance(array, Array) else np.asarray(array)
    if not (array.dtype.kind in "biu" or jnp.issubdtype(array.dtype, jnp.floating)):
        raise TypeError(f"{name} must be an array of real numbers, got dtype {array.dtype}")
    return array


def _check_probabilities(name: str, array: Array | NDArray) -> None:
    if not is_traced(array):
        values = np.asarray(array, dtype=np.float64)
        check_entries(name, values, values >= 0, "a probability")
        sums = values.sum(axis=-1)
        check_entries(f"the sum of {name}", sums, abs(sums - 1) <= SUM_TOLERANCE, "1")


def _check_lengths(lengths: Array | NDArray, n_steps: int) -> int:
    """Validate `lengths`, and return their maximum, or their mean if they are traced."""
    if lengths.ndim != 1 or lengths.size == 0:
        raise ValueError(f"lengths must be a flat list of integers, got shape {lengths.shape}")
    if is_traced(lengths):
        return math.ceil(n_steps / len(lengths))
    values = np.asarray(lengths)
    check_entries("lengths", values, np.maximum(np.floor(values), 1) == values, "1, 2, ...")
    if values.sum() != n_steps:
        raise ValueError(f"lengths sum to {values.sum()}, but the data has {n_steps} steps")
    return int(values.max())


def validate_arguments(
    initial: ArrayLike, transition: ArrayLike, log_emission: ArrayLike, lengths: ArrayLike | None
) -> tuple[Arguments, Schedule]:
    """Return the four arguments as arrays, and the schedule for their sizes."""
    if not jax.config.jax_enable_x64:
        raise RuntimeError(
            "the JAX recursions compute in float64, but jax_enable_x64 is False; call "
            "jax.config.update('jax_enable_x64', True) at startup, or set JAX_ENABLE_X64=1"
        )
    log_emission = _convert_real_array("log_emission", log_emission)
    if log_emission.ndim != 2 or log_emission.size == 0:
        raise ValueError(f"log_emission must have shape (steps, states), got {log_emission.shape}")
    n_steps, n_states = log_emission.shape
    initial = _convert_real_array("initial", initial)
    if initial.shape != (n_states,):
        raise ValueError(
            f"initial has shape {initial.shape}, but log_emission has {n_states} states"
        )
    transition = _convert_real_array("transition", transition)
    matrix_shape, stack_shape = (n_states, n_states), (n_steps, n_states, n_states)
    if transition.shape not in (matrix_shape, stack_shape):
        raise ValueError(
            f"transition has shape {transition.shape}, but must be {matrix_shape}, or "
            f"{stack_shape} with entry t leading into step t"
        )
    _check_probabilities("initial", initial)
    _check_probabilities("transition", transition)
    lengths = _convert_real_array("lengths", [n_steps] if lengths is None else lengths)
    max_length = _check_lengths(lengths, n_steps)
    schedule = choose_schedule(n_steps, n_states, len(lengths), max_length)
    return (initial, transition, log_emission, lengths), schedule
