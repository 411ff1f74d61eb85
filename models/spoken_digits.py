"""Classify digits with one left-to-right HMM each: generative, discriminative and hybrid.

With --features, the data is a .npz file of speech: `X` (all steps, cepstra; log energy first), and
for each utterance `lengths`, `digit`, `speaker` and `is_test`. Otherwise it is scikit-learn's 8 x 8
handwritten digits (E. Alpaydin and C. Kaynak 1998, UCI Machine Learning Repository), each read
from left to right as a sequence of eight columns.
"""

import argparse
import warnings
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from cli import build_parser
from scipy.ndimage import correlate1d
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import ConfusionMatrixDisplay
from sklearn.neural_network import MLPClassifier

import bayeshmm as bh

KINDS = ("generative", "discriminative", "hybrid")
# A step is silent if its log energy is this far below the maximum.
SILENCE_THRESHOLD = 7.0
# Trimming keeps this many silent steps at each end, and is skipped if too few steps would remain.
MARGIN, MIN_STEPS = 2, 12


def load_handwriting() -> pd.DataFrame:
    digits = load_digits()
    table = pd.DataFrame({"steps": list(digits.images.transpose(0, 2, 1)), "digit": digits.target})
    return table.assign(is_test=table.index >= 1200)


def load_speech(path: Path) -> pd.DataFrame:
    with np.load(path) as file:
        table = pd.DataFrame({name: file[name] for name in ("digit", "speaker", "is_test")})
        return table.assign(steps=np.split(file["X"].astype(float), file["lengths"].cumsum()[:-1]))


def preprocess_utterance(cepstra: np.ndarray) -> np.ndarray:
    """Normalize the energy of an utterance, append deltas and delta-deltas, and trim silence."""
    x = cepstra - np.eye(cepstra.shape[1])[0] * cepstra[:, 0].max()
    orders = [x]
    for _ in range(2):
        orders.append(correlate1d(orders[-1], np.arange(-2, 3) / 10, axis=0, mode="nearest"))
    audible = np.flatnonzero(x[:, 0] > -SILENCE_THRESHOLD)
    features = np.hstack(orders)
    word = features[max(audible[0] - MARGIN, 0) : audible[-1] + MARGIN + 1]
    word = word if len(word) >= MIN_STEPS else features
    # The mean of a single word reflects the word as well as the speaker, so only half is removed.
    word[:, 1 : x.shape[1]] -= word[:, 1 : x.shape[1]].mean(axis=0) / 2
    return word


def standardize_by_speaker(table: pd.DataFrame) -> pd.Series:
    """Standardize each speaker's features by the moments of their unlabeled training data."""
    samples = table[~table["is_test"]].groupby("speaker")["steps"]
    speaker_features = {speaker: np.concatenate(list(steps)) for speaker, steps in samples}
    scales = {speaker: (x.mean(axis=0), x.std(axis=0)) for speaker, x in speaker_features.items()}
    pairs = zip(table["steps"], map(scales.get, table["speaker"]), strict=True)
    return pd.Series([(x - mean) / sd for x, (mean, sd) in pairs])


def build_classifier(kind: str, states: int, components: int = 1, epochs: int = 8) -> bh.Classifier:
    density = bh.MvNormal(covariance="diagonal")
    hmm = bh.HMM(
        states,
        density if components == 1 else bh.Mixture(density, components),
        transition=bh.DirichletRows(allowed="left-to-right"),
    )
    refinements = {
        "discriminative": bh.MMI(max_iter=10),
        "hybrid": bh.Hybrid(MLPClassifier(128, alpha=0.05, max_iter=epochs), context=2),
    }
    return bh.Classifier(
        hmm, end_in_last_state=True, refinement=refinements.get(kind), options={"tol": 0.01}
    )


def predict_held_out(
    model: bh.Classifier, table: pd.DataFrame, leave_out_speakers: bool
) -> pd.DataFrame:
    """Return predictions for the test set, or for all utterances of each held-out speaker."""
    training = ~table["is_test"]
    folds = [(training, ~training)]
    if leave_out_speakers:
        speaker_masks = (table["speaker"] == speaker for speaker in table["speaker"].unique())
        folds = [(training & ~mask, mask) for mask in speaker_masks]
    parts = []
    for is_training, is_held_out in folds:
        model.fit(table["steps"][is_training], table["digit"][is_training])
        parts.append(
            table[is_held_out].assign(predicted=model.predict(table["steps"][is_held_out]))
        )
    return pd.concat(parts).eval("correct = digit == predicted")


def parse_options() -> argparse.Namespace:
    parser = build_parser(__doc__)
    parser.add_argument("--features", type=Path, help="a .npz file of speech features")
    parser.add_argument("--states", type=int, help="8 for speech and 4 for handwriting by default")
    parser.add_argument("--components", type=int, default=1, help="Gaussians in each state")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--raw", action="store_true", help="skip preprocessing")
    parser.add_argument("--leave-out-speakers", action="store_true", help="hold out each speaker")
    parser.add_argument(
        "--standardize-speakers",
        "--standardise-speakers",
        action="store_true",
        help="standardize the features of each speaker",
    )
    options = parser.parse_args()
    if not options.features and (options.leave_out_speakers or options.standardize_speakers):
        parser.error("the speaker options require --features")
    return options


def main() -> None:
    options = parse_options()
    warnings.simplefilter("ignore", ConvergenceWarning)  # the network is stopped early by design
    table, states, epochs = load_handwriting(), 4, 60
    if options.features:
        table, states, epochs = load_speech(options.features), 8, 8
        if not options.raw:
            table["steps"] = table["steps"].map(preprocess_utterance)
        if options.standardize_speakers:
            table["steps"] = standardize_by_speaker(table)
    if options.quick:
        table = table.sample(frac=0.3, random_state=0)

    n_kinds = len(options.kinds)
    figure, axes = plt.subplots(
        1, n_kinds, figsize=(4.6 * n_kinds, 5), layout="constrained", squeeze=False
    )
    for kind, ax in zip(options.kinds, axes[0], strict=True):
        model = build_classifier(kind, options.states or states, options.components, epochs)
        predictions = predict_held_out(model, table, options.leave_out_speakers)
        correct = predictions["correct"]
        title = f"{kind}: {correct.sum()} of {len(correct)} ({correct.mean():.1%})"
        print(title)
        if options.leave_out_speakers:
            test_correct = correct[predictions["is_test"]]
            print(f"in the test set: {test_correct.sum()} of {len(test_correct)}")
            print(correct.groupby(predictions["speaker"]).mean().round(3).to_dict())
        confusion = pd.crosstab(predictions["digit"], predictions["predicted"])
        print(confusion, end="\n\n", flush=True)
        ConfusionMatrixDisplay.from_predictions(
            predictions["digit"], predictions["predicted"], ax=ax, cmap="Blues", colorbar=False
        )
        ax.set_title(title)
    figure.savefig(options.output / "digits_confusion.png", dpi=110)
    print(f"The figure is in {options.output}/")


if __name__ == "__main__":
    main()
