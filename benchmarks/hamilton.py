"""Time Hamilton's switching-mean AR(4) against statsmodels' `MarkovAutoregression`.

Both fit the GNP growth series from statsmodels' tests by maximum likelihood, with default options.
"""

import warnings

import numpy as np
from statsmodels.tsa.regime_switching.markov_autoregression import MarkovAutoregression
from statsmodels.tsa.regime_switching.tests.test_markov_autoregression import rgnp

import bayeshmm as bh
from benchmarks.timing import Row, Task, measure_min_time, print_table, use_one_core

GROWTH = np.array(rgnp)


def fit_bayeshmm() -> bh.Fit:
    family = bh.AR(4, switching="mean", shared=("rho", "sigma"))
    return bh.HMM(2, family, initial="stationary").fit_ml(GROWTH)


def build_statsmodels_model() -> MarkovAutoregression:
    return MarkovAutoregression(GROWTH, k_regimes=2, order=4, switching_ar=False)


def measure_tasks(name: str, task: Task, peer_task: Task) -> Row:
    seconds, peer_seconds = measure_min_time(task, 2), measure_min_time(peer_task, 2)
    return {
        "task": name,
        "bayeshmm, ms": 1e3 * seconds,
        "statsmodels, ms": 1e3 * peer_seconds,
        "speedup": peer_seconds / seconds,
    }


def main() -> None:
    # statsmodels computes standard errors by default, and bayeshmm only in `summary`.
    tasks = {
        "estimates and standard errors": (
            lambda: fit_bayeshmm().summary(),
            lambda: build_statsmodels_model().fit().bse,
        ),
        "estimates only": (fit_bayeshmm, lambda: build_statsmodels_model().fit(return_params=True)),
    }
    with use_one_core(), warnings.catch_warnings(action="ignore", category=bh.FitWarning):
        fit, peer = fit_bayeshmm(), build_statsmodels_model().fit()
        np.testing.assert_allclose(fit.log_likelihood(), peer.llf, rtol=0, atol=1e-5)
        np.testing.assert_allclose(fit.params["rho"], peer.params[-4:], atol=1e-3)
        np.testing.assert_allclose(fit.summary()["se"].filter(like="rho"), peer.bse[-4:], rtol=0.01)
        print(f"log L {peer.llf:.5f}: {fit.search.n_starts} starts, against 1 in statsmodels\n")
        print_table(measure_tasks(name, *pair) for name, pair in tasks.items())


if __name__ == "__main__":
    main()
