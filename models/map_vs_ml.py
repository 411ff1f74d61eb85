"""Compare ML, MAP and the posterior mean as estimates of a transition matrix.

True matrices have Dirichlet rows with concentration 2, plus 6 on the diagonal, which matches none
of the fitted priors. Emissions are Normal with known means 0, 2 and 4 and standard deviation 1, so
only the transitions are estimated.
"""

import warnings
from collections.abc import Iterator

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from cli import build_parser

import bayeshmm as bh

N_STATES, N_HELD_OUT, INTERVAL = 3, 500, 0.9
EMISSION = bh.Normal(mu=[0, 2, 4], sigma=1)
CONCENTRATIONS = (1.1, 2.0, 5.0)
MEASURES = {
    "error": "root mean squared error",
    "loss": "median held-out log score deficit, nats per step",
    "coverage": f"coverage of {INTERVAL:.0%} intervals",
}


def fit_estimators(y: np.ndarray, rng: np.random.Generator) -> Iterator[tuple[str, float, bh.Fit]]:
    # With known emissions, local optima are rare, so two starts suffice.
    yield "ML", np.nan, bh.HMM(N_STATES, EMISSION).fit_ml(y, n_starts=2)
    for concentration in CONCENTRATIONS:
        hmm = bh.HMM(N_STATES, EMISSION, transition=bh.DirichletRows(concentration))
        mode = hmm.fit_map(y, n_starts=2)
        yield "MAP", concentration, mode
        settings = {"draws": 150, "tune": 30, "seed": rng, "progressbar": False}
        yield "posterior", concentration, hmm.sample(y, method="gibbs", start_from=mode, **settings)


def run_trial(length: int, rng: np.random.Generator) -> Iterator[dict[str, object]]:
    matrix = np.array([rng.dirichlet(2 + 6 * row) for row in np.eye(N_STATES)])
    truth = bh.HMM(N_STATES, EMISSION).with_parameters(transition=matrix)
    y, held_out = (truth.simulate(n, seed=rng)["y"].to_numpy() for n in (length, N_HELD_OUT))
    for name, concentration, fit in fit_estimators(y, rng):
        summary = fit.summary(interval=INTERVAL)
        # An estimate on the boundary has no interval, so it counts as not covered.
        covered = (summary["lower"] <= matrix.ravel()) & (matrix.ravel() <= summary["upper"])
        yield {
            "length": length,
            "estimate": name,
            "concentration": concentration,
            "error": np.mean((fit.params["transition"].to_numpy() - matrix) ** 2),
            "loss": (truth.log_score(held_out) - fit.log_score(held_out)) / N_HELD_OUT,
            "coverage": covered.mean(),
        }


def plot_measures(table: pd.DataFrame) -> plt.Figure:
    figure, axes = plt.subplots(1, 3, figsize=(16, 4.5), layout="constrained")
    # The deficit can be negative by chance, which a log scale cannot show.
    axes[1].set_yscale("symlog", linthresh=0.001)
    lengths = table.index.unique("length")
    styles = {"ML": "-", "MAP": "--", "posterior": "-"}
    for (name, concentration), rows in table.groupby(level=[1, 2], dropna=False):
        label = name if name == "ML" else f"{name}, concentration {concentration:g}"
        color = "black" if name == "ML" else f"C{CONCENTRATIONS.index(concentration)}"
        for ax, measure in zip(axes, MEASURES, strict=True):
            ax.plot(lengths, rows[measure], styles[name], marker=".", color=color, label=label)
    for ax, title in zip(axes, MEASURES.values(), strict=True):
        ax.set(xscale="log", xlabel="series length", title=title)
        ax.set_xticks(lengths, lengths)
        ax.minorticks_off()
    axes[0].set_ylim(bottom=0)
    axes[2].axhline(INTERVAL, color="gray", linewidth=0.8)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right upper", frameon=False)
    return figure


def main() -> None:
    options = build_parser(__doc__).parse_args()
    lengths, n_repeats = ((20, 200), 4) if options.quick else ((20, 50, 200, 500, 2000), 100)
    rng = np.random.default_rng(0)
    # Unobserved transitions and a low ESS are expected with these short series and chains.
    warnings.simplefilter("ignore", bh.FitWarning)
    rows = [row for length in lengths for _ in range(n_repeats) for row in run_trial(length, rng)]
    groups = pd.DataFrame(rows).groupby(["length", "estimate", "concentration"], dropna=False)
    table = groups.agg({"error": "mean", "loss": "median", "coverage": "mean"})
    table["error"] **= 0.5
    print("\n".join(f"{name}: {meaning}" for name, meaning in MEASURES.items()))
    print(table.round(4).to_string())
    plot_measures(table).savefig(options.output / "map_vs_ml.png", dpi=100)


if __name__ == "__main__":
    main()
