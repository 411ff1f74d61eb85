from xml.etree import ElementTree

import numpy as np
import pytest

import bayeshmm as bh
from bayeshmm.fit import get_fitted_model


def test_html_escapes_names(mixed_fit):
    for subject in (mixed_fit, mixed_fit.model):
        root = ElementTree.fromstring(subject._repr_html_())
        assert len(list(root.iter("b"))) == 1  # the title
        assert r"_$\low$, <b>" in "".join(root.itertext())
        assert "mathjax_ignore" in root.get("class")


def test_posterior_shows_its_summary(posterior_fit):
    expected = posterior_fit.summary().loc["mu[1]", ["mean", "sd", "lower", "upper"]].tolist()
    rows = ElementTree.fromstring(posterior_fit._repr_html_()).iter("tr")
    (in_html,) = ([cell.text for cell in row[1:]] for row in rows if row[0].text == "mu[1]")
    (in_text,) = (
        line.split()[1:] for line in repr(posterior_fit).splitlines() if line[:5] == "mu[1]"
    )
    assert in_html == in_text
    assert list(map(float, in_text)) == pytest.approx(expected, rel=1e-3)
    assert "1,600 draws in 4 chains" in repr(posterior_fit)


def test_display_reports_non_convergence(y, ml_fit):
    with pytest.warns(bh.FitWarning):
        fit = bh.HMM(2, bh.Normal()).fit_ml(y, max_iter=1)
    assert "not converged" in repr(fit)
    assert "Warning: " in fit._repr_html_()
    assert "not converged" not in repr(ml_fit)


def test_display_of_a_large_model_is_truncated():
    hmm = bh.HMM(500, bh.Normal())
    fit = hmm.with_parameters(transition=np.full((500, 500), 0.002), mu=np.arange(500), sigma=1)
    assert "251,460 more" in repr(fit)
    assert "mu[3]" in repr(fit)
    assert max(map(len, [repr(fit), fit._repr_html_(), hmm._repr_html_()])) < 5000


def test_display_of_a_corrupt_fit_does_not_raise(ml_fit):
    corrupt = bh.Fit(get_fitted_model(ml_fit).replace_draws({}))
    assert corrupt._repr_html_() is None
    assert "Fit object" in repr(corrupt)
