"""Fit Hamilton's business-cycle model: an AR(4) whose mean switches with the regime.

By default the data is US real GDP growth from statsmodels' `macrodata` (quarterly, from the US
Bureau of Economic Analysis through FRED, in the public domain). `--data` names a CSV file instead,
whose first column is the quarter, such as 1951Q2, and whose `growth` column is in percent.
"""

import matplotlib.pyplot as plt
import pandas as pd
import pymc as pm
from cli import build_parser
from gdp_regimes import load_gdp_growth

import bayeshmm as bh


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--data", help="a CSV file of quarters and their growth")
    options = parser.parse_args()
    if options.data is None:
        growth = load_gdp_growth()
    else:
        growth = pd.read_csv(options.data, index_col=0)["growth"]
        growth.index = pd.PeriodIndex(growth.index, freq="Q")

    # Without the sticky prior, one state could fit isolated outliers. Without the prior on the
    # means, the states could be ordinary growth and a rare boom.
    means = pm.Normal.dist([-0.5, 1.0], 0.4)
    hmm = bh.HMM(
        ["recession", "expansion"],
        bh.AR(4, mu=means, switching="mean", shared=("rho", "sigma")),
        transition=bh.DirichletRows(sticky=8),
        initial="stationary",
        order_by="mu",
    )
    print(hmm.resolve(growth), end="\n\n")

    ml = hmm.fit_ml(growth)
    posterior = hmm.sample(growth, method="gibbs", draws=300 if options.quick else 5000, seed=1)
    print(bh.compare_estimates(ml, posterior).round(3).to_string(), end="\n\n")
    print(f"Maximum log-likelihood: {ml.log_likelihood():.5f}")
    print(f"Posterior converged: {posterior.converged}\n\nMedian dwell time, in quarters")
    print(posterior.dwell_times().median(("chain", "draw")).to_series().round(1).to_string())
    print(f"\n{posterior.forecast(steps=8, seed=1).summary().round(2).to_string()}")

    figure, axes = plt.subplots(
        3, 1, figsize=(11, 8), height_ratios=[2, 1, 2], layout="constrained"
    )
    bh.plot_states(posterior, ax=axes[:2])
    axes[0].set(title="Growth and its decoded regimes", ylabel="% per quarter")
    bh.plot_forecast(posterior, steps=8, seed=1, ax=axes[2])
    axes[2].set(title="The last ten years, and a forecast", ylabel="% per quarter")
    figure.savefig(options.output / "hamilton.png", dpi=110)
    print(f"\nThe figure is in {options.output}/")


if __name__ == "__main__":
    main()
