"""Decode states that differ only slightly in variance, in a simulated lie detector.

Hand tremor is white noise with standard deviation 1 when truthful and 1.1 when lying, so only long
segments distinguish the states. Each interview is decoded with the true parameters, a supervised
fit to another interview, and an unsupervised fit, both complete and with 10% of its steps missing.
"""

import warnings

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from cli import build_parser

import bayeshmm as bh

N_STEPS, P_SWITCH = 10_000, 1 / 2500
HMM = bh.HMM(["truthful", "lying"], bh.Normal(mu=0), order_by="sigma")
TRUTH = HMM.with_parameters(
    transition=[[1 - P_SWITCH, P_SWITCH], [P_SWITCH, 1 - P_SWITCH]], sigma=[1.0, 1.1]
)


def compute_error_rates(fit: bh.Fit, tremor: np.ndarray, states: np.ndarray) -> dict[str, float]:
    """Return the percentage of misclassified steps for each decoder."""
    viterbi = fit.viterbi(tremor).states.to_numpy()
    marginal = fit.state_probabilities(tremor).idxmax("state").to_numpy()
    return {
        "Viterbi": 100 * np.mean(viterbi != states),
        "marginal": 100 * np.mean(marginal != states),
    }


def simulate_interview(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    simulated = TRUTH.simulate(N_STEPS, seed=rng)
    return simulated["y"].to_numpy(), simulated["states"].to_numpy()


def run_trial(rng: np.random.Generator) -> dict[tuple[str, str], dict[str, float]]:
    (tremor, states), (training, labels) = simulate_interview(rng), simulate_interview(rng)
    supervised = HMM.fit_map(training, known_states=labels)
    incomplete = np.where(rng.random(N_STEPS) < 0.1, np.nan, tremor)
    results = {}
    for missing, data in {"0%": tremor, "10%": incomplete}.items():
        fits = {"true": TRUTH, "supervised": supervised, "unsupervised": HMM.fit_map(data)}
        results |= {
            (missing, name): compute_error_rates(fit, data, states) for name, fit in fits.items()
        }
    return results


def main() -> None:
    options = build_parser(__doc__).parse_args()
    rng = np.random.default_rng(0)
    # Some interviews never switch, which leaves a state empty. They are still scored.
    warnings.simplefilter("ignore", bh.FitWarning)
    trials = pd.concat(pd.DataFrame(run_trial(rng)).T for _ in range(5 if options.quick else 200))
    table = trials.rename_axis(["missing", "parameters"]).groupby(level=[0, 1], sort=False)
    print("Decoding error rate, %")
    print(table.agg(["mean", "std", "median"]).round(1))

    error_rates = pd.DataFrame(
        compute_error_rates(TRUTH, *simulate_interview(rng))
        for _ in range(50 if options.quick else 5000)
    )
    print(f"\nWith the true parameters, over {len(error_rates)} interviews")
    print(error_rates.agg(["mean", "std"]).round(1))

    tremor, states = simulate_interview(np.random.default_rng(3))
    figure, axes = plt.subplots(
        3, 1, figsize=(11, 6), sharex=True, height_ratios=[3, 2, 1], layout="constrained"
    )
    bh.plot_states(HMM.fit_map(tremor), ax=axes[:2])
    axes[0].set(title="One interview, decoded by an unsupervised fit", ylabel="tremor")
    axes[1].set_xlabel("")
    axes[2].spines[["top", "right"]].set_visible(False)
    axes[2].step(np.arange(N_STEPS), states == "lying", color="black")
    axes[2].set(yticks=[0, 1], yticklabels=HMM.states, ylabel="truth", xlabel="step")
    figure.savefig(options.output / "lie_detector.png", dpi=110)


if __name__ == "__main__":
    main()
