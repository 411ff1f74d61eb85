"""The bytes of a saved fit: ArviZ's netCDF groups, the `bayeshmm` group, and a SHA-256 trailer.

HDF5 can loop forever on damaged metadata, so the checksum is verified before HDF5 reads anything.
It is a trailer because readers ignore bytes after the end address in the HDF5 superblock, whereas
xarray requires the HDF5 signature at offset 0.
"""

import hashlib
import json
import os
import re
import struct
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from bayeshmm.serialization.atomic_write import write_atomically
from bayeshmm.serialization.global_heap import check_global_heaps
from bayeshmm.serialization.values import Arrays, Description

FORMAT_VERSION = 2
_VERSION_ATTRIBUTE = "bayeshmm_format"
_GROUP = "bayeshmm"
_MARKER = b"\nbayeshmm-sha256"
TRAILER_SIZE = len(_MARKER) + hashlib.sha256().digest_size
_CHUNK_SIZE = 2**20


@dataclass(frozen=True)
class StoredFit:
    """The undecoded contents of a file."""

    version: int
    description: Description
    arrays: Arrays  # those that `description` refers to
    posterior: Arrays


def write_container(
    target: Path, groups: dict[str, xr.Dataset], description: Description, arrays: Arrays
) -> None:
    """Write `groups`, `description` and its `arrays` to `target` atomically."""
    variables = {name: (f"{name}_length", values) for name, values in arrays.items()}
    attributes = {"description": json.dumps(description, allow_nan=False)}
    groups = groups | {
        _GROUP: xr.Dataset(variables, attrs=attributes),
        "/": xr.Dataset(attrs={_VERSION_ATTRIBUTE: FORMAT_VERSION}),
    }
    # ArviZ and xarray ignore the trailer, but HDF5 verifies these checksums for them.
    for group in groups.values():
        for array in group.data_vars.values():
            array.encoding["fletcher32"] = array.ndim > 0 and array.size > 0
    # HDF5 writes to memory only: after a failed disk write it segfaults when it closes the file.
    content = xr.DataTree.from_dict(groups).to_netcdf(engine="h5netcdf")
    write_atomically(target, [content, compute_trailer(content)])


def _parse_file(file: BinaryIO) -> StoredFit | int | None:
    """Return the contents, or only the format version if it is newer, or None if there is none."""
    import h5py

    has_checksum = verify_trailer(file)
    if not has_checksum:
        check_global_heaps(file)
    with h5py.File(file) as root:
        if _VERSION_ATTRIBUTE not in root.attrs and _GROUP not in root:
            return None
        version = int(np.asarray(root.attrs[_VERSION_ATTRIBUTE]).item())
        if version > FORMAT_VERSION:
            return version
        if version != 1 and not has_checksum:
            raise ValueError("its checksum is missing, as after a change by another program")
        arrays, posterior = (
            {name: root[group][name][()] for name in root[group] if not root[group][name].is_scale}
            for group in (_GROUP, "posterior")
        )
        return StoredFit(version, json.loads(root[_GROUP].attrs["description"]), arrays, posterior)


def read_container(path: Path) -> StoredFit:
    """Return the contents of the file at `path`, once its checksum has been verified."""
    name = repr(str(path))
    if path.is_dir():
        raise ValueError(f"{name} is a directory, and not a saved fit")
    with path.open("rb") as file:
        try:
            contents = _parse_file(file)
        except (OSError, ValueError, KeyError, TypeError, RuntimeError, struct.error) as error:
            raise ValueError(
                f"{name} is not a saved fit, or is truncated or damaged: {error}"
            ) from error
    if contents is None:
        raise ValueError(
            f"{name} is a netCDF file, but was not written by Fit.save. For draws from your own "
            "PyMC model, use Fit.from_pymc(az.from_netcdf(path), model)"
        )
    if isinstance(contents, int):
        raise ValueError(
            f"{name} has format version {contents}, and this release reads up to "
            f"{FORMAT_VERSION}; upgrade bayeshmm"
        )
    return contents


def compute_trailer(content: bytes | memoryview) -> bytes:
    """Return the trailer to write after `content`."""
    return _MARKER + hashlib.sha256(content).digest()


def verify_trailer(file: BinaryIO) -> bool:
    """Return whether `file` has a trailer, and raise `ValueError` if its checksum is wrong.

    A damaged marker reads as no trailer, so the caller must reject a file without one unless its
    format version predates the trailer.
    """
    content_size = max(file.seek(0, os.SEEK_END) - TRAILER_SIZE, 0)
    file.seek(content_size)
    trailer = file.read()
    if not trailer.startswith(_MARKER):
        return False
    file.seek(0)
    digest = hashlib.sha256()
    for start in range(0, content_size, _CHUNK_SIZE):
        digest.update(file.read(min(_CHUNK_SIZE, content_size - start)))
    if trailer != _MARKER + digest.digest():
        raise ValueError("its SHA-256 checksum does not match its contents")
    return True


def _replace_control_characters(text: object) -> str:
    return re.sub(r"[\x00-\x1f\x7f\ud800-\udfff]", "_", str(text))


def _convert_coordinate(variable: xr.Variable, index: pd.Index | None) -> NDArray[np.generic]:
    """Return labels of a dtype that netCDF supports. The description holds the exact ones."""
    if isinstance(index, pd.PeriodIndex):
        return np.asarray(index.to_timestamp())
    if isinstance(index, pd.DatetimeIndex) and index.tz is not None:
        return np.asarray(index.tz_convert(None))
    values = np.asarray(variable.values)
    if values.dtype.kind in "biufmM":
        return values
    codes, distinct = pd.factorize(values, use_na_sentinel=False)
    return np.array([_replace_control_characters(label) for label in distinct], dtype=object)[codes]


def convert_group(group: xr.Dataset) -> tuple[xr.Dataset, dict[Hashable, str]]:
    """Return `group` with names and labels that netCDF supports, and each name's replacement."""
    names: dict[Hashable, str] = {}
    for name in dict.fromkeys([*group.dims, *group.variables]):
        candidate = re.sub(r"^\W|/|\s$|^$", "_", _replace_control_characters(name))
        while candidate in names.values() or (candidate != name and candidate in group.variables):
            candidate += "_"
        names[name] = candidate

    def rename_dims(array: xr.DataArray, values: NDArray[np.generic]) -> xr.Variable:
        return xr.Variable([names[dim] for dim in array.dims], values)

    coords = {
        names[name]: rename_dims(
            labels, _convert_coordinate(labels.variable, group.indexes.get(name))
        )
        for name, labels in group.coords.items()
    }
    variables = {names[name]: rename_dims(array, array.values) for name, array in group.items()}
    return xr.Dataset(variables, coords), names
