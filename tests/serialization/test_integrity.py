"""Failed writes and damaged files."""

import errno
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import h5netcdf
import h5py
import numpy as np
import pytest
import xarray as xr

import bayeshmm as bh
from bayeshmm.fit import get_fitted_model
from bayeshmm.serialization import values
from bayeshmm.serialization.container import TRAILER_SIZE, compute_trailer

VERSION_1 = Path(__file__).with_name("version_1.nc")


@pytest.fixture(scope="module")
def fit():
    return bh.load(VERSION_1)


@pytest.fixture
def path(fit, tmp_path):
    fit.save(tmp_path / "fit.nc")
    return tmp_path / "fit.nc"


def run_script(script, *arguments):
    """Run `script` in a subprocess, where a crash or a hang fails only this test."""
    command = [sys.executable, "-c", script, *map(str, arguments)]
    root = Path(bh.__file__).parents[1]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=root)


def flip_bit(path, bit):
    with path.open("rb+") as file:
        file.seek(bit // 8)
        byte = file.read(1)[0]
        file.seek(bit // 8)
        file.write(bytes([byte ^ 1 << bit % 8]))


SAVE_WITH_SIZE_LIMITS = """
import gc, os, resource, sys
import bayeshmm as bh

path = sys.argv[1]
fit, size = bh.load(path).rename_states(["low", "high"]), os.path.getsize(path)
fit.log_likelihood()  # compiles, and writes Numba's cache, before there is a limit
for limit in (0, 100, 4096, size // 2, size - 100):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    try:
        fit.save(path)
    except OSError as error:
        print(error.errno, error.filename)
    gc.collect()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs RLIMIT_FSIZE")
def test_file_size_limit_raises_only_os_error_and_keeps_the_old_file(path):
    original = path.read_bytes()
    result = run_script(SAVE_WITH_SIZE_LIMITS, path)
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr
    assert result.stdout.splitlines() == [f"{errno.EFBIG} {path}"] * 5
    assert path.read_bytes() == original
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("function", ["fsync", "replace"])
@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.ENOSPC, "no space"),
        PermissionError(errno.EACCES, "denied"),
        KeyboardInterrupt(),
    ],
)
def test_failed_system_call_keeps_the_old_file(function, error, fit, path, monkeypatch):
    def raise_error(*arguments):
        raise error

    original = path.read_bytes()
    monkeypatch.setattr(os, function, raise_error)
    with pytest.raises(type(error)):
        fit.rename_states(["low", "high"]).save(path)
    assert path.read_bytes() == original
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX files")
def test_save_keeps_permissions_and_does_not_replace_a_special_file(fit, path):
    path.chmod(0o640)
    fit.save(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    os.mkfifo(pipe := path.with_name("pipe"))
    with pytest.raises(ValueError, match="not a regular file"):
        fit.save(pipe)
    assert pipe.is_fifo()


def test_save_refuses_draws_that_load_would_reject(fit, tmp_path):
    draws = fit.draws | {"sigma": -fit.draws["sigma"]}
    with pytest.raises(ValueError, match=r"nothing was saved.*sigma.*range"):
        bh.Fit(get_fitted_model(fit).replace_draws(draws)).save(tmp_path / "fit.nc")
    assert not list(tmp_path.iterdir())


def test_save_refuses_labels_that_load_could_not_decode(fit, tmp_path, monkeypatch):
    kind, describe, _ = values._TYPES["bytes"]
    monkeypatch.setitem(values._TYPES, "bytes", (kind, describe, lambda text: int(text)))
    with pytest.raises(TypeError, match=r"nothing was saved.*states.*decoding raises"):
        fit.rename_states([b"\xaa", b"\xbb"]).save(tmp_path / "fit.nc")
    assert not list(tmp_path.iterdir())


def test_every_flipped_bit_is_detected(path):
    bit_count = 8 * path.stat().st_size
    sampled = np.random.default_rng(0).choice(bit_count, 2000, replace=False).tolist()
    superblock, trailer = range(8 * 96), range(bit_count - 8 * TRAILER_SIZE, bit_count)
    for bit in (*sampled, *superblock, *trailer):
        flip_bit(path, bit)
        with pytest.raises(ValueError, match=r"damaged: its .*checksum"):
            bh.load(path)
        flip_bit(path, bit)
    assert bh.load(path).states == ("calm", "wild")


def test_checksum_is_verified_before_hdf5_reads_the_file(path, monkeypatch):
    flip_bit(path, 8 * path.read_bytes().index(b"GCOL"))
    monkeypatch.setattr(h5py, "File", lambda *_: pytest.fail("HDF5 opened a damaged file"))
    with pytest.raises(ValueError, match="checksum does not match"):
        bh.load(path)


@pytest.mark.parametrize("version", [0, 1, 3])
def test_damaged_format_version_is_reported_as_damage(version, path):
    trailer = path.read_bytes()[-TRAILER_SIZE:]
    os.truncate(path, path.stat().st_size - TRAILER_SIZE)
    with h5netcdf.File(path, "r+") as file:
        file.attrs["bayeshmm_format"] = version
    path.write_bytes(path.read_bytes() + trailer)
    with pytest.raises(ValueError, match="checksum does not match"):
        bh.load(path)


def test_newer_format_with_a_valid_checksum_asks_for_an_upgrade(path):
    xr.Dataset(attrs={"bayeshmm_format": 3}).to_netcdf(path, engine="h5netcdf")
    path.write_bytes(path.read_bytes() + compute_trailer(path.read_bytes()))
    with pytest.raises(ValueError, match=r"format version 3.*upgrade"):
        bh.load(path)


@pytest.mark.parametrize("size_change", [-5000, -TRAILER_SIZE - 1, -TRAILER_SIZE, -1, 1])
def test_changed_file_size_is_detected(size_change, path):
    os.truncate(path, path.stat().st_size + size_change)
    with pytest.raises(ValueError, match="truncated or damaged"):
        bh.load(path)


def test_file_with_a_trailer_opens_in_xarray(fit, path):
    with xr.open_datatree(path) as tree:
        np.testing.assert_array_equal(tree["posterior"]["mu"], fit.idata["posterior"]["mu"])


LOAD_WITH_DAMAGED_HEAPS = """
import pathlib, struct, sys
import bayeshmm as bh

original, path = pathlib.Path(sys.argv[1]).read_bytes(), pathlib.Path(sys.argv[2])
header = original.index(b"GCOL") + 16
while (fields := struct.unpack_from("<H6xQ", original, header))[0]:
    last_header, header = header, header + 16 + fields[1] + -fields[1] % 8
# Each flip enlarges the last object, so HDF5 would read a header of size 0 from the free space.
for offset, mask in [(last_header + 8, 64), (last_header + 9, 1)]:
    content = bytearray(original)
    content[offset] ^= mask
    path.write_bytes(content)
    try:
        bh.load(path)
    except ValueError as error:
        print(error)
"""


def test_damaged_heap_of_a_version_1_file_does_not_hang(tmp_path):
    result = run_script(LOAD_WITH_DAMAGED_HEAPS, VERSION_1, tmp_path / "fit.nc")
    assert result.stdout.count("global heap") == 2, result.stderr


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [('"values": [3.0]', '"values": [7.0]', "log prior"), ("16153308", "16153309", "dates")],
)
def test_changed_description_of_a_version_1_file_is_detected(old, new, message, tmp_path):
    path = shutil.copy(VERSION_1, tmp_path)
    with h5netcdf.File(path, "r+") as file:
        description = file["bayeshmm"].attrs["description"]
        assert old in description
        file["bayeshmm"].attrs["description"] = description.replace(old, new, 1)
    with pytest.raises(ValueError, match=f"damaged.*{message}"):
        bh.load(path)
