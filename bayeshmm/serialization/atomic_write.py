"""Atomic replacement of a file."""

import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path


def resolve_target(path: str | os.PathLike[str]) -> Path:
    """Return the absolute path of the regular file that `path` names or would create."""
    target = Path(path).expanduser().resolve()
    if target.is_dir() or os.fspath(path).endswith(os.sep):
        raise ValueError(f"path is the directory {os.fspath(path)!r}, but must name a file")
    if target.exists() and not target.is_file():
        raise ValueError(f"path {os.fspath(path)!r} exists and is not a regular file")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"there is no directory {str(target.parent)!r} to save into")
    return target


def write_atomically(target: Path, chunks: Iterable[bytes | memoryview]) -> None:
    """Replace `target` by the concatenated `chunks`, or raise `OSError` and leave it unchanged."""
    try:
        # A file in a private directory gets the umask's permissions, unlike one from `mkstemp`.
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".saving") as directory:
            temporary = Path(directory, "fit.nc")
            with temporary.open("wb") as file:
                file.writelines(chunks)
                file.flush()
                os.fsync(file.fileno())
            if target.is_file():
                shutil.copymode(target, temporary)
            temporary.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(target)) from error
