"""Identify recessions in US real GDP growth, with a two-state HMM and a sticky prior.

The data is statsmodels' `macrodata`: quarterly, 1959 to 2009, from the US Bureau of Economic
Analysis through FRED, in the public domain.
"""

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from cli import build_parser
from statsmodels.datasets import macrodata

import bayeshmm as bh


def load_gdp_growth() -> pd.Series:
    """Return real GDP growth in percent per quarter."""
    gdp = macrodata.load_pandas().data["realgdp"]
    gdp.index = pd.period_range("1959Q1", periods=len(gdp), freq="Q")
    return (100 * np.log(gdp)).diff().dropna().rename("growth")


def main() -> None:
    options = build_parser(__doc__).parse_args()
    growth = load_gdp_growth()

    # With a separate sigma per state, the states would capture the drop in volatility after 1984.
    hmm = bh.HMM(
        ["recession", "expansion"],
        bh.Normal(shared="sigma"),
        transition=bh.DirichletRows(sticky=8),
        order_by="mu",
    )
    print(hmm.resolve(growth), end="\n\n")

    ml, mode = hmm.fit_ml(growth), hmm.fit_map(growth)
    posterior = hmm.sample(growth, draws=300 if options.quick else 2000, seed=1)

    estimates = bh.compare_estimates(ml, mode, posterior)
    for steps in (1, 4):
        predictive = posterior.predictive_transition(steps).to_series()
        rows = [f"transition[{source}, {target}]" for source, target in predictive.index]
        estimates.loc[rows, f"predictive {steps}-step"] = predictive.to_numpy()
    print(estimates.round(3).to_string(na_rep=""), end="\n\n")
    print(f"Converged: {posterior.converged}\n\nViterbi segments")
    print(posterior.viterbi().segments.drop(columns="sequence").to_string(index=False))

    az.style.use("arviz-variat")
    figure, axes = plt.subplots(2, 1, figsize=(11, 5.5), sharex=True, height_ratios=[2, 1])
    bh.plot_states(posterior, ax=axes)
    axes[0].set(title="US real GDP growth and its decoded regimes", ylabel="% per quarter")
    figure.savefig(options.output / "gdp_regimes.png", dpi=110)
    check = az.plot_ppc_dist(posterior.sample_predictive(seed=1))
    check.get_viz("title", "y").set_text("Growth (black) and its replicates")
    check.get_viz("plot", "y").set_xlabel("% per quarter")
    check.savefig(options.output / "gdp_predictive_check.png", dpi=110)
    print(f"\nFigures are in {options.output}/")


if __name__ == "__main__":
    main()
