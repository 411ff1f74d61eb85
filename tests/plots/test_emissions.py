import numpy as np
import pandas as pd
from numpy.testing import assert_allclose
from scipy import stats

import bayeshmm as bh
from tests.plots.artists import get_bar_heights, get_rendered_strings

TRANSITION = [[0.9, 0.1], [0.2, 0.8]]


def assert_curves(ax, densities, occupancy, atol):
    for line, density, weight in zip(ax.lines[:2], densities, occupancy, strict=True):
        x, height = line.get_data()
        assert_allclose(height, weight * density(x), atol=atol)


def test_densities_are_weighted_by_occupancy(known_fit, y):
    ax = bh.plot_emissions(known_fit, y)
    densities = [stats.norm(0, 1).pdf, stats.norm(3, 0.7).pdf]
    assert_curves(ax, densities, known_fit.state_probabilities(y).mean("time").values, 1e-4)
    heights, edges, _ = ax.patches[0].get_data()
    assert_allclose(heights, np.histogram(y, edges, density=True)[0])
    assert_allclose(ax.lines[2].get_ydata(), ax.lines[0].get_ydata() + ax.lines[1].get_ydata())


def test_each_column_shows_its_distribution(mixed_fit, frame):
    symbols, numbers, counts = bh.plot_emissions(mixed_fit)
    params, probabilities = mixed_fit.params, mixed_fit.state_probabilities().to_numpy()
    assert_curves(
        counts,
        [stats.poisson(mu).pmf for mu in params["_n_mu"].values],
        probabilities.mean(0),
        1e-12,
    )
    name = r"$\nonsense$"
    densities = [
        stats.norm(*p).pdf
        for p in zip(params[f"{name}_mu"].values, params[f"{name}_sigma"].values, strict=True)
    ]
    assert_curves(numbers, densities, probabilities[frame[name].notna()].mean(0), 1e-4)
    assert_allclose(
        get_bar_heights(symbols), params["time_p"].values * probabilities.mean(0)[:, None]
    )
    assert get_rendered_strings([symbols.xaxis.label, numbers.xaxis.label]) == ["time", name]


def test_multivariate_emission_shows_its_marginals():
    mu, cov = np.array([[0, 5], [3, -2]]), [[1, 1], [1, 4]]
    fit = bh.HMM(2, bh.MvNormal()).with_parameters(transition=TRANSITION, mu=mu, cov=cov)
    y = fit.simulate(200, seed=0)["y"].to_numpy()
    occupancy = fit.state_probabilities(y).mean("time").values
    for ax, means, sd in zip(bh.plot_emissions(fit, y), mu.T, [1, 2], strict=True):
        assert_curves(ax, [stats.norm(mean, sd).pdf for mean in means], occupancy, 1e-4)


def test_time_varying_distribution_is_averaged_over_steps():
    rng, p = np.random.default_rng(0), np.array([0.2, 0.7])
    trials = rng.integers(5, 20, 300)
    data = pd.DataFrame({"n": trials, "hits": rng.binomial(trials, np.repeat(p, 150))})
    fit = bh.HMM(2, bh.Binomial(n="n")).with_parameters(transition=TRANSITION, p=p)
    ax, probabilities = bh.plot_emissions(fit, data), fit.state_probabilities(data).to_numpy()
    for k in (0, 1):
        x, height = ax.lines[k].get_data()
        exact = stats.binom.pmf(x[:, None], trials, p[k]) @ probabilities[:, k] / 300
        # A fraction of 200,000 simulated values has a standard error under 0.0008 here.
        assert_allclose(height, exact, atol=0.003)
        assert not np.allclose(
            height, stats.binom.pmf(x, 12, p[k]) * probabilities[:, k].mean(), atol=0.003
        )
    assert ax.get_xlabel() == "hits"


def test_extreme_outlier_is_excluded_and_counted(known_fit):
    y = np.append(known_fit.simulate(500, seed=0)["y"], 1e4)
    ax = bh.plot_emissions(known_fit, y)
    assert ax.get_xlim()[1] < 20
    assert ax.get_title("right") == "1 outside the axis range"
