"""The API reference lists every public name, and the docstrings document every parameter."""

import inspect
import pkgutil
import re
from pathlib import Path

import pytest
from numpydoc.docscrape import NumpyDocString

import bayeshmm as bh

REFERENCE = Path(__file__).parents[1] / "docs" / "reference.rst"
PUBLIC_MODULES = ("patterns", "trellis")


def get_object(name):
    return pkgutil.resolve_name(f"bayeshmm.{name}")


def is_defined_in_package(member):
    function = member.fget if isinstance(member, property) else getattr(member, "func", member)
    return (getattr(function, "__module__", None) or "").startswith("bayeshmm")


def list_reference_names():
    """Return the autosummary entries, and the members that their pages show."""
    names = []
    for block in REFERENCE.read_text().split(".. autosummary::")[1:]:
        for name in re.findall(r"^   ~?([\w.]+)$", block, re.MULTILINE):
            names.append(name)
            if "class_with_members" in block:
                members = inspect.getmembers(get_object(name), is_defined_in_package)
                names += [f"{name}.{member}" for member, _ in members if member[0] != "_"]
    return names


def find_parameter_mismatches(function):
    """Return the parameter names that are in only one of the signature and the docstring."""
    docstring = NumpyDocString(inspect.getdoc(function) or "")
    entries = docstring["Parameters"] + docstring["Other Parameters"]
    documented = {name.strip("\\* ") for entry in entries for name in entry.name.split(",")}
    parameters = inspect.signature(function).parameters
    named = {
        name
        for name, parameter in parameters.items()
        if name != "self"
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }
    # A docstring may describe `**options` as a whole, or by the keywords that it accepts.
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return named - documented if documented else set(parameters) - {"self"}
    return documented ^ (set(parameters) - {"self"})


NAMES = list_reference_names()
# Users neither construct result objects nor call exception classes.
NOT_CALLED = r"Fit|FitWarning|(results|inference|batch_fitting)\.([a-z_]+\.)*[A-Z]\w*|.*Result"
CALLABLES = [n for n in NAMES if callable(get_object(n)) and not re.fullmatch(NOT_CALLED, n)]


def test_reference_lists_every_public_name():
    expected = set(bh.__all__) - set(PUBLIC_MODULES)
    for module in PUBLIC_MODULES:
        expected |= {f"{module}.{name}" for name in getattr(bh, module).__all__}
    assert expected - set(NAMES) == set()


def test_every_name_in_the_reference_has_a_docstring():
    assert [name for name in NAMES if not inspect.getdoc(get_object(name))] == []


@pytest.mark.parametrize("name", CALLABLES)
def test_docstring_documents_the_parameters(name):
    assert find_parameter_mismatches(get_object(name)) == set()


def test_missing_and_obsolete_parameters_are_detected():
    def compute_score(data, seed):
        """Return a score.

        Parameters
        ----------
        data, draws : array_like
            The inputs.
        """

    assert find_parameter_mismatches(compute_score) == {"seed", "draws"}
