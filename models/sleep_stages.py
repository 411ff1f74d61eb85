"""Infer sleep stages from simulated heart rate and movement, with subject random effects.

Transition probabilities depend on the hour, so REM replaces deep sleep during the night. Subjects
differ in their transition probabilities and mean heart rate. The fit also predicts a new subject.
"""

import arviz as az
import numpy as np
import pandas as pd
from cli import build_parser

import bayeshmm as bh

STAGES = ["deep", "light", "REM"]
# Deep sleep and REM are reached only through light sleep.
ALLOWED = [[1, 1, 0], [1, 1, 1], [0, 1, 1]]
TRUTH = {
    # (from, to, term): the intercept and hourly slope of the log odds against a self-transition.
    "transition_coef": [
        [[0, 0], [-2.8, 0.25], [0, 0]],
        [[-1.2, -0.35], [0, 0], [-3.5, 0.3]],
        [[0, 0], [-1.2, -0.15], [0, 0]],
    ],
    "transition_subject_sd": 0.5,
    "pulse_mu_coef": [[52], [59], [67]],
    "pulse_mu_subject_sd": 1.5,
    "pulse_sigma": [2.5, 3.0, 4.0],
    "movements_mu": [0.2, 2.5, 0.6],
}


def build_covariates(subjects: list[str], n_epochs: int) -> pd.DataFrame:
    """Return the covariates of one eight-hour night for each subject."""
    hours = np.arange(n_epochs) * 8 / n_epochs
    return pd.DataFrame(
        {"subject": np.repeat(subjects, n_epochs), "hour": np.tile(hours, len(subjects))}
    )


def main() -> None:
    options = build_parser(__doc__).parse_args()
    n_subjects, n_epochs, draws = (4, 48, 100) if options.quick else (16, 96, 1000)
    hmm = bh.HMM(
        STAGES,
        {"pulse": bh.Normal(mu="1 + (1 | subject)"), "movements": bh.Poisson()},
        transition=bh.LogitRows("hour + (1 | subject)", allowed=ALLOWED),
        initial=[0, 1, 0],
        order_by="pulse_mu",
        by="subject",
    )
    truth = hmm.with_parameters(**TRUTH)
    data = build_covariates([f"s{number + 1:02}" for number in range(n_subjects)], n_epochs)
    simulated = truth.simulate(covariates=data, seed=1)
    data = data.assign(pulse=simulated["pulse"].values, movements=simulated["movements"].values)
    print(hmm.resolve(data), end="\n\n")

    fit = hmm.sample(data, draws=draws, tune=draws, chains=2 if options.quick else 4, seed=1)
    table = bh.compare_estimates(fit, truth=truth).dropna()
    print(table.round(2).to_string(), end="\n\n")
    accuracy = float((fit.viterbi().states == simulated["states"]).mean())
    print(f"Converged: {fit.converged}\nDecoding accuracy: {accuracy:.1%}")

    for subject in ("s01", "a new subject"):
        night = fit.simulate(covariates=build_covariates([subject], n_epochs), draws=1000, seed=1)
        hours = 8 * (night["states"] == "deep").mean("time")
        low, median, high = hours.quantile([0.055, 0.5, 0.945]).values
        print(f"Deep sleep in another night of {subject}: {median:.1f} h ({low:.1f} to {high:.1f})")

    az.style.use("arviz-variat")
    figures = {
        "sleep_by_hour": bh.plot_transition_curves(fit, "hour"),
        "sleep_by_subject": bh.plot_transition_curves(fit, "subject"),
        "sleep_hypnogram": bh.plot_states(fit, data[data["subject"] == "s01"]),
    }
    for name, axes in figures.items():
        axes[0].figure.savefig(options.output / f"{name}.png", dpi=110)
    print(f"\nFigures are in {options.output}/")


if __name__ == "__main__":
    main()
