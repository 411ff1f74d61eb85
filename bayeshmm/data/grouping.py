"""Group the rows of a table into sequences by their labels."""

from collections.abc import Hashable

import numpy as np
import pandas as pd

from bayeshmm.data.times import Steps
from bayeshmm.data.values import Column, find_near_duplicate, to_scalar
from bayeshmm.validation import compute_bounds


def group_rows(groups: Column, by: Hashable) -> tuple[Steps, Steps | None, pd.Index]:
    """Return the bounds, each row's step and the keys, with sequences by first appearance."""
    if isinstance(groups, np.ndarray) and groups.dtype.kind in "iu":
        edges = np.empty(len(groups) + 1, dtype=np.bool_)
        edges[0] = edges[-1] = True
        np.not_equal(groups[1:], groups[:-1], out=edges[1:-1])
        bounds = edges.nonzero()[0]
        runs = groups[bounds[:-1]]
        if not np.count_nonzero(runs[1:] < runs[:-1]):  # already sorted, as most tables are
            return bounds, None, pd.Index(runs, copy=False)
    codes, uniques = pd.factorize(groups)
    keys = pd.Index(uniques, tupleize_cols=False)
    subject = "the sequence coordinate" if by is None else f"by={by!r}"
    absent, texts = keys.isna(), [] if keys.dtype.kind in "biufmM" else keys.tolist()
    if texts:
        absent = absent | np.array([isinstance(k, str) and not k.strip() for k in texts])
    if absent.any() or codes.min() < 0:
        row = np.argmax(np.append(absent, True).astype(bool)[codes])
        raise ValueError(f"{subject} is missing or blank in row {row}")
    if clash := find_near_duplicate(texts):
        raise ValueError(
            f"{subject} is {to_scalar(keys[clash[0]])!r} in row {np.argmax(codes == clash[0])}, "
            f"which differs from {clash[1]!r} only by case, space, a final period or type"
        )
    rows = None
    if (codes[1:] < codes[:-1]).any():
        rows = np.empty(len(codes), dtype=np.int64)
        narrow = codes.astype(np.min_scalar_type(len(keys)))  # NumPy radix-sorts short integers
        rows[np.argsort(narrow, kind="stable")] = np.arange(len(codes))
    return compute_bounds(np.bincount(codes), len(codes)), rows, keys
