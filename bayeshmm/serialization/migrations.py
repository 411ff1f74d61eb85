"""Migrations from earlier file formats. `migrate_version_N` upgrades a file by one version."""

import json
import re
from itertools import pairwise, product

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray

from bayeshmm.data.times import get_time_level
from bayeshmm.serialization.formula_migration import migrate_formulas
from bayeshmm.serialization.values import Arrays, Codec, Description

# The arguments that a version-1 declaration may lack, with the values that it implied.
_ADDED_ARGUMENTS: dict[str, dict[str, int | None]] = {
    "HMM": {"time": None, "silent_start": False},
    "MarkovChain": {"time": None},
    "DirichletRows": {"order": 1},
}


def migrate_version_1(description: Description, arrays: Arrays) -> tuple[Description, Arrays]:
    """Return the contents of a version-1 file in the version-2 format.

    Parameters
    ----------
    description : dict
        The parsed JSON attribute, before any value in it is decoded.
    arrays : dict
        The arrays that `description` refers to, by variable name.
    """
    description, arrays = restore_dtypes(description, arrays)
    # Version 1 always describes all the processes of a factorial or coupled model.
    description = description | {"process": None}
    description = restore_weekmask(description, arrays)
    description = migrate_formulas(description, arrays)
    description = json.loads(json.dumps(description), object_hook=_add_arguments)
    return _migrate_data(description, Codec(arrays)), arrays


def _add_arguments(node: Description) -> Description:
    """Return the JSON object `node`, with the arguments of version 2 if it is a declaration."""
    match node:
        case {"name": str(name), "arguments": {"of": {"items": items}}} if name in _ADDED_ARGUMENTS:
            items = [*map(list, (_ADDED_ARGUMENTS[name] | dict(items)).items())]
            return node | {"arguments": {"type": "dict", "of": {"items": items}}}
    return node


def _migrate_data(description: Description, codec: Codec) -> Description:
    """Add the data's `row_labels`, and unbind a family from a column name that the data lacks.

    In version 1, a family that was resolved on one column read a single column of any name.
    """
    if description["data"] is None:
        return description
    stored = description["data"]["of"]["items"]
    items = [*stored, ["row_labels", None]]
    available = set(codec.decode(dict(stored)["columns"]))

    def release_absent_column(node: Description) -> Description:
        match node:
            case {"items": [["names", names], ["by_name", True]]}:
                return {
                    "items": [["names", names], ["by_name", available >= {*codec.decode(names)}]]
                }
        return node

    model = json.loads(json.dumps(description["model"]), object_hook=release_absent_column)
    return description | {"data": description["data"] | {"of": {"items": items}}, "model": model}


# pandas parses no name of an Arrow type with parameters, other than a timestamp or a duration.
_PARAMETRIC_ARROW_TYPE = re.compile(r"decimal|dictionary|fixed_size_|(large_)?list|struct|map")


def _build_array(dtype: str, values: list[object]) -> ExtensionArray:
    """Return a sparse or Arrow array whose parameters are inferred from `values`."""
    if dtype.startswith("Sparse"):
        return pd.arrays.SparseArray([np.nan if value is None else value for value in values])
    import pyarrow as pa

    return pd.arrays.ArrowExtensionArray(pa.array(values))


def restore_dtypes(description: Description, arrays: Arrays) -> tuple[Description, Arrays]:
    """Return the contents of a version-1 file, with every array in a form that can be decoded."""
    codec = Codec(dict(arrays))

    def restore_node(node: Description) -> Description:
        kind, arguments = node.get("type"), node.get("of", {})
        if kind == "objects" and arguments["kind"] == "T":
            # The `na_object` of a `StringDType` was omitted, so a missing value would become text.
            if not all(isinstance(entry, str) for entry in arguments["entries"]):
                return node | {"of": arguments | {"kind": "O"}}
        elif kind == "nullable":
            dtype = arguments["dtype"]
            if dtype.startswith("Sparse") or _PARAMETRIC_ARROW_TYPE.match(dtype):
                present = iter(codec.decode(arguments["present"]).tolist())
                absent = codec.decode(arguments["absent"])
                values = [None if is_absent else next(present) for is_absent in absent]
                return dict(codec.encode(_build_array(dtype, values)))
        return node

    return json.loads(json.dumps(description), object_hook=restore_node), codec.arrays


_DEFAULT_WEEKMASK = "Mon Tue Wed Thu Fri"
# Every nonempty weekmask, in order of Hamming distance from the default.
_WEEKMASKS = sorted(
    ("".join(bits) for bits in product("01", repeat=7) if "1" in bits),
    key=lambda weekmask: (int(weekmask, 2) ^ 0b1111100).bit_count(),
)


def _replace_offset(
    description: Description, old: Description, new: Description | None
) -> Description:
    def replace_node(node: Description) -> Description | None:
        return new if node == old else node

    return dict(json.loads(json.dumps(description), object_hook=replace_node))


def _can_generate_dates(offset: pd.DateOffset, sequences: list[pd.DatetimeIndex]) -> bool:
    return all(
        offset.is_on_offset(dates[0]) and all(a + offset == b for a, b in pairwise(dates))
        for dates in sequences
    )


def restore_weekmask(description: Description, arrays: Arrays) -> Description:
    """Return `description` with the weekmask nearest the default that generates its dates.

    pandas reports the default weekmask for an offset built with `calendar=`, and version 1 stored
    that. The dates of the saved steps were generated by the true weekmask.
    """
    if description["data"] is None:
        return description
    stored = dict(description["data"]["of"]["items"])
    offset = stored["frequency"]
    if offset is None:
        return description
    codec = Codec(arrays)
    options = codec.decode(offset["of"]["options"])
    if options.get("weekmask") != _DEFAULT_WEEKMASK:
        return description
    # pandas validates an index against its frequency, so the dates are decoded without it.
    stored = _replace_offset(stored, offset, None)
    grid, index, rows, bounds = (
        codec.decode(stored[k]) for k in ("grid", "index", "rows", "bounds")
    )
    if grid is None:
        grid = get_time_level(index) if rows is None else get_time_level(index)[rows.argsort()]
    if not isinstance(grid, pd.DatetimeIndex):
        return description
    sequences = [grid[start:stop].tz_localize(None) for start, stop in pairwise(bounds)]
    for weekmask in (_DEFAULT_WEEKMASK, *_WEEKMASKS):
        arguments = offset["of"] | {"options": codec.encode(options | {"weekmask": weekmask})}
        candidate = offset | {"of": arguments}
        if _can_generate_dates(codec.decode(candidate), sequences):
            return _replace_offset(description, offset, candidate)
    return description
