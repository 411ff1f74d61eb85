"""The exit status and the worker processes of `python -m benchmarks.regression`."""

import re

import pytest

from benchmarks.regression import __main__ as regression


def simulate_rounds(monkeypatch, times_by_case):
    """Replace the timing by given working-tree times per round, against a base time of 1."""
    timed_cases = []

    def run_round(base_directory, pattern, round_index, durations):
        for name, times in times_by_case.items():
            if re.search(pattern, name):
                timed_cases.append(name)
                durations[name][0].append(1.0)
                durations[name][1].append(times[round_index])

    monkeypatch.setattr(regression, "run_round", run_round)
    return timed_cases


@pytest.mark.parametrize(("time", "expected_status"), [(0.5, 0), (1.09, 0), (1.11, 1)])
def test_exit_status_is_1_above_the_threshold(monkeypatch, time, expected_status):
    simulate_rounds(monkeypatch, {"constant": [1.0] * 3, "changed": [time] * 3})
    assert regression.compare_times(regression.ROOT, "", n_rounds=1) == expected_status


def test_only_slower_cases_get_extra_rounds(monkeypatch):
    timed_cases = simulate_rounds(monkeypatch, {"stable": [1.0], "noisy (K=2)": [1.5, 1.0]})
    assert regression.compare_times(regression.ROOT, "", n_rounds=1) == 0
    assert timed_cases == ["stable", "noisy (K=2)", "noisy (K=2)"]


@pytest.mark.slow
def test_worker_times_a_case_for_a_whole_turn():
    with regression.start_worker(regression.ROOT) as worker:
        durations = worker.time_case("overhead: with_parameters", is_first_round=True)
    assert sum(durations) >= regression.TURN_SECONDS


@pytest.mark.slow
def test_worker_rejects_a_directory_without_the_package(tmp_path):
    with pytest.raises(RuntimeError, match="expected the package in"):
        regression.start_worker(tmp_path).__enter__()
