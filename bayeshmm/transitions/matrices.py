"""Parsing of the arguments that are indexed by state: names, matrices, vectors and `allowed`."""

import math
from collections.abc import Hashable, Iterable, Mapping
from itertools import product
from numbers import Number
from typing import cast

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from bayeshmm.data.tables import convert_to_pandas
from bayeshmm.data.values import format_values
from bayeshmm.parameters import (
    AxisLabels,
    UnlabeledAxis,
    align_to_axes,
    attach_labels,
    find_label_indices,
    format_numbers,
    get_axis_labels,
    get_dimension_labels,
    is_default_index,
    to_labeled_array,
)
from bayeshmm.trellis.batch import MAX_STATES
from bayeshmm.types import Booleans, Floats
from bayeshmm.validation import (
    check_elements,
    to_float_array,
    validate_choice,
    validate_count,
    validate_labels,
)

# A number of states, or their names.
type StatesLike = int | Iterable[Hashable]
# The validated argument `allowed`: a mask, "left-to-right", or None for all transitions.
type Allowed = Booleans | str | None

# The size limit of a transition table: 4,096 states at order 1, or 4 states at order 11.
MAX_ENTRIES = 2**24
MAX_SYMBOLS = 2**12


def parse_states(states: object, limit: int = MAX_SYMBOLS) -> AxisLabels:
    """Return the state names, given their number or a list of them."""
    if isinstance(states, str):
        raise TypeError(f"states must be a count or a list of names, got {states!r}")
    is_count = isinstance(states, Number)
    names = (
        range(validate_count("states", states)) if is_count else validate_labels("states", states)
    )
    if len(names) > limit:
        raise ValueError(f"{len(names)} states is over the limit of {limit}")
    return tuple(names)


def _label_all_axes(values: Floats, states: AxisLabels) -> Floats:
    return attach_labels(values, dict.fromkeys(range(values.ndim), states))


def _read_history_frame(name: str, frame: pd.DataFrame) -> Floats:
    """Read a frame with one row for each history, labeled by a tuple or a string, or in order."""
    values = to_float_array(name, frame).copy()
    states = validate_labels(f"the columns of {name}", frame.columns)
    histories = tuple(tuple(row) if isinstance(row, str) else row for row in frame.index)
    order = round(math.log(max(len(histories), 1), max(len(states), 2)))
    if len(states) ** order != len(histories):
        return values
    if order and not is_default_index(histories):
        values = values[find_label_indices(name, histories, tuple(product(states, repeat=order)))]
    if order:
        values = values.reshape((len(states),) * (order + 1))
    return _label_all_axes(values, states)


def read_transition_array(name: str, value: object) -> Floats:
    """Return a float copy of the argument `name`, with one labeled state order on all its axes."""
    value = convert_to_pandas(value)
    if not (axes := get_axis_labels(value)) or "process" in axes:
        return to_labeled_array(name, value)
    if isinstance(value, xr.DataArray) and axes.keys() >= {"from_state", "to_state"}:
        value = value.transpose(..., "from_state", "to_state")
    if isinstance(value, pd.DataFrame) and len(value) != len(value.columns):
        return _read_history_frame(name, value)
    is_square = len(set(map(len, axes.values()))) == 1
    if not is_square or all(isinstance(labels, UnlabeledAxis) for labels in axes.values()):
        return to_labeled_array(name, value)
    states, *other_axes = (
        validate_labels(f"the labels of {name}", labels)
        for labels in get_axis_labels(value).values()
    )
    if is_default_index(states) and any(set(labels) != set(states) for labels in other_axes):
        states = other_axes[-1]
    orders = [
        np.arange(len(states))
        if is_default_index(labels) and set(labels) != set(states)
        else find_label_indices(f"each row of {name}", labels, states)
        for labels in other_axes
    ]
    ordered = to_float_array(name, value)[np.ix_(np.arange(len(states)), *orders)]
    return _label_all_axes(ordered, states)


def get_state_labels(array: np.ndarray) -> AxisLabels:
    """Return the state labels of a result of `read_transition_array`, or () if it has none."""
    return get_dimension_labels(array, "to_state")


def align_to_states[T](name: str, value: T, states: AxisLabels) -> T:
    """Order every axis of a labeled array like `states`, and drop the labels; keep other values."""
    return align_to_axes(name, value, dict.fromkeys(range(len(get_axis_labels(value))), states))


def align_state_vector(name: str, vector: object, states: AxisLabels = ()) -> ArrayLike:
    """Convert a Series, DataArray or dict to an array ordered like `states`; keep other values."""
    if isinstance(vector, xr.DataArray) and vector.ndim == 1:
        vector = vector.to_series() if vector.indexes else vector.to_numpy()
    if not isinstance(vector, Mapping | pd.Series):
        return cast(ArrayLike, vector)  # the caller validates it
    labels = validate_labels(f"the labels of {name}", vector.keys())
    values = to_float_array(name, [value for _, value in vector.items()])
    if is_default_index(labels) and set(labels) != set(states):
        return values
    if not states:
        raise ValueError(f"{name} names its states, so the states must be named too")
    return values[find_label_indices(name, labels, states)]


def read_square_matrix(
    name: str, value: object, states: AxisLabels | None = None
) -> tuple[Floats, AxisLabels]:
    """Return a (K, K) array and its states. A labeled `value` is ordered like `states`."""
    matrix = read_transition_array(name, value)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or not matrix.size:
        raise ValueError(f"{name} must be a square matrix, got shape {matrix.shape}")
    labels = get_state_labels(matrix) or states or tuple(range(len(matrix)))
    if len(labels) != len(matrix):
        raise ValueError(
            f"{name} has {len(matrix)} states, but there are {len(labels)}: {format_values(labels)}"
        )
    states = states or labels
    find_label_indices(name, labels, states)  # unlike `align_to_states`, this rejects other names
    return np.asarray(align_to_states(name, matrix, states)), states


def build_matrix_frame(matrix: Floats, states: AxisLabels) -> pd.DataFrame:
    """Return a copy of a (K, K) array as a DataFrame labeled by `states`."""
    labels = pd.Index(states, tupleize_cols=False)
    return pd.DataFrame(matrix, labels.rename("from_state"), labels.rename("to_state"), copy=True)


def parse_allowed(allowed: ArrayLike | None) -> Allowed:
    """Validate the argument `allowed`. A mask keeps its labels."""
    if allowed is None:
        return None
    if isinstance(allowed, str):
        validate_choice("allowed, unless it is a boolean matrix,", allowed, ("left-to-right",))
        return allowed
    labeled = read_transition_array("allowed", allowed)
    mask = np.asarray(labeled)
    check_elements("allowed", mask, (mask == 0) | (mask == 1), "True or False")
    return attach_labels(mask == 1, get_axis_labels(labeled))


def build_allowed_mask(allowed: Allowed, states: AxisLabels) -> Booleans:
    """Return the (K, K) mask of the allowed transitions."""
    n_states = len(states)
    if allowed is None:
        return np.ones((n_states, n_states), dtype=np.bool_)
    if isinstance(allowed, str):
        return np.eye(n_states, dtype=np.bool_) | np.eye(n_states, k=1, dtype=np.bool_)
    mask = np.asarray(align_to_states("allowed", allowed, states))
    if mask.shape != (n_states, n_states):
        raise ValueError(f"allowed has shape {mask.shape}, but there are {n_states} states")
    for index in np.flatnonzero(~mask.any(axis=1)):
        raise ValueError(
            f"the row of allowed for state {states[index]!r} is all False; every state needs at "
            "least one allowed transition"
        )
    return mask


def get_default_initial(allowed: Allowed, states: AxisLabels) -> str | Floats:
    """Return the default initial distribution: a left-to-right chain starts in its first state."""
    return np.eye(len(states))[0] if isinstance(allowed, str) else "uniform"


def format_allowed_lines(allowed: Allowed) -> list[str]:
    """Return a line that prints `allowed`, or no line if it is None."""
    if allowed is None:
        return []
    return [f"allowed = {repr(allowed) if isinstance(allowed, str) else format_numbers(allowed)}"]


def check_trellis_size(n_trellis_states: int, cause: str, advice: str) -> None:
    """Raise a ValueError with `cause` and `advice` if the trellis would have too many states."""
    if n_trellis_states > MAX_STATES:
        count = f"{n_trellis_states:,}" if n_trellis_states < 10**15 else "over 10^15"
        raise ValueError(
            f"{cause} make {count} trellis states, over the limit of {MAX_STATES:,}; {advice}"
        )
