"""Measure how often the class of a Markov chain is identified from one incomplete sequence.

Each trial draws a transition matrix uniformly from one of six classes on five states, simulates it,
and removes steps at random. A class is scored either by its maximum-entropy member (uniform rows or
maximal entropy rate), or by the marginal likelihood over all its members.
"""

from itertools import product

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from cli import build_parser

import bayeshmm as bh
from bayeshmm import patterns

N_STATES = 5
CLASSES = {
    "positive": patterns.positive(N_STATES),
    "Hessenberg": patterns.hessenberg(N_STATES),
    "banded": patterns.banded(N_STATES),
    "triangular": patterns.triangular(N_STATES),
    "blocks": patterns.blocks([2, 3]),
    "cyclic": patterns.cyclic([2, 1, 2]),
}
METHODS = {
    "uniform rows": {name: patterns.max_entropy(mask) for name, mask in CLASSES.items()},
    "maximal rate": {name: patterns.max_entropy(mask, "rate") for name, mask in CLASSES.items()},
    "evidence": CLASSES,
}
MISSING_FRACTIONS = (0.0, 0.25, 0.5)


def run_trials(lengths: list[int], n_repeats: int, rng: np.random.Generator) -> pd.DataFrame:
    """Return one row per sequence and method. Tied top classes divide the score equally."""
    rows = []
    for (truth, pattern), _ in product(CLASSES.items(), range(n_repeats)):
        weights = rng.standard_exponential(pattern.shape) * pattern
        matrix = weights / weights.sum(axis=1, keepdims=True)
        chain = bh.MarkovChain().with_parameters(transition=matrix)
        path = chain.simulate(max(lengths), seed=rng)["states"].to_numpy()
        uniforms = rng.random(len(path))
        for length, missing, method in product(lengths, MISSING_FRACTIONS, METHODS):
            data = np.where(uniforms < missing, np.nan, path)[:length]
            table = bh.identify(data, METHODS[method], states=N_STATES, draws=400, seed=rng)
            top_classes = table.index[np.isclose(table["probability"], table["probability"].max())]
            rows.append((truth, length, missing, method, (truth in top_classes) / len(top_classes)))
    return pd.DataFrame(rows, columns=["class", "length", "missing", "method", "correct"])


def main() -> None:
    options = build_parser(__doc__).parse_args()
    lengths, n_repeats = ([10, 100, 1000], 2) if options.quick else ([10, 30, 100, 300, 1000], 40)
    results = run_trials(lengths, n_repeats, np.random.default_rng(0))
    by_setting = results.groupby(["missing", "method", "length"], sort=False)["correct"]
    accuracies, errors = by_setting.mean(), by_setting.sem()
    print(f"Identification accuracy over {n_repeats * len(CLASSES)} sequences")
    print(accuracies.unstack("length", sort=False).round(2).to_string())
    print(f"Standard errors are at most {errors.max():.2f}.")
    longest = results[results["length"] == max(lengths)]
    print(f"\nBy true class, at length {max(lengths)}, over all missing fractions")
    print(longest.pivot_table("correct", "class", "method", sort=False).round(2).to_string())

    figure, axes = plt.subplots(1, 3, figsize=(11, 3.6), sharey=True, layout="constrained")
    for ax, missing in zip(axes, MISSING_FRACTIONS, strict=True):
        # The horizontal offset keeps equal values from overlapping.
        for method, marker, shift in zip(METHODS, "os^", (0.87, 1, 1.15), strict=True):
            accuracy, error = (
                column.sort_index()[missing][method] for column in (accuracies, errors)
            )
            x = shift * np.array(lengths)
            ax.errorbar(x, accuracy, error, marker=marker, capsize=2, label=method)
        ax.axhline(1 / len(CLASSES), color="gray", linestyle=":", label="chance")
        ax.set(xscale="log", xlabel="length", ylim=(0, 1.03), title=f"{missing:.0%} missing")
        ax.set_xticks(lengths, lengths)
        ax.minorticks_off()
    axes[0].set(ylabel="accuracy (± 1 se)")
    axes[0].legend(loc="center right", frameon=False)
    figure.savefig(options.output / "identify_chain.png", dpi=110)


if __name__ == "__main__":
    main()
