"""Values from pandas or xarray, which are aligned to a model's axes by their labels."""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import MappingProxyType
from typing import cast

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from bayeshmm.data.tables import convert_to_pandas
from bayeshmm.data.values import format_values
from bayeshmm.types import Floats
from bayeshmm.validation import to_float_array, validate_labels

type AxisLabels = tuple[Hashable, ...]
# The labels along each axis, by the name of its dimension or, if it has none, by its position.
type LabelsByAxis = Mapping[Hashable, AxisLabels]

# Within `share_label_order`: the order in which each set of labels first met a numbered axis.
_LABEL_ORDERS: ContextVar[dict[frozenset[Hashable], AxisLabels]] = ContextVar("label_orders")


class UnlabeledAxis(tuple[int, ...]):
    """The indices along a dimension that has no coordinate."""


class LabeledArray(np.ndarray):
    """An array that keeps its labels until it is aligned. Arrays computed from it have none."""

    axes: LabelsByAxis = MappingProxyType({})

    def __reduce__(self) -> tuple[object, tuple[np.ndarray, LabelsByAxis]]:
        return attach_labels, (np.array(self), dict(self.axes))

    def __deepcopy__(self, memo: object) -> np.ndarray:  # type: ignore[override]
        return attach_labels(np.array(self), self.axes)


def attach_labels[K: Hashable](array: np.ndarray, axes: Mapping[K, AxisLabels]) -> np.ndarray:
    """Return a `LabeledArray` view of `array`, or `array` itself if `axes` is empty."""
    if not axes:
        return array
    labeled = array.view(LabeledArray)
    labeled.axes = dict(axes.items())
    return labeled


def get_axis_labels(value: object) -> LabelsByAxis:
    """Return the labels along each axis of `value`. The result is empty if it has no labels."""
    value = convert_to_pandas(value)
    if isinstance(value, xr.DataArray):
        types = {dim: tuple if dim in value.indexes else UnlabeledAxis for dim in value.dims}
        return {dim: labels_type(value.get_index(dim)) for dim, labels_type in types.items()}
    if isinstance(value, pd.Series | pd.DataFrame):
        return dict(enumerate(map(tuple, value.axes)))
    return value.axes if isinstance(value, LabeledArray) else {}


def to_labeled_array(name: str, value: object) -> Floats:
    """Return a float copy of the argument `name` that keeps any labels."""
    return attach_labels(to_float_array(name, value).copy(), get_axis_labels(value))


def is_default_index(labels: AxisLabels, first: int = 0) -> bool:
    """Return whether `labels` are the consecutive integers from `first`."""
    return labels == tuple(range(first, first + len(labels)))


def get_dimension_labels(value: object, dim: str) -> AxisLabels:
    """Return the labels along `dim`, or else along the last axis; () for a default index."""
    axes = get_axis_labels(value)
    labels = axes.get(dim) or next(reversed([*axes.values()]), ())
    return () if is_default_index(labels) else validate_labels(f"the {dim} labels", labels)


def find_label_indices(
    name: str, labels: AxisLabels, expected: AxisLabels, kind: str = "states"
) -> NDArray[np.intp]:
    """Return the index in `labels` of each of `expected`, or raise unless both hold the same."""
    if len(labels) != len(expected) or set(labels) != set(expected):
        raise ValueError(
            f"{name} is labeled with the {kind} {format_values(labels)}, but must be labeled with "
            f"{format_values(expected)}"
        )
    indices = {label: index for index, label in enumerate(labels)}
    return np.array([indices[label] for label in expected])


@contextmanager
def share_label_order() -> Iterator[None]:
    """Align all values that have the same labels in one order along the model's numbered axes."""
    token = _LABEL_ORDERS.set({})
    try:
        yield
    finally:
        _LABEL_ORDERS.reset(token)


def _is_numbered(labels: AxisLabels) -> bool:
    # Lags, ages and levels are numbered from 1.
    return is_default_index(labels) or is_default_index(labels, 1)


def _find_axis_order(
    name: str, labels: AxisLabels, dim: Hashable, expected: AxisLabels
) -> NDArray[np.intp] | None:
    """Return the index in `labels` of each of `expected`, or None to match by position."""
    kind = "states" if isinstance(dim, int) or "state" in str(dim) else f"{dim} labels"
    if isinstance(labels, UnlabeledAxis):
        return None
    if set(labels) == set(expected):
        return find_label_indices(name, labels, expected, kind)
    label_texts, expected_texts = tuple(map(str, labels)), tuple(map(str, expected))
    if set(label_texts) == set(expected_texts):  # the header of a CSV file is text
        return find_label_indices(name, label_texts, expected_texts, kind)
    is_disjoint = set(label_texts).isdisjoint(expected_texts)
    if is_default_index(labels) or (is_disjoint and len(labels) == 1):
        return None
    if _is_numbered(labels) and len(labels) > 1 and (is_disjoint or is_default_index(expected)):
        return None
    if is_disjoint and (
        is_default_index(expected) or (_is_numbered(expected) and kind != "states")
    ):
        expected = _LABEL_ORDERS.get({}).setdefault(frozenset(labels), labels)
    return find_label_indices(name, labels, expected, kind)


def align_to_axes[T, K: Hashable](name: str, value: T, axes: Mapping[K, AxisLabels]) -> T:
    """Convert a `LabeledArray` to an ndarray that broadcasts against `axes`; keep other values."""
    if not isinstance(value, LabeledArray):
        return value
    source = dict(value.axes)
    target = dict[Hashable, AxisLabels](axes.items())
    array, dims = np.array(value), list(target)
    if source and source.keys() <= target.keys():
        # Named dimensions are transposed and broadcast by name, and others from the last axis.
        dims = dims[min(map(dims.index, source)) :]
        array = array.transpose([list(source).index(dim) for dim in dims if dim in source])
        array = np.expand_dims(array, tuple(i for i, dim in enumerate(dims) if dim not in source))
        source = {dim: source.get(dim, UnlabeledAxis()) for dim in dims}
    pairs = zip(reversed(source.values()), reversed(dims), strict=False)
    for offset, (labels, dim) in enumerate(pairs, 1):
        if (order := _find_axis_order(name, labels, dim, target[dim])) is not None:
            array = array.take(order, axis=-offset)
    return cast(T, np.ascontiguousarray(array))
