"""An E step on time segments of a long sequence equals the E step on the whole sequence."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import bayeshmm as bh
from bayeshmm.fit import get_fitted_model
from bayeshmm.inference import Objective, partitions
from bayeshmm.inference.multistart import find_novel_steps
from bayeshmm.parameters import concatenate_draws, select_draws

pytestmark = pytest.mark.filterwarnings("ignore::bayeshmm.FitWarning")

STICKY = [[0.9, 0.06, 0.04], [0.05, 0.9, 0.05], [0.02, 0.08, 0.9]]
SLOWLY_MIXING = (0.997 * np.eye(3) + 0.001)[None]
TRUTH = bh.HMM(3, bh.Normal()).with_parameters(transition=STICKY, mu=[0, 2, 4], sigma=1)
SIMULATED = TRUTH.simulate(3000, seed=0)
Y = SIMULATED["y"].to_numpy()
Y_WITH_MISSING = np.where(np.arange(3000) % 1500 > 700, np.nan, Y)
CYCLE = bh.DirichletRows(allowed=np.eye(3) + np.roll(np.eye(3), 1, axis=1))
NORMAL = bh.HMM(3, bh.Normal(), initial="estimated")
KNOWN_STATES = np.where(np.arange(3000) % 4 == 0, SIMULATED["states"], np.nan)


@pytest.fixture(autouse=True)
def _short_segments(monkeypatch):
    monkeypatch.setattr(bh.parallel, "BATCH_CELLS", 900)
    monkeypatch.setattr(partitions, "_MIN_STEPS_PER_STATE", 100)


def build_objectives(hmm, data, **options):
    """Return a rough estimate, the objective on the whole data, and the partitioned objective."""
    fitted = get_fitted_model(hmm.fit_map(data, n_starts=1, max_iter=3, **options))
    whole = Objective(fitted.model, fitted.observations, fitted.model.parameters)
    return fitted.point, whole, partitions.split_across_threads(whole, cores=2)


def count_used_boundaries(split, draws):
    return sum(split.map_partitions(draws, lambda segment, _: segment.start_messages is not None))


def assert_same_em_step(whole, split, draws):
    expected_log_likelihood, expected_statistics = whole.run_e_step(draws)
    log_likelihood, statistics = split.run_e_step(draws)
    assert_allclose(log_likelihood, expected_log_likelihood, rtol=1e-13)
    updated = split.run_m_step(draws, statistics)
    for name, values in whole.run_m_step(draws, expected_statistics).items():
        assert_allclose(updated[name], values, rtol=1e-10, atol=1e-13, err_msg=name)
    reducers = [x.build_occupancy_reducer(select_draws(draws, [0])) for x in (whole, split)]
    visits = [reducer(lambda _, occupancy: occupancy.sum(axis=0)) for reducer in reducers]
    assert_allclose(*visits, rtol=1e-11)


CASES = {
    "one sequence": (NORMAL, Y, {}),
    "long and short sequences": (NORMAL, np.split(Y, [40, 90, 1400, 1410, 2900]), {}),
    "known states": (NORMAL, Y, {"known_states": KNOWN_STATES}),
    "structural zeros": (bh.HMM(3, bh.Normal(), transition=CYCLE, initial=[1, 0, 0]), Y, {}),
    "second order": (bh.HMM(2, bh.Normal(), transition=bh.DirichletRows(order=2)), Y, {}),
    "columns": (
        bh.HMM(3, {"y": bh.Normal(), "high": bh.Categorical()}),
        pd.DataFrame({"y": Y, "high": Y > 3}),
        {},
    ),
    "observed states": (
        bh.MarkovChain(),
        np.where(np.arange(3000) % 3, SIMULATED["states"], np.nan),
        {},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_em_step_on_segments_equals_the_step_on_the_whole(name):
    hmm, data, options = CASES[name]
    point, whole, split = build_objectives(hmm, data, **options)
    assert count_used_boundaries(split, point) == len(split.segment_boundaries) > 3
    assert_same_em_step(whole, split, point)
    batch = concatenate_draws([point, whole.parameters.get_initial_values()])
    assert_same_em_step(whole, split, batch)


def test_segments_stay_joined_where_the_filter_does_not_converge():
    point, whole, split = build_objectives(NORMAL, Y_WITH_MISSING)
    slow, absorbing = point | {"transition": SLOWLY_MIXING}, point | {"transition": np.eye(3)[None]}
    assert count_used_boundaries(split, absorbing) == 0
    assert 0 < count_used_boundaries(split, slow) < len(split.segment_boundaries)
    for draws in (slow, absorbing, point):
        assert_same_em_step(whole, split, draws)


def test_boundary_without_the_convergence_check_gives_a_wrong_step(monkeypatch):
    monkeypatch.setattr(partitions, "_CONVERGENCE_TOLERANCE", np.inf)
    point, whole, split = build_objectives(NORMAL, Y_WITH_MISSING)
    with pytest.raises(AssertionError):
        assert_same_em_step(whole, split, point | {"transition": SLOWLY_MIXING})


@pytest.mark.parametrize(
    "hmm",
    [
        bh.HMM(3, bh.Normal(), transition=bh.DirichletRows(allowed="left-to-right")),
        bh.HMM(3, bh.Normal(), silent_start=True),
    ],
)
def test_left_to_right_and_silent_start_chains_are_not_segmented(hmm):
    _, whole, split = build_objectives(hmm, Y)
    assert split is whole


def test_fit_is_the_same_for_any_thread_count_and_without_segments(monkeypatch):
    one_thread, two_threads = (NORMAL.fit_ml(Y, cores=cores) for cores in (1, 2))
    assert one_thread.params.identical(two_threads.params)
    monkeypatch.undo()
    unsegmented = NORMAL.fit_ml(Y)
    assert unsegmented.warnings == one_thread.warnings
    for name, values in unsegmented.params.items():
        assert_allclose(one_thread.params[name], values, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("step", [599, 600, 601, 1750])
def test_impossible_step_is_reported_by_its_index_in_the_sequence(step):
    hmm = bh.HMM(3, bh.Categorical(symbols=range(3)))
    start = hmm.with_parameters(transition=STICKY, p=[[0.9, 0.1, 0], [0.5, 0.5, 0], [0.1, 0.9, 0]])
    symbols = np.where(np.arange(3000) == step, 2, Y > 2)
    with pytest.raises(ValueError, match=f"impossible under the model at step {step} of"):
        hmm.fit_ml(symbols, start_from=start)


def test_novel_steps_are_indices_into_the_whole_data():
    point, subsample, _ = build_objectives(NORMAL, Y)
    with_outliers = Y.copy()
    with_outliers[[5, 600, 2222]] = 40, 60, 50
    whole = Objective(
        subsample.model, subsample.model.encode_data(with_outliers), subsample.parameters
    )
    for objective in (whole, partitions.split_across_threads(whole, cores=2)):
        assert list(dict.fromkeys(find_novel_steps(objective, subsample, point))) == [600, 2222, 5]
