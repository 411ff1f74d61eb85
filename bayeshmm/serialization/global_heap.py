"""Validation of HDF5 global heaps, for files that have no whole-file checksum.

A global heap collection holds the strings of a file. HDF5 does not checksum it, and loops forever
if a damaged size leads its parser to an object of size 0. The layout is that of the HDF5 File
Format Specification, "Global Heap", with the 8-byte lengths that h5py writes.
"""

import mmap
import struct
from typing import BinaryIO

_SIGNATURE = b"GCOL\x01\x00\x00\x00"
_COLLECTION_HEADER = struct.Struct("<8xQ")  # size of the collection, with this header
_OBJECT_HEADER = struct.Struct("<H6xQ")  # index and size of the object
_ALIGNMENT = 8


def _check_collection(content: mmap.mmap, start: int) -> int:
    """Return the end offset of the collection at `start`, whose objects must fill it exactly."""
    stop = start + _COLLECTION_HEADER.unpack_from(content, start)[0]
    offset = start + _COLLECTION_HEADER.size
    while offset + _OBJECT_HEADER.size <= stop <= len(content):
        index, size = _OBJECT_HEADER.unpack_from(content, offset)
        # Index 0 is the free space, whose size includes its header and is not padded.
        extent = _OBJECT_HEADER.size + size + -size % _ALIGNMENT if index else size
        if extent == 0:
            break
        offset += extent
    if not 0 <= stop - offset < _OBJECT_HEADER.size:
        raise ValueError(f"the HDF5 global heap at byte {start} has inconsistent sizes")
    return int(stop)


def check_global_heaps(file: BinaryIO) -> None:
    """Raise `ValueError` if a global heap collection in `file` has inconsistent sizes."""
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        offset = 0
        while (start := content.find(_SIGNATURE, offset)) >= 0:
            offset = _check_collection(content, start)
