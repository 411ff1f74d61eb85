"""Test whether one series leads another, with a coupled HMM on simulated river levels and calls.

Each series has its own binary state. In the simulation, the state of the calls depends on that of
the river, but not the reverse. The fitted model allows dependence in both directions.
"""

import matplotlib.pyplot as plt
import numpy as np
from cli import build_parser

import bayeshmm as bh

# P(next state is high), indexed by process, the river's state and the calls' state.
P_HIGH = np.array([[[0.04, 0.04], [0.88, 0.88]], [[0.02, 0.55], [0.45, 0.95]]])


def main() -> None:
    options = build_parser(__doc__).parse_args()
    families = {"river": bh.Normal(), "calls": bh.Poisson()}
    hmm = bh.HMM(["low", "high"], families, transition=bh.Coupled(), order_by="mu")
    print(hmm, end="\n\n")

    truth = hmm.with_parameters(
        transition=np.stack([1 - P_HIGH, P_HIGH], axis=-1),
        river_mu=[1.2, 2.6],
        river_sigma=[0.3, 0.5],
        calls_mu=[2, 9],
    )
    days = truth.simulate(600 if options.quick else 3000, seed=1)
    data = days[["river", "calls"]].to_dataframe()[["river", "calls"]]

    posterior = hmm.sample(data, method="gibbs", seed=1)
    p_high = posterior.idata.posterior["transition"].sel(to_state="high", drop=True)
    table = p_high.mean(["chain", "draw"]).to_dataframe("P(high next)").assign(truth=P_HIGH.ravel())
    print(table.round(3).to_string(), end="\n\n")
    for target, source in (("calls", "river"), ("river", "calls")):
        rows = p_high.sel({"process": target, f"from_{target}": "low"})
        effect = rows.diff(f"from_{source}").to_numpy()
        low, high = np.quantile(effect, [0.025, 0.975])
        print(f"Effect of high {source} on P({target} low to high): {low:.2f} to {high:.2f}")

    separate_fits = [bh.HMM(2, family).fit_ml(data[name]) for name, family in families.items()]
    separate_aic = sum(fit.aic for fit in separate_fits)
    print(f"\nAIC: coupled {hmm.fit_ml(data).aic:.0f}, two separate HMMs {separate_aic:.0f}")
    print(f"Converged: {posterior.converged}")

    bh.plot_forecast(posterior, steps=20, history=150)
    plt.savefig(options.output / "coupled_series.png", dpi=120)


if __name__ == "__main__":
    main()
