"""Infer which appliances are on from one power meter, with a factorial HMM on simulated data.

Each appliance is an independent binary chain, and the meter reads the sum of their loads. The model
specifies only their number, and assigns the names in ascending order of load.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from cli import build_parser

import bayeshmm as bh

# The load in watts, and the mean dwell times in minutes.
APPLIANCES = pd.DataFrame(
    [[90, 25, 15], [210, 120, 60], [650, 150, 30], [1100, 90, 6], [2000, 100, 4]],
    index=["fridge", "television", "washer", "microwave", "kettle"],
    columns=["watts", "off", "on"],
)


def main() -> None:
    options = build_parser(__doc__).parse_args()
    appliances = APPLIANCES.iloc[::2] if options.quick else APPLIANCES
    hmm = bh.HMM(
        ["off", "on"], bh.Normal(), transition=bh.Factorial(appliances.index), order_by="effect"
    )
    print(hmm, end="\n\n")

    p_on, p_off = 1 / appliances["off"], 1 / appliances["on"]
    matrices = np.transpose([[1 - p_on, p_on], [p_off, 1 - p_off]], (2, 0, 1))
    truth = hmm.with_parameters(mu=60, sigma=20, effect=appliances["watts"], transition=matrices)
    simulated = truth.simulate((1 if options.quick else 3) * 24 * 60, seed=1)
    minutes = pd.date_range("2024-03-04", periods=simulated.sizes["time"], freq="min")
    meter = pd.Series(simulated["y"].to_numpy(), minutes, name="watts")

    posterior = hmm.sample(meter, method="gibbs", draws=500, tune=100, seed=1)
    load = posterior.params["effect"].sel(level="on", drop=True)
    on_probability = posterior.state_probabilities().sel(state="on", drop=True)
    dwell_times = posterior.dwell_times().median(["chain", "draw"]).sel(state="on")
    is_correct = posterior.viterbi().states.to_numpy() == simulated["states"].to_numpy()
    true_minutes_on = (simulated["states"] == "on").sum("time").to_numpy()
    table = {
        "watts": load,
        "true watts": appliances["watts"],
        "minutes on": dwell_times,
        "true minutes on": appliances["on"],
        "kWh": on_probability.sum("time") * load / 60_000,
        "true kWh": true_minutes_on * appliances["watts"] / 60_000,
        "accuracy": is_correct.mean(axis=0),
    }
    columns = {name: np.asarray(values) for name, values in table.items()}
    print(pd.DataFrame(columns, appliances.index).round(3).to_string())
    print(f"\nConverged: {posterior.converged}")

    bh.plot_states(posterior, steps=slice(12 * 60))
    plt.savefig(options.output / "appliances.png", dpi=120)


if __name__ == "__main__":
    main()
