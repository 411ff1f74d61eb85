"""Accuracy on the Free Spoken Digit Dataset, with its own split."""

from importlib import import_module
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def test_one_gaussian_is_no_worse_than_hmmlearn(shared_data):
    from benchmarks import digits

    training, (test, labels) = digits.load_utterances(shared_data("fsdd_mfcc.npz"))
    classifier = digits.fit_classifier(training, end_in_last_state=True)
    assert (classifier.predict(test) == labels).sum() >= 283


def test_mixtures_get_99_percent(shared_data, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "models")
    example = import_module("spoken_digits")
    table = example.load_speech(shared_data("fsdd_mfcc.npz"))
    table["steps"] = table["steps"].map(example.preprocess_utterance)
    model = example.build_classifier("generative", states=8, components=8)
    predictions = example.predict_held_out(model, table, leave_out_speakers=False)
    assert predictions["correct"].sum() >= 297
