"""Segment DNA into CpG islands and background. The DNA is simulated, or read from a file.

The dinucleotide CG is frequent in islands and rare elsewhere, so each observation is a pair of
bases. The pairs do not overlap, which keeps them conditionally independent given the state.
"""

from itertools import product
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from cli import build_parser

import bayeshmm as bh

PAIRS = ["".join(pair) for pair in product("ACGT", repeat=2)]
# The IUPAC codes for ambiguous bases.
AMBIGUOUS_BASES = "NRYSWKMBDHV"
HMM = bh.HMM(2, bh.Categorical(symbols=PAIRS), transition=bh.DirichletRows(sticky=200))


def compute_pair_probabilities(gc_fraction: float, cg_ratio: float) -> np.ndarray:
    """Return the probabilities of independent bases, with that of CG scaled by `cg_ratio`."""
    bases = np.array([1 - gc_fraction, gc_fraction, gc_fraction, 1 - gc_fraction]) / 2
    weights = np.outer(bases, bases).ravel()
    weights[PAIRS.index("CG")] *= cg_ratio
    return weights / weights.sum()


def simulate_dna(n_pairs: int) -> tuple[str, np.ndarray]:
    """Return simulated DNA, and whether each pair is in an island."""
    truth = HMM.with_parameters(
        transition=[[0.9997, 0.0003], [0.002, 0.998]],
        p=[compute_pair_probabilities(0.41, 0.2), compute_pair_probabilities(0.65, 0.85)],
    )
    simulation = truth.simulate(n_pairs, seed=0)
    return "".join(simulation["y"].to_numpy()), simulation["states"].to_numpy() == 1


def read_records(path: Path) -> list[str]:
    """Return each record's bases in upper case, because FASTA marks repeats by lower case."""
    text = path.read_text()
    records = [r.partition("\n")[2] for r in text.split(">")[1:]] if ">" in text else [text]
    return ["".join(record.upper().split()) for record in records]


def split_into_pairs(dna: str) -> pd.Series:
    """Return the pairs, indexed by 1-based position. A pair with an ambiguous base is missing."""
    pairs = pd.Series([dna[i : i + 2] for i in range(0, len(dna) - 1, 2)], range(1, len(dna), 2))
    return pairs.mask(pairs.str.contains(f"[{AMBIGUOUS_BASES}]"))


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="a FASTA or plain text file")
    options = parser.parse_args()
    if options.file:
        records, in_island = read_records(options.file), None
    else:
        dna, in_island = simulate_dna(10_000 if options.quick else 50_000)
        records = [dna]

    fit = HMM.fit_map([split_into_pairs(record) for record in records])
    island = int(fit.params["p"].sel(symbol="CG").argmax("state"))
    fit = fit.rename_states({island: "island", 1 - island: "background"})
    print("Probability of each pair\n", fit.params["p"].to_pandas().round(3).to_string())

    path = fit.viterbi()
    islands = path.segments.query("state == 'island'")
    islands = islands.assign(end=islands["end"] + 1, length=2 * islands["length"])
    print("\nIslands, in bases\n", islands.drop(columns="state").to_string(index=False))
    if in_island is not None:
        accuracy = np.mean((path.states.to_numpy() == "island") == in_island)
        print(f"\nDecoding accuracy: {accuracy:.1%}")

    probability = fit.state_probabilities().sel(state="island")
    probability = probability[probability["sequence"] == 0]
    cg_rate = (split_into_pairs(records[0]) == "CG").rolling(200, center=True).mean()
    figure, axes = plt.subplots(2, 1, figsize=(11, 4.5), sharex=True, layout="constrained")
    axes[0].plot(cg_rate, linewidth=0.8)
    axes[0].set(ylabel="fraction of CG in 200 pairs", title="CpG islands in the first record")
    axes[1].fill_between(probability["time"], probability, color="C1")
    axes[1].set(ylabel="p(island)", xlabel="base")
    figure.savefig(options.output / "cpg_islands.png", dpi=110)


if __name__ == "__main__":
    main()
