"""The schema of format version 2, pinned by files that were written before the schema existed."""

import inspect
import json
import tarfile
from collections import defaultdict

import numpy as np
import pytest
import xarray as xr

import bayeshmm as bh
from bayeshmm.emissions import Emission
from bayeshmm.parameters import Prior
from bayeshmm.serialization.container import read_container, write_container
from bayeshmm.serialization.schema import DECLARATIONS, ModelCodec
from bayeshmm.serialization.values import Codec
from bayeshmm.transitions import Transition
from tests.serialization.version_2.generate import ARCHIVE, compute_results

with tarfile.open(ARCHIVE) as archive:
    EXPECTED = json.load(archive.extractfile("expected.json"))

PUBLIC_CLASSES = [
    cls
    for name in bh.__all__
    if isinstance(cls := vars(bh).get(name), type)
    and issubclass(cls, bh.HMM | bh.Family | Emission | Transition | Prior)
    and cls is not bh.Family
]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("version_2")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(directory, filter="data")
    return directory


def find_nodes(node, type_name):
    """Yield the "of" of each value of the type `type_name` in the JSON `node`."""
    if isinstance(node, dict):
        if node.get("type") == type_name:
            yield node["of"]
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            yield from find_nodes(child, type_name)


def get_items(stored_dict):
    return stored_dict["of"]["items"]


@pytest.mark.parametrize("name", EXPECTED)
def test_version_2_file_loads_with_its_results_and_is_saved_unchanged(name, directory, tmp_path):
    fit = bh.load(directory / f"{name}.nc")
    results = compute_results(fit)
    assert list(results) == list(EXPECTED[name])
    for key, values in results.items():
        np.testing.assert_allclose(values, EXPECTED[name][key], rtol=1e-10, err_msg=key)

    fit.save(tmp_path / "fit.nc")
    actual, expected = map(read_container, (tmp_path / "fit.nc", directory / f"{name}.nc"))
    # The scores are recomputed, so their rounding depends on the machine.
    scores = [Codec(x.arrays).decode(x.description.pop("scores")) for x in (actual, expected)]
    np.testing.assert_allclose(*scores, rtol=1e-10)
    # pandas orders the parameters of a `DateOffset` by their hashes, which vary between processes.
    for offset in find_nodes([actual.description, expected.description], "offset"):
        get_items(offset["options"]).sort()
    assert actual.version == 2
    assert actual.description == expected.description
    np.testing.assert_equal(actual.arrays, expected.arrays)


def test_stored_declarations_have_exactly_the_keys_of_the_schema(directory):
    key_sets = defaultdict(list)
    for name in EXPECTED:
        model = read_container(directory / f"{name}.nc").description["model"]
        for node in find_nodes(model, "declaration"):
            for section in node.keys() - {"name"}:
                key_sets[node["name"], section].append(set(dict(get_items(node[section]))))
    records = {}
    for name, declaration in DECLARATIONS.items():
        records[name, "arguments"] = declaration.arguments
        records |= {(name, key): x.record for key, x in declaration.supplements.items()}
    # Version 2 began with 42 classes. Those added later are not in the archive.
    assert len({name for name, _ in key_sets}) == 42
    for section, stored in key_sets.items():
        keys, optional = set(records[section].accessors), set(records[section].defaults)
        assert set.intersection(*stored) >= keys - optional, section
        # One accessor serves the `shared` of every family.
        assert set.union(*stored) - {"shared"} == keys - {"shared"}, section


@pytest.mark.parametrize("cls", PUBLIC_CLASSES)
def test_schema_stores_every_argument_of_a_public_class(cls):
    declaration = DECLARATIONS[cls.__name__ + " prior" * issubclass(cls, Prior)]
    # `zero_mass` is stored as a separate "ZeroMass" declaration.
    parameters = set(inspect.signature(cls.__init__).parameters) - {"self", "zero_mass"}
    assert set(declaration.arguments.accessors) == parameters


def test_subclass_of_a_storable_class_is_not_stored_as_its_base():
    class Custom(bh.Normal):
        pass

    with pytest.raises(TypeError, match="of type Custom, cannot be saved"):
        ModelCodec().encode(Custom())


def load_modified(source, target, modify):
    """Load a copy of the file `source`, with a valid checksum, after `modify(description)`."""
    file = read_container(source)
    modify(file.description)
    groups = {"posterior": xr.load_dataset(source, group="posterior", engine="h5netcdf")}
    write_container(target, groups, file.description, file.arrays)
    return bh.load(target)


def find_declaration(description, name):
    return next(x for x in find_nodes(description, "declaration") if x["name"] == name)


def find_pymc_prior(description):
    return next(find_nodes(description, "PyMC prior"))


# For each level of a description: its name in errors, a required key, and how to find it.
SECTIONS = [
    ("description", "notes", lambda x: x),
    ("search", "rivals", lambda x: get_items(x["search"])),
    ("data", "named", lambda x: get_items(x["data"])),
    ("HMM", "arguments", lambda x: find_declaration(x, "HMM")),
    ("HMM", "time", lambda x: get_items(find_declaration(x, "HMM")["arguments"])),
    ("Normal", "sigma", lambda x: get_items(find_declaration(x, "Normal")["arguments"])),
    ("'columns' of Normal", "names", lambda x: get_items(find_declaration(x, "Normal")["columns"])),
    ("PyMC prior", "bounds", find_pymc_prior),
    ("PyMC prior Laplace", "b", lambda x: get_items(find_pymc_prior(x)["arguments"])),
]


@pytest.mark.parametrize(("name", "key", "find_section"), SECTIONS)
def test_unknown_and_missing_keys_are_named(name, key, find_section, directory, tmp_path):
    def rename_key(description):
        section = find_section(description)
        if isinstance(section, dict):
            section["other"] = section.pop(key)
        else:
            next(item for item in section if item[0] == key)[0] = "other"

    message = rf"stored {name} has the unknown keys \['other'\] and the missing keys \['{key}'\]"
    with pytest.raises(ValueError, match=message):
        load_modified(directory / "pymc_priors.nc", tmp_path / "fit.nc", rename_key)
