"""Fails if the private parts of nutpie that `nutpie_internals` relies on have changed."""

import inspect
import re
import threading
from pathlib import Path

import numpy as np
import pytest
from nutpie.compiled_pyfunc import from_pyfunc
from nutpie.sample import _BackgroundSampler

import bayeshmm
from bayeshmm.inference import nutpie_internals

OPTIONS = {"draws": 30, "tune": 30, "chains": 2, "cores": 2, "seed": 0, "progress_bar": False}


def compute_log_density(point):
    return -0.5 * float(point @ point), -point


def test_from_pyfunc_keeps_its_signature():
    parameters = list(inspect.signature(from_pyfunc).parameters)
    assert parameters[:6] == [
        "ndim",
        "make_logp_fn",
        "make_expand_fn",
        "expanded_dtypes",
        "expanded_shapes",
        "expanded_names",
    ]
    assert "make_initial_point_fn" in parameters


@pytest.mark.parametrize(
    ("method", "parameters"), [("wait", ["timeout"]), ("abort", []), ("cancel", [])]
)
def test_background_sampler_keeps_its_methods(method, parameters):
    signature = inspect.signature(getattr(_BackgroundSampler, method))
    assert list(signature.parameters) == ["self", *parameters]


def test_trace_has_the_points_and_the_divergence_flags():
    chains = nutpie_internals.run_nutpie(compute_log_density, 3, 1.0, False, OPTIONS)
    assert [points.shape for points, _ in chains] == [(30, 3)] * 2
    assert all(np.ptp(points) > 0 for points, _ in chains)
    assert [(s["diverging"].shape, s["diverging"].dtype) for _, s in chains] == [((30,), bool)] * 2


def test_every_thread_that_retains_its_state_releases_it(monkeypatch):
    last_calls, holder_type = {}, nutpie_internals._ThreadStateHolder

    class RecordingHolder(holder_type):
        def retain_state(self):
            last_calls[threading.get_ident()] = "retain"
            super().retain_state()

        def release_state(self):
            last_calls[threading.get_ident()] = "release"
            super().release_state()

    monkeypatch.setattr(nutpie_internals, "_ThreadStateHolder", RecordingHolder)
    nutpie_internals.run_nutpie(compute_log_density, 3, 1.0, False, OPTIONS)
    assert set(last_calls.values()) == {"release"}


def test_no_other_module_imports_nutpie():
    pattern = re.compile(r"^\s*(from|import) nutpie", re.MULTILINE)
    paths = Path(bayeshmm.__file__).parent.rglob("*.py")
    assert [p.name for p in paths if pattern.search(p.read_text())] == ["nutpie_internals.py"]
