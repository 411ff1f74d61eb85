import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import bayeshmm as bh
from tests.markov_chain import reference

TEXT = "aababbbacabcca"
COUNTS = np.array([[1, 3, 1], [2, 2, 1], [2, 0, 1]])
PRIOR_MEAN = np.array([[0.5, 0.25, 0.25], [0.2, 0.6, 0.2], [0.1, 0.3, 0.6]])


def normalize_rows(weights):
    return weights / weights.sum(axis=-1, keepdims=True)


def test_alofi_rain_matches_published_estimates(shared_data):
    rain = pd.read_csv(shared_data("alofi_rain.csv"), dtype=str).iloc[:, -1]
    fit = bh.MarkovChain().fit_ml(rain)
    counts = np.array([[362, 126, 60], [136, 90, 68], [50, 79, 124]])
    np.testing.assert_allclose(fit.params["transition"], normalize_rows(counts), rtol=1e-14)
    for stationary in (fit.stationary(), bh.ChainFacts(fit).stationary):
        np.testing.assert_allclose(stationary, [0.5008871, 0.2693656, 0.2297473], atol=5e-8)


def test_lambda_phage_matches_published_log_likelihood(shared_data):
    bases = pd.read_csv(shared_data("lambda_phage.csv")).iloc[:, -1]
    assert bh.MarkovChain().fit_ml(bases).log_likelihood() == pytest.approx(-66711.2523, abs=5e-5)


def test_estimates_match_the_closed_forms():
    chain = bh.MarkovChain(transition=bh.DirichletRows.around(PRIOR_MEAN, 20))
    ml, mode, posterior = chain.fit_ml(TEXT), chain.fit_map(TEXT), chain.sample(TEXT, seed=0)
    concentration = COUNTS + 20 * PRIOR_MEAN
    assert ml.states == ("a", "b", "c")
    assert {fit.method for fit in (ml, mode, posterior)} == {"exact"}
    assert all(fit.converged and not fit.warnings for fit in (ml, mode, posterior))
    np.testing.assert_allclose(ml.params["transition"], normalize_rows(COUNTS), rtol=1e-14)
    np.testing.assert_allclose(
        mode.params["transition"], normalize_rows(concentration - 1), rtol=1e-14
    )
    np.testing.assert_allclose(
        posterior.params["transition"], normalize_rows(concentration), rtol=1e-14
    )
    np.testing.assert_allclose(
        posterior.predictive_transition(), normalize_rows(concentration), rtol=1e-14
    )
    entry = posterior.draws["transition"][:, 0, 1]
    assert (
        stats.kstest(
            entry, stats.beta(concentration[0, 1], concentration[0].sum() - concentration[0, 1]).cdf
        ).pvalue
        > 0.01
    )
    assert (
        stats.kstest(
            entry,
            stats.beta(concentration[0, 1] + 1, concentration[0].sum() - concentration[0, 1]).cdf,
        ).pvalue
        < 1e-6
    )


@pytest.mark.filterwarnings("ignore::bayeshmm.FitWarning")
@given(
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=12), min_size=1, max_size=3),
    st.integers(0, 3),
    st.integers(0, 2),
)
def test_evidence_is_the_product_of_one_step_predictions(sequences, order, extra):
    concentration = 5 * reference.sample_transition_array(3, order)
    chain = bh.MarkovChain(
        3, transition=bh.DirichletRows(concentration.reshape(-1, 3)), order=order
    )
    evidence = chain.log_evidence(sequences, given=order + extra)
    expected = reference.compute_urn_probability(
        reference.list_transitions(sequences, order, order + extra), concentration
    )
    assert (float(evidence), evidence.se) == (pytest.approx(np.log(expected)), 0)
    fit = chain.sample(sequences, draws=2, chains=1)
    assert fit.log_evidence().value == pytest.approx(chain.log_evidence(sequences).value)


@pytest.mark.parametrize("order", [0, 1, 2])
def test_held_out_score_is_a_ratio_of_evidences(order):
    chain, data = bh.MarkovChain(2, order=order), [0, 0, 1, 1, 0, 1, 0, 0, 0, 1, 1, 1, 0]
    fit = chain.sample(data[:8], draws=5)
    ratio = chain.log_evidence(data).value - chain.log_evidence(data[:8]).value
    assert fit.log_score(data[8:], continues=True) == pytest.approx(ratio)


def test_estimated_initial_distribution_scores_the_first_states():
    data, chain = [[0, 1], [0, 0], [0], [1, 1, 0]], bh.MarkovChain(initial="estimated")
    np.testing.assert_allclose(chain.fit_ml(data).params["initial"], [0.75, 0.25])
    first = reference.compute_urn_probability(
        [(sequence[0],) for sequence in data], np.full(2, 1.1)
    )
    conditional = bh.MarkovChain().log_evidence(data).value
    assert chain.log_evidence(data).value == pytest.approx(conditional + np.log(first))
    assert chain.log_evidence(data, given=1).value == pytest.approx(conditional)


def test_state_that_is_never_left_is_reported():
    with pytest.warns(bh.FitWarning, match=r"\['c'\] are never left.*no maximum likelihood"):
        fit = bh.MarkovChain().fit_ml("ababc")
    np.testing.assert_allclose(fit.params["transition"].sum("to_state"), 1)
    with pytest.warns(bh.FitWarning, match=r"histories \[\(0, 0\), \(1, 1\)\]"):
        bh.MarkovChain(order=2).fit_map([0, 1, 0, 1, 1])


CODES = np.array([0, 0, 1, 0, 1, 1, 1, 0, 2, 0, 1, 2, 2, 0])


@pytest.mark.parametrize(
    "data",
    [
        *(CODES.astype(dtype) for dtype in ("i8", "u1", "i2", "f4", ">i4", object, "U2")),
        CODES - 1,
        CODES * 7 + 3,
        CODES * 2**16,
        np.repeat(CODES, 2)[::2],
        pd.Series(list(TEXT), dtype="category"),
        pd.Series(CODES, dtype="Int64"),
        pd.DataFrame({"weather": list(TEXT)}),
        pd.Series([(code, "x") for code in CODES.tolist()]),
        [CODES[:6], CODES[5:]],
        [*CODES.tolist(), None, None],
    ],
)
def test_data_formats_give_the_same_counts(data):
    fit = bh.MarkovChain().fit_ml(data)
    assert fit.method == "exact"
    np.testing.assert_allclose(fit.params["transition"], normalize_rows(COUNTS))
    assert fit.log_likelihood(data) == fit.log_likelihood()


def test_interleaved_sequences_are_counted_separately():
    frame = pd.DataFrame({"id": [1, 2] * 4, "x": [0, 1, 0, 1, 1, 1, 0, 0]})
    fit = bh.MarkovChain(by="id").fit_ml(frame)
    np.testing.assert_allclose(fit.params["transition"], [[0.5, 0.5], [0.5, 0.5]])


def test_fit_copies_its_data():
    data = CODES.astype(np.int16)
    fit = bh.MarkovChain().fit_ml(data)
    before = fit.log_likelihood()
    data[:] = 0
    assert fit.log_likelihood() == before


def test_labeled_matrices_are_matched_by_name():
    labeled = pd.DataFrame(PRIOR_MEAN, list("abc"), list("abc"))
    shuffled = labeled.loc[list("cab"), list("bca")]
    chain = bh.MarkovChain(list("abc"), transition=bh.DirichletRows.around(shuffled, 20))
    np.testing.assert_allclose(
        chain.sample(TEXT).params["transition"], normalize_rows(COUNTS + 20 * PRIOR_MEAN)
    )
    known = bh.MarkovChain().with_parameters(transition=shuffled)
    assert known.log_likelihood(TEXT) == pytest.approx((COUNTS * np.log(PRIOR_MEAN)).sum())
    hmm = bh.HMM(list("abc"), bh.Poisson([1, 2, 3])).with_parameters(transition=shuffled)
    np.testing.assert_array_equal(hmm.params["transition"], PRIOR_MEAN)


def test_labeled_histories_are_matched_by_name():
    transition, data = reference.sample_transition_array(2, 2), [0, 1, 1, 0, 0, 1, 0]
    frame = pd.DataFrame(transition.reshape(4, 2), ["aa", "ab", "ba", "bb"], ["a", "b"])
    fit = bh.MarkovChain(["a", "b"], order=2).with_parameters(
        transition=frame.iloc[[2, 0, 3, 1], ::-1]
    )
    assert np.exp(fit.log_likelihood("abbaaba")) == pytest.approx(
        reference.compute_likelihood([data], transition)
    )


def test_labeled_frequencies_are_matched_by_name():
    prior = bh.DirichletRows.around(pd.Series({"b": 0.9, "a": 0.1}), 10)
    fit = bh.MarkovChain(["a", "b"], transition=prior, order=0).sample("aab")
    np.testing.assert_allclose(fit.params["transition"], [3 / 13, 10 / 13])


@pytest.mark.parametrize("order", [0, 1, 2])
def test_fitted_parameters_round_trip_through_with_parameters(order):
    data = reference.simulate_path(reference.sample_transition_array(2, order), 200)
    chain = bh.MarkovChain(order=order)
    fit = chain.fit_ml(data)
    assert chain.with_parameters(**fit.params).log_likelihood(data) == fit.log_likelihood()


@pytest.mark.filterwarnings("ignore::bayeshmm.FitWarning")
def test_closed_forms_are_not_limited_by_the_trellis_size():
    data = np.random.default_rng(0).integers(4, size=3000)
    fit = bh.MarkovChain(order=7).fit_map(data)
    transition = fit.params["transition"].values
    expected = sum(np.log(transition[entry]) for entry in reference.list_transitions([data], 7, 7))
    assert fit.log_likelihood() == pytest.approx(expected)
    with pytest.raises(ValueError, match="16,384 histories, over the limit of 1,024"):
        fit.simulate(5)


def test_complete_data_needs_a_few_bytes_per_step():
    data = np.random.default_rng(0).integers(32, size=1_000_000)
    bh.MarkovChain().fit_ml(data[:50_000])
    tracemalloc.start()
    bh.MarkovChain().fit_ml(data).log_likelihood()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * len(data)


LEFT_TO_RIGHT = bh.DirichletRows(allowed="left-to-right")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bh.MarkovChain(transition=[[0.5, 0.4], [0, 1]]), r"sum of transition\[0\] is 0.9"),
        (lambda: bh.DirichletRows.around([[0.5, 0.4], [0, 1]], 2), r"sum of guess\[0\] is 0.9"),
        (lambda: bh.DirichletRows.around(PRIOR_MEAN, 0), "strength is 0.0"),
        (lambda: bh.MarkovChain(["a", "b"]).fit_ml("abc"), "'c' at step 2.*states="),
        (lambda: bh.MarkovChain(2).fit_ml(np.array([0, 1, 2])), "is 2 at step 2"),
        (lambda: bh.MarkovChain().fit_ml(TEXT).log_likelihood("abd"), "'d' at step 2"),
        (lambda: bh.MarkovChain().fit_ml(["a", "A"]), "only by case"),
        (lambda: bh.MarkovChain().fit_ml([0.5, 1.5]), "not a finite whole number"),
        (lambda: bh.MarkovChain().fit_ml(np.zeros((4, 2), int)), "one column"),
        (lambda: bh.MarkovChain().fit_ml(np.arange(70_000)), "over the limit of 4096"),
        (lambda: bh.MarkovChain(4, order=12), r"4\^13 entries, over the limit of 16,777,216"),
        (lambda: bh.MarkovChain(order=10**9).fit_ml(TEXT), "over the limit"),
        (lambda: bh.MarkovChain(order=-1), "order must be at least 0"),
        (lambda: bh.MarkovChain(order=2, initial="estimated"), "at order 2"),
        (lambda: bh.MarkovChain(order=2).log_evidence(TEXT, given=1), "given is 1"),
        (lambda: bh.MarkovChain(transition=PRIOR_MEAN).log_evidence("ab"), "for 3 states"),
        (
            lambda: bh.MarkovChain(transition=LEFT_TO_RIGHT).fit_ml([[0, 1], [0, 1, 0]]),
            "2 of sequence 1",
        ),
        (
            lambda: bh.MarkovChain(transition=LEFT_TO_RIGHT).sample([1, None, 0]),
            "impossible.*step 2",
        ),
        (lambda: bh.MarkovChain(transition=bh.DirichletRows(0.5)).fit_map(TEXT), "no mode"),
        (lambda: bh.MarkovChain().sample([0, None, 1], method="exact"), "without missing values"),
        (lambda: bh.MarkovChain().fit_ml([0, 1], known_states=[1, None]), "the data has 0"),
    ],
)
def test_invalid_input_is_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_unknown_option_is_rejected_by_the_exact_method():
    with pytest.raises(TypeError, match="n_start"):
        bh.MarkovChain().fit_ml(TEXT, n_start=3)
    with pytest.raises(TypeError, match="target_accept"):
        bh.MarkovChain().sample(TEXT, target_accept=0.9)


def test_exact_method_accepts_a_fixed_matrix():
    fit = bh.MarkovChain(list("abc"), transition=PRIOR_MEAN).fit_ml(TEXT)
    assert fit.method == "exact"
    np.testing.assert_allclose(fit.params["transition"], PRIOR_MEAN)


def test_fit_each_samples_exactly_by_default():
    fits = bh.MarkovChain().fit_each([CODES, CODES[::-1]], "posterior", draws=2, progressbar=False)
    assert [fit.method for fit in fits.values()] == ["exact", "exact"]


def test_entirely_missing_data_has_an_evidence_of_one():
    with pytest.warns(bh.FitWarning, match="never left"):
        fit = bh.MarkovChain(2).sample([np.nan] * 5, draws=5)
    assert fit.log_evidence().value == 0
