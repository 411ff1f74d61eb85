import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import bayeshmm as bh
from bayeshmm.trellis import chunks
from tests.oracles import M, Y

LENGTHS = [7, 30, 1, 12, 25, 5]
INPUTS = [0.5, 0.5], [[0.9, 0.1], [0, 1]], np.random.default_rng(0).normal(size=(80, 2)), LENGTHS


def use_small_chunks(monkeypatch):
    monkeypatch.setattr(chunks.parallel, "BATCH_CELLS", 60)


def test_chunks_give_the_results_of_the_whole_trellis(monkeypatch):
    def compute_results():
        path = bh.trellis.viterbi(*INPUTS)
        tables = (call(*INPUTS) for call in (bh.trellis.filter, bh.trellis.smooth))
        return bh.trellis.log_likelihood(*INPUTS), path.log_prob, path.states, *tables

    expected = compute_results()
    use_small_chunks(monkeypatch)
    for actual_value, expected_value in zip(compute_results(), expected, strict=True):
        assert_allclose(actual_value, expected_value, rtol=1e-13)


def test_paths_sampled_in_chunks_have_the_smoothed_frequencies(monkeypatch):
    smoothed = bh.trellis.smooth(*INPUTS)
    use_small_chunks(monkeypatch)
    paths = bh.trellis.sample_paths(*INPUTS, draws=4000, seed=0)
    assert_allclose(paths.mean(axis=0), smoothed[:, 1], atol=4 * 0.5 / np.sqrt(4000))


def test_each_chunk_continues_from_its_own_sequences(monkeypatch):
    sequences = np.split(Y, np.cumsum(LENGTHS)[:-1])
    fit = bh.HMM(2, bh.Normal(mu=M["mu"], sigma=2)).fit_map(sequences)
    expected = fit.state_probabilities(sequences, continues=True)
    use_small_chunks(monkeypatch)
    assert_array_equal(fit.state_probabilities(sequences, continues=True), expected)


@pytest.mark.parametrize("call", [bh.trellis.viterbi, bh.trellis.smooth, bh.trellis.sample_paths])
def test_impossible_step_is_located_relative_to_the_whole_data(call, monkeypatch):
    use_small_chunks(monkeypatch)
    log_emission = INPUTS[2].copy()
    log_emission[53] = -np.inf
    with pytest.raises(ValueError, match="step 3 of sequence 4"):
        call(*INPUTS[:2], log_emission, LENGTHS)
