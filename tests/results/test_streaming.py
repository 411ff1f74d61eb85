"""Online filtering."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import bayeshmm as bh
from tests import oracles
from tests.results.helpers import (
    KNOWN_FIT,
    LEFT_TO_RIGHT_FIT,
    SHORT_SERIES,
    build_two_draw_fit,
    enumerate_smoothed,
)

# Under `LEFT_TO_RIGHT_FIT`, the probability of state 0 underflows and later approaches 1.
UNDERFLOW_SERIES = np.repeat([0.0, 50.0, 0.0], [3, 2, 6])


@pytest.mark.parametrize(
    ("fit", "y"), [(build_two_draw_fit(), SHORT_SERIES), (LEFT_TO_RIGHT_FIT, UNDERFLOW_SERIES)]
)
def test_stream_equals_the_batch_filter(fit, y):
    stream = fit.stream()
    rows = [stream.update(None if np.isnan(value) else value) for value in y]
    assert_allclose(rows, fit.state_probabilities(y, kind="filtered"), atol=1e-12)
    assert_allclose(rows[-1], enumerate_smoothed(fit, y)[:, -1].mean(axis=0))
    assert_allclose(stream.log_score, fit.log_score(y))


def test_stream_continues_the_selected_sequence():
    fit = build_two_draw_fit([SHORT_SERIES[:2], SHORT_SERIES[:4]])
    expected = fit.state_probabilities(SHORT_SERIES, kind="filtered")[4]
    assert_allclose(fit.stream(continues=True, sequence=1).update(SHORT_SERIES[4]), expected)


def test_continuing_one_of_several_sequences_requires_its_name():
    with pytest.raises(ValueError, match="sequence must name"):
        build_two_draw_fit([SHORT_SERIES[:2], SHORT_SERIES[:4]]).stream(continues=True)


def test_stream_rejects_data_as_its_first_argument():
    with pytest.raises(TypeError, match="continues must be True or False"):
        KNOWN_FIT.stream(SHORT_SERIES)


@pytest.mark.parametrize("invalid", [2.5, -1, np.inf, "3", 4, [1, 2], [[1]]])
def test_rejected_observation_leaves_the_stream_unchanged(invalid):
    rates = [0, 0 if invalid == 4 else 3]  # 4 is invalid only if both rates are 0
    fit = bh.HMM(2, bh.Poisson()).with_parameters(transition=np.eye(2), mu=rates)
    stream = fit.stream()
    stream.update(0)
    with pytest.raises(ValueError, match=r"step 1 of the stream|one step|1 column"):
        stream.update(invalid)
    assert_allclose(stream.update(0), fit.state_probabilities([0, 0], kind="filtered")[1])
    assert stream.n_steps == 2


def test_stream_accepts_dicts_series_and_frames():
    emission = {"x": bh.Normal(), "s": bh.Categorical(symbols=["a", "b"])}
    fit = bh.HMM(["low", "high"], emission).with_parameters(
        transition=oracles.M["transition"], x_mu=[0, 2], x_sigma=1, s_p=[[0.8, 0.2], [0.3, 0.7]]
    )
    frame = pd.DataFrame({"x": [0.1, np.nan, 2.0, np.nan, 1.0], "s": ["a", "b", None, None, "b"]})
    observations = [{"s": "a", "x": 0.1}, frame.iloc[1], frame.iloc[[2]], None, {"x": 1, "s": "b"}]
    stream = fit.stream()
    rows = [stream.update(observation) for observation in observations]
    assert_allclose(rows, fit.state_probabilities(frame, kind="filtered"))
    assert list(rows[0].index) == ["low", "high"]


def test_stream_accepts_a_tuple_that_is_a_symbol():
    hmm = bh.HMM(2, bh.Categorical(symbols=[(0, 0), (0, 1)]))
    fit = hmm.with_parameters(transition=np.eye(2), p=[[0.9, 0.1], [0.7, 0.3]])
    assert_allclose(fit.stream().update((0, 1)), [0.25, 0.75])
