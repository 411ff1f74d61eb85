"""Conversion of results to arrays and text, which any version of the package can unpickle."""

import re
from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

type Output = NDArray[np.generic] | str

_MEMORY_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


def flatten_result(key: str, result: object) -> Iterator[tuple[str, Output]]:
    """Yield each array, label and text in `result`, under a key that begins with `key`."""
    parts: Mapping[object, object]
    match result:
        case xr.DataTree():
            parts = {node.path: node.to_dataset() for node in result.subtree}
        case xr.Dataset():
            parts = {"variables": str(list(result)), **result.data_vars, "attrs": result.attrs}
        case xr.DataArray():
            coords = {name: labels.values for name, labels in result.coords.items()}
            parts = {"dims": str(result.dims), "coords": coords, "values": result.values}
        case pd.DataFrame():
            columns = {name: column.to_numpy() for name, column in result.items()}
            parts = {"index": result.index, "columns": result.columns, "values": columns}
            parts = {**parts, "attrs": result.attrs}
        case pd.Series():
            parts = {"index": result.index, "values": result.to_numpy()}
        case pd.Index():
            parts = {"names": str(result.names), "values": result.to_numpy()}
        case Mapping() if result:
            parts = result
        case list() | tuple() if result:
            parts = dict(enumerate(result))
        case np.ndarray() | np.generic() | float():
            array = np.asarray(result)
            yield key, array if array.dtype.kind in "biuf" else repr(array.tolist())
            return
        case str() | int() | None | Mapping() | list() | tuple():
            yield key, _MEMORY_ADDRESS.sub("", repr(result))
            return
        case _:
            raise TypeError(f"{key} has the type {type(result).__name__}, which is not recorded")
    for name, part in parts.items():
        yield from flatten_result(f"{key}/{name}", part)
