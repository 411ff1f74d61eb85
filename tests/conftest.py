import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
os.environ.setdefault("MPLBACKEND", "Agg")


@pytest.fixture(autouse=True)
def _default_sigint_handler():
    """A shell starts background jobs with SIGINT ignored, and some tests send that signal."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.fixture(scope="session")
def shared_data():
    """Return a function that locates a reference data file, which may not be redistributed."""
    directory = Path(os.environ.get("BAYESHMM_DATA", Path(__file__).parents[2] / "shared" / "data"))

    def locate_file(name):
        if not (directory / name).exists():
            pytest.skip(f"{name} is not in {directory}; set BAYESHMM_DATA to its directory")
        return directory / name

    return locate_file
