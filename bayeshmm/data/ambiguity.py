"""Refuse nested lists that could be several sequences or the rows of one."""

from operator import length_hint

import numpy as np

# Fewer one-item lists than this are taken as one-step sequences.
MIN_COLUMN_LENGTH = 50


def validate_nested_list(data: object, expects_vectors: bool) -> None:
    """Raise if `data` looks like `array.tolist()`, whose items would be read as sequences.

    That is a list of equally long flat lists, if the model `expects_vectors`, or if there are
    many with one item each.
    """
    if not isinstance(data, (list, tuple)) or not data:
        return
    first = data[0]
    width = length_hint(first) if isinstance(first, (list, tuple, np.ndarray)) else 0
    is_column = width == 1 and isinstance(first, list) and len(data) >= MIN_COLUMN_LENGTH
    if not (is_column or (width > 1 and expects_vectors)):
        return
    if np.ndim(first[0]) or any(length_hint(item, -1) != width for item in data):
        return
    raise ValueError(
        f"the data is a list of {len(data)} lists of length {width}, which could be the rows of "
        f"one sequence or {len(data)} sequences. For one sequence of {len(data)} steps, pass "
        "np.array(data). For several sequences of one column, pass list(np.array(data)[..., None])"
    )
