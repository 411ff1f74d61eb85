"""Copy columns and labels for a fit to keep, without the values that no kept row uses.

A filtered table still holds the categories and index levels of the rows that were filtered out.
"""

from collections.abc import Collection, Hashable

import pandas as pd

from bayeshmm.data import times
from bayeshmm.data.values import Column


def copy_column(column: Column) -> Column:
    """Return a copy of `column` without unused categories."""
    if isinstance(column, pd.Categorical):
        column = column.remove_unused_categories()
    return column.copy()


def copy_index(index: pd.Index) -> pd.Index:
    """Return a deep copy of `index` without unused categories or level values."""
    if isinstance(index, pd.MultiIndex):
        index = index.remove_unused_levels()
        return index.set_levels([copy_index(level) for level in index.levels]).copy(deep=True)
    if isinstance(index, pd.CategoricalIndex):
        index = index.remove_unused_categories()
    return index.copy(deep=True)


def copy_time_index(index: pd.Index, by: Hashable) -> pd.Index:
    """Return a copy of `index` with only the level that results show, and the level `by`."""
    if isinstance(index, pd.MultiIndex):
        time_level = times.find_time_level(index)
        index = index.droplevel(
            [i for i, name in enumerate(index.names) if i != time_level and name != by]
        )
    return copy_index(index)


def copy_row_labels(labels: pd.Index, names: Collection[Hashable]) -> pd.Index:
    """Return a copy of the levels of `labels` that are row numbers or have one of the `names`."""
    unused = [
        position
        for position, name in enumerate(labels.names)
        if (labels.unique(position).dtype.kind not in "iu" if name is None else name not in names)
    ]
    if len(unused) == labels.nlevels:
        return pd.RangeIndex(len(labels))
    return copy_index(labels.droplevel(unused))
