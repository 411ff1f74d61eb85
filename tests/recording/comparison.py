"""The differences between two recordings."""

from collections.abc import Mapping

import numpy as np

from tests.recording.flattening import Output

# Standard errors are second differences, which amplify rounding to about this size.
RELATIVE_TOLERANCE = 1e-6
ABSOLUTE_TOLERANCE = 1e-9


def _describe_difference(base: Output | None, current: Output | None) -> str | None:
    if base is None or current is None:
        return "added" if base is None else "removed"
    if isinstance(base, str) or isinstance(current, str):
        if type(base) is type(current) and base == current:
            return None
        return f"\n    - {base!s:.600}\n    + {current!s:.600}"
    if (base.dtype, base.shape) != (current.dtype, current.shape):
        return f"{base.dtype}{base.shape} became {current.dtype}{current.shape}"
    is_equal = base == current
    if base.dtype.kind == "f":
        is_equal = np.isclose(current, base, RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE, equal_nan=True)
    if is_equal.all():
        return None
    first = np.argmin(is_equal)
    return (
        f"{np.sum(~is_equal)} of {base.size} values differ; "
        f"{base.flat[first]} became {current.flat[first]}"
    )


def find_differences(base: Mapping[str, Output], current: Mapping[str, Output]) -> dict[str, str]:
    """Return a description of each output that differs beyond rounding, by key."""
    differences = {
        key: _describe_difference(base.get(key), current.get(key)) for key in {**base, **current}
    }
    return {key: text for key, text in differences.items() if text is not None}
