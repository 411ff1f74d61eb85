"""Notebooks and IDEs call `inspect.signature`, which evaluates deferred annotations."""

import inspect

import pytest

import bayeshmm as bh


@pytest.mark.parametrize("name", bh.__all__)
def test_public_signatures_can_be_inspected(name):
    public = getattr(bh, name)
    members = inspect.getmembers_static(public, inspect.isfunction)
    for function in (public, *(member for _, member in members)):
        if inspect.isfunction(function):
            assert isinstance(inspect.signature(function), inspect.Signature)
