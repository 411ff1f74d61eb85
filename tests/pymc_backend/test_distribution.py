import cloudpickle
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pymc.model.transform.optimization import freeze_dims_and_data
from scipy import stats
from scipy.special import softmax

from bayeshmm.pymc_backend import HiddenMarkov, build_bounds
from tests.oracles import Y
from tests.pymc_backend.helpers import (
    INTERPRETED,
    TRANSITION,
    assert_log_density_matches,
    build_model,
    compile_log_density,
    compute_exact_log_likelihood,
    with_both_modes,
)
from tests.trellis.cases import sample_stochastic_rows

DATA = Y[17:23]
STACK = sample_stochastic_rows(np.random.default_rng(0), (6, 2, 2))
LOG_EMISSION = stats.norm.logpdf(DATA[:, None], [1, 4], 2)


def build_normal():
    return pm.Normal.dist([1.0, 4.0], 2.0)


def compute_stationary(matrix):
    return np.array([matrix[1, 0], matrix[0, 1]]) / (matrix[1, 0] + matrix[0, 1])


def test_logp_of_one_sequence_is_a_scalar():
    log_density = pm.logp(HiddenMarkov.dist(TRANSITION, build_normal()), DATA).eval(**INTERPRETED)
    assert log_density.shape == ()
    assert_allclose(log_density, compute_exact_log_likelihood(LOG_EMISSION))


def test_logp_with_lengths_has_one_value_for_each_sequence():
    starts = np.array([[1, 0], [0.2, 0.8], [0.5, 0.5]])
    split = HiddenMarkov.dist(TRANSITION, build_normal(), initial=starts, lengths=[1, 3, 2])
    expected = [
        compute_exact_log_likelihood(*pair)
        for pair in zip(np.split(LOG_EMISSION, [1, 4]), starts, strict=True)
    ]
    assert_allclose(pm.logp(split, DATA).eval(**INTERPRETED), expected)


def test_leading_axes_are_independent_series():
    series = HiddenMarkov.dist(STACK, build_normal(), "stationary", [2, 4], size=(3, 2))
    sample = pm.draw(series, random_seed=0, **INTERPRETED)
    assert series.type.shape == sample.shape == (3, 2, 6)
    assert len(np.unique(sample)) == sample.size
    tables = stats.norm.logpdf(sample[..., None], [1, 4], 2).reshape(6, 6, 2)
    expected = [
        [
            compute_exact_log_likelihood(table[a:b], compute_stationary(STACK[a]), STACK[a:b])
            for a, b in [(0, 2), (2, 6)]
        ]
        for table in tables
    ]
    assert_allclose(pm.logp(series, sample).eval(**INTERPRETED), np.reshape(expected, (3, 2, 2)))
    expanded = pm.distributions.shape_utils.change_dist_size(series, 4, expand=True)
    assert pm.draw(expanded, **INTERPRETED).shape == (4, 3, 2, 6)


@pytest.mark.parametrize("logits", [STACK[0], STACK], ids=["fixed", "per step"])
def test_gradient_flows_through_a_stationary_initial_distribution(logits):
    def build_arguments(x):
        transition = pt.special.softmax(logits * x, axis=-1)
        return {
            "transition": transition,
            "initial": "stationary",
            "emission": build_normal(),
            "observed": DATA,
        }

    def compute_expected(x):
        transition = softmax(logits * x, axis=-1)
        return compute_exact_log_likelihood(
            LOG_EMISSION, compute_stationary(transition.reshape(-1, 2, 2)[0]), transition
        )

    assert_log_density_matches(build_arguments, compute_expected, [0.5, -1])


def build_left_to_right(x):
    return {
        "transition": [[x[0], 1 - x[0]], [0 * x[1], 1]],
        "initial": [1, 0],
        "emission": pm.Normal.dist(pt.stack([0, x[1]])),
        "observed": np.repeat([0, 5, 0], [10, 5, 10]),
    }


def test_structural_zeros_have_a_finite_gradient():
    value, gradient = compile_log_density(build_model(build_left_to_right))([0.9, 5])
    assert value == pytest.approx(-88.0021, abs=1e-4)
    assert_allclose(gradient, [24 / 0.9, 0], atol=1e-3)


@pytest.mark.parametrize("form", ["softmax", "exp"])
def test_a_probability_that_underflows_keeps_its_logarithm(form):
    def build_arguments(x):
        logits = pt.stack([[0, x[0]], [x[1], 0]])
        rows = pt.special.softmax(logits, axis=-1) if form == "softmax" else pt.exp(logits)
        return {
            "transition": pm.Deterministic("P", rows),
            "emission": build_normal(),
            "observed": DATA[:2],
            "known_states": [0, 1],
        }

    assert_log_density_matches(
        build_arguments,
        lambda x: np.log(0.5) + x[0] + LOG_EMISSION[0, 0] + LOG_EMISSION[1, 1],
        [-800, -900],
    )


@pytest.mark.parametrize("form", ["list", "floats", "data"])
def test_known_states_are_scored_jointly(form):
    labels = {
        "list": lambda: [None, 1, -1, 0, None, None],
        "floats": lambda: np.array([np.nan, 1, np.nan, 0, -1, -1]),
        "data": lambda: pm.Data("labels", np.array([-1, 1, -1, 0, -1, -1])),
    }[form]

    def compute_expected(x):
        table = stats.norm.logpdf(DATA[:, None], x)
        table[1, 0] = table[3, 1] = -np.inf
        return compute_exact_log_likelihood(table)

    assert_log_density_matches(
        lambda x: {"emission": pm.Normal.dist(x), "observed": DATA, "known_states": labels()},
        compute_expected,
        [1, 4],
    )


@with_both_modes
def test_invalid_parameter_values_give_minus_inf_without_raising(mode):
    def build_arguments(x):
        return {
            "transition": x[:4].reshape((2, 2)),
            "initial": "stationary",
            "emission": pm.Normal.dist([0, 5], x[4]),
            "observed": [0, 60, 5],
        }

    score = compile_log_density(build_model(build_arguments, np.zeros(5)), mode)
    table = stats.norm.logpdf([[0], [60], [5]], [0, 5])
    assert_allclose(
        score([*TRANSITION.flat, 1])[0],
        compute_exact_log_likelihood(table, compute_stationary(TRANSITION)),
    )
    invalid_points = [[*TRANSITION.flat, sigma] for sigma in (0, -1, np.inf, np.nan)]
    invalid_points += [
        [*rows, 1]
        for rows in ([np.nan, 0.1, 0.2, 0.8], [0.8, 0.1, 0.2, 0.8], [1.1, -0.1, 0.2, 0.8])
    ]
    if mode == "NUMBA":  # outside Numba, PyTensor itself fails on a singular system
        invalid_points.append([1, 0, 0, 1, 1])
    with np.errstate(all="ignore"):
        assert [score(point)[0] for point in invalid_points] == [-np.inf] * len(invalid_points)


def test_simulation_follows_the_chain_and_its_seed():
    emission = pm.Poisson.dist([0.0, 50.0])
    series = HiddenMarkov.dist(STACK, emission, [[1, 0], [0, 1]], [4, 2], size=4000)
    sample = pm.draw(series, random_seed=1, **INTERPRETED)
    assert_array_equal(sample, pm.draw(series, random_seed=1, **INTERPRETED))
    states = (sample > 0).astype(int)
    assert (states[:, [0, 4]] == [0, 1]).all()

    def compute_z_score(t, matrix):
        p = matrix[states[:, t - 1], 1]
        return abs((states[:, t] - p).sum()) / np.sqrt((p * (1 - p)).sum())

    assert max(compute_z_score(t, STACK[t]) for t in (1, 2, 3, 5)) < 4
    assert max(compute_z_score(t, STACK[t - 1]) for t in (1, 2, 3, 5)) > 10
    first, second = pm.draw(series, draws=2, random_seed=1, **INTERPRETED) > 0
    assert (first != second).any()


def test_simulation_needs_a_length():
    with pytest.raises(ValueError, match="needs shape="):
        pm.draw(HiddenMarkov.dist(TRANSITION, build_normal()), **INTERPRETED)


def build_labeled_model():
    with pm.Model(
        coords={"time": range(6), "state": ["low", "high"], "to": ["low", "high"]}
    ) as model:
        transition = pm.Dirichlet("P", np.ones((2, 2)), dims=("state", "to"))
        rate = pm.Gamma("rate", 2, 1, dims="state")
        HiddenMarkov(
            "y",
            transition=transition,
            emission=pm.Poisson.dist(rate),
            lengths=pm.Data("lengths", [2, 4]),
            observed=pm.Data("counts", [0, 1, 5, 7, 0, 2], dims="time"),
            dims="time",
        )
    return model


def test_predictive_sampling_and_log_likelihood_follow_dims_and_new_data():
    options = {"compile_kwargs": INTERPRETED}
    with build_labeled_model():
        idata = pm.sample_prior_predictive(3, random_seed=0, **options)
        assert idata.prior_predictive["y"].dims == ("chain", "draw", "time")
        assert idata.prior_predictive["y"].dtype == np.int64
        idata["posterior"] = idata["prior"]
        counts = np.array([3, 0, 1, 9])
        pm.set_data({"counts": counts, "lengths": [1, 1, 2]}, coords={"time": range(4)})
        predictive = pm.sample_posterior_predictive(
            idata, random_seed=0, progressbar=False, **options
        )
        assert predictive.posterior_predictive["y"].shape == (1, 3, 4)
        pm.compute_log_likelihood(idata, progressbar=False, **options)
    draw = idata.posterior.isel(chain=0, draw=1)
    tables = np.split(stats.poisson.logpmf(counts[:, None], draw["rate"].values), [1, 2])
    expected = [
        compute_exact_log_likelihood(table, transition=draw["P"].values) for table in tables
    ]
    assert_allclose(idata.log_likelihood["y"][0, 1], expected)


def test_stale_lengths_are_an_error():
    model = build_labeled_model()
    pm.set_data({"counts": [1, 2, 3]}, coords={"time": range(3)}, model=model)
    with pytest.raises(ValueError, match="sum to the number of steps"):
        model.compile_logp(**INTERPRETED)(model.initial_point())


def test_the_model_prints_as_text_latex_and_mermaid():
    model = build_labeled_model()
    assert "y ~ HiddenMarkov(P, Poisson(rate), <constant>)" in model.str_repr()
    assert r"\operatorname{HiddenMarkov}" in model.str_repr(formatting="latex")
    assert {"P --> y", "rate --> y"} <= set(pm.model_to_mermaid(model).splitlines())


def test_freezing_dims_and_data_preserves_the_distribution():
    model = build_labeled_model()
    point = model.initial_point()
    frozen = freeze_dims_and_data(model)
    assert_allclose(
        frozen.compile_logp(**INTERPRETED)(point), model.compile_logp(**INTERPRETED)(point)
    )
    assert pm.draw(frozen["y"], **INTERPRETED).shape == (6,)


def test_the_op_returns_its_named_inputs():
    model = build_labeled_model()
    node = model["y"].owner
    inputs = node.op.get_inputs(node)
    assert (inputs.n_states, inputs.transition, inputs.known_states) == (2, model["P"], None)
    assert_array_equal(build_bounds(inputs.lengths, None).eval(**INTERPRETED), [0, 2, 6])


def test_a_declared_batch_of_observed_series_survives_pickling():
    data = np.stack([DATA, DATA[::-1]])
    data[1, 2] = np.nan
    model = build_model(lambda x: {"emission": pm.Normal.dist(x), "observed": data, "size": 2})
    expected = sum(
        compute_exact_log_likelihood(stats.norm.logpdf(series[:, None], [1, 4])) for series in data
    )
    assert_allclose(
        compile_log_density(cloudpickle.loads(cloudpickle.dumps(model)))([1, 4])[0], expected
    )


def test_an_unobserved_series_has_a_support_point():
    with pm.Model() as model:
        HiddenMarkov(
            "y", transition=TRANSITION, emission=build_normal(), initial=[0.1, 0.9], shape=3
        )
    assert_array_equal(model.initial_point()["y"], [4, 4, 4])


def build_poisson():
    return pm.Poisson.dist([1.0, 4.0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"transition": TRANSITION.T}, r"sum of transition\[0\] is 1.1"),
        ({"transition": lambda: pm.Data("P", TRANSITION.T)}, r"sum of transition\[0\] is 1.1"),
        ({"transition": [0.5, 0.5]}, r"shape \(K, K\) or \(T, K, K\)"),
        ({"transition": np.ones((2, 4)) / 4}, "2 rows and 4 columns"),
        ({"transition": STACK}, "transition has 6 steps, but the series has 80"),
        ({"transition": np.eye(3)}, "emission has 2 states .* transition has 3"),
        ({"transition": np.eye(2), "initial": "stationary"}, "irreducible"),
        ({"initial": "steady"}, "initial must be one of 'stationary'"),
        ({"initial": [0.5, 0.6]}, "sum of initial is 1.1"),
        ({"initial": [1, 0, 0]}, r"initial has shape \(3,\)"),
        ({"initial": TRANSITION}, "initial has 2 rows, but there are 1 sequences"),
        ({"lengths": [40, 30]}, "lengths sum to 70, but the data has 80"),
        ({"lengths": [40, 0, 40]}, r"lengths\[1\] is 0"),
        ({"lengths": lambda: pm.Data("n", [90, -10])}, r"lengths\[1\] is -10"),
        ({"emission": lambda: pm.Normal("mu", shape=2)}, "emission is the model's variable 'mu'"),
        ({"emission": lambda: pm.Normal.dist(np.zeros((79, 2)))}, "emission has 79 steps"),
        ({"emission": lambda: pm.Normal.dist(np.zeros((1, 80, 2)))}, "3 batch axes"),
        ({"emission": []}, "empty list"),
        (
            {"emission": lambda: [build_normal(), build_normal()]},
            r"shape \(80,\).* needs \(steps, 2\)",
        ),
        (
            {"emission": lambda: [build_normal()], "observed": TRANSITION},
            r"shape \(2, 2\).* needs \(steps, 1\)",
        ),
        ({"emission": build_poisson, "observed": [1, 2.5]}, r"observed\[1\] is 2.5.* whole number"),
        ({"emission": build_poisson, "observed": [1, -1]}, r"observed\[1\] is -1.0.* 0 or more"),
        ({"emission": build_poisson, "observed": [np.inf]}, r"observed\[0\] is inf"),
        (
            {"emission": lambda: [build_normal(), build_poisson()], "observed": TRANSITION},
            r"observed\[0, 1\] is 0.1",
        ),
        (
            {"emission": lambda: pm.Gamma.dist([1, 2], 1), "observed": [1, 0]},
            r"\[1\] is 0.*positive",
        ),
        ({"observed": []}, "at least one step"),
        ({"observed": Y[:, None]}, r"shape \(80, 1\), but this emission needs \(steps,\)"),
        ({"shape": 70}, r"observed has shape \(80,\), but dims or shape give \(70,\)"),
        ({"missing": [True, False]}, r"missing has shape \(2,\)"),
        ({"missing": np.arange(80)}, r"missing\[2\] is 2"),
        ({"known_states": [0, 1]}, "known_states has 2 steps"),
        ({"known_states": np.arange(80)}, r"known_states\[2\] is 2.*from 0 to 1"),
    ],
)
def test_invalid_argument_error_names_the_argument(change, message):
    with pm.Model():
        arguments = {"transition": TRANSITION, "emission": build_normal, "observed": Y} | change
        arguments = {key: x() if callable(x) else x for key, x in arguments.items()}
        with pytest.raises(ValueError, match=message):
            HiddenMarkov("y", **arguments)


@pytest.mark.parametrize(
    "change", [{"emission": pm.Normal}, {"emission": pt.ones(2)}, {"observed": ["1,5", None]}]
)
def test_wrong_type_error_names_the_argument(change):
    with pm.Model(), pytest.raises(TypeError, match=f"{next(iter(change))} must be"):
        HiddenMarkov(
            "y", **{"transition": TRANSITION, "emission": build_normal(), "observed": Y} | change
        )
