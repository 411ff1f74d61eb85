"""Parsing of a classifier's inputs: the sequences, their labels and the class prior."""

from collections.abc import Hashable, Iterable, Mapping

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from bayeshmm.data import DataLike, Sequences
from bayeshmm.data.reading import is_nested
from bayeshmm.data.tables import convert_to_pandas
from bayeshmm.data.times import is_row_numbers
from bayeshmm.data.values import (
    Column,
    encode_symbols,
    find_near_duplicate,
    format_values,
    to_array,
    to_scalar,
)
from bayeshmm.model import DeclaredModel
from bayeshmm.types import Floats, Integers
from bayeshmm.validation import check_elements, validate_choice, validate_probabilities

type ClassLabels = NDArray[np.generic]
type LabelsLike = ArrayLike | Mapping[Hashable, Hashable]
type ClassPriorLike = str | ArrayLike | Mapping[Hashable, float]


def read_sequences(model: DeclaredModel, sequences: DataLike) -> Sequences:
    """Return `sequences` as checked data. As in scikit-learn, the first axis indexes samples."""
    sequences = convert_to_pandas(sequences, model.time)
    if isinstance(sequences, pd.DataFrame | pd.Series) and model.by is not None:
        return model.read_data(sequences)
    is_list = pd.api.types.is_list_like(sequences)
    if isinstance(sequences, pd.DataFrame | Mapping) or not (
        is_list and isinstance(sequences, Iterable)
    ):
        raise TypeError(
            "sequences must be a list of sequences, or one DataFrame if the HMM has by=, got "
            f"{type(sequences).__name__}"
        )
    items = [list(item) if isinstance(item, str) else item for item in sequences]
    if not items:
        raise ValueError("sequences is empty")
    if not is_nested(items):
        raise ValueError(
            f"sequences[0] is {to_scalar(items[0])!r}, but must be a sequence; put a single "
            "sequence in a list"
        )
    return model.read_data(items, is_sequence_list=True)


def select_sequences(data: Sequences, indices: Integers) -> Sequences:
    """Return the sequences at the ascending `indices`, which keep their names."""
    if len(indices) == data.n_sequences:
        return data
    lengths = data.lengths[indices]
    ends = np.cumsum(lengths)
    steps = np.arange(ends[-1]) + np.repeat(data.bounds[indices + 1] - ends, lengths)
    return data.take_steps(steps, np.append(0, ends))


def read_labels(labels: LabelsLike, data: Sequences, match_by_name: bool) -> Column:
    """Return one label per sequence. With `match_by_name`, align a Series or dict to the names."""
    if match_by_name and isinstance(labels, Mapping | pd.Series):
        series = pd.Series(labels)
        if series.index.is_unique and data.names.isin(series.index).all():
            series = series.loc[data.names]
        elif not is_row_numbers(series.index):
            raise ValueError(
                f"the index of labels must contain each of {format_values(data.names)} once, got "
                f"{format_values(series.index)}; pass a list to match them by position"
            )
        labels = series
    if isinstance(labels, Mapping | set) or not pd.api.types.is_list_like(labels):
        raise TypeError(f"labels must be a list with one label per sequence, got {labels!r:.80}")
    column = to_array(labels)
    if column.ndim == 2 and column.shape[1] == 1:
        column = column[:, 0]
    if column.shape != (data.n_sequences,):
        actual = f"{len(column)} labels" if column.ndim == 1 else f"labels of shape {column.shape}"
        raise ValueError(f"there are {data.n_sequences} sequences, but {actual}")
    for index in np.flatnonzero(pd.isna(column)):
        raise ValueError(f"labels[{index}] is missing, but every sequence needs a class")
    return column


def encode_training_labels(labels: Column) -> tuple[Integers, ClassLabels]:
    """Return the (S,) class index of each label, and the (C,) sorted classes."""
    class_indices, classes = _factorize_labels(labels)
    if len(classes) < 2:
        raise ValueError(f"labels must contain at least two classes, but all are {classes[0]!r}")
    has_mixed_types = len(set(map(type, classes))) > 1
    return class_indices, np.array(classes, dtype=object if has_mixed_types else None)


def find_class_indices(labels: Column, classes: ClassLabels) -> Integers:
    """Return the index of each label in `classes`, or -1 for a label that is not in it."""
    codes, distinct_labels = _factorize_labels(labels)
    index_by_class = {label: index for index, label in enumerate(classes.tolist())}
    all_labels = [*index_by_class, *distinct_labels]
    if duplicate := find_near_duplicate(all_labels):
        raise ValueError(
            f"labels contains {all_labels[duplicate[0]]!r}, which differs from the class "
            f"{duplicate[1]!r} only by case, space, a final period or type"
        )
    return np.array([index_by_class.get(label, -1) for label in distinct_labels])[codes]


def _factorize_labels(labels: Column) -> tuple[Integers, tuple[Hashable, ...]]:
    def describe_label(index: int) -> str:
        return f"labels[{index}] is {to_scalar(labels[index])!r}"

    return encode_symbols(labels, None, describe_label, "whole numbers or distinct words")


def parse_class_prior(
    class_prior: ClassPriorLike, classes: ClassLabels, class_indices: Integers
) -> Floats:
    """Return the argument `class_prior` as (C,) probabilities in the order of `classes`."""
    if isinstance(class_prior, str):
        validate_choice(
            "class_prior, unless it is probabilities,", class_prior, ("empirical", "uniform")
        )
        counts = np.bincount(class_indices) if class_prior == "empirical" else np.ones(len(classes))
        return np.asarray(counts / counts.sum())
    if isinstance(class_prior, Mapping | pd.Series):
        if set(class_prior.keys()) != set(classes.tolist()):
            raise ValueError(
                f"class_prior has classes {format_values(class_prior.keys())}, but the labels have "
                f"{format_values(classes)}"
            )
        class_prior = [class_prior[label] for label in classes.tolist()]
    probabilities = validate_probabilities("class_prior", class_prior)
    if probabilities.shape != classes.shape:
        raise ValueError(
            f"class_prior has shape {probabilities.shape}, but there are {len(classes)} classes"
        )
    check_elements("class_prior", probabilities, probabilities > 0, "positive")
    return probabilities.copy()
