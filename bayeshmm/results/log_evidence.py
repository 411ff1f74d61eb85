"""`LogEvidence`. This module imports ArviZ, so it is imported only inside functions."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
import xarray as xr
from arviz_stats.utils import ELPDData


@dataclass(kw_only=True, repr=False)
class LogEvidence(ELPDData):
    """The log marginal likelihood, as returned by `Fit.log_evidence`.

    `float(result)` gives `value`. `az.compare(results, method="pseudo-bma")` converts several
    results to posterior model probabilities.

    Attributes
    ----------
    value : float
        log p(data | model).
    se : float
        The Monte Carlo standard error of `value`; 0 for a closed form.
    priors_from_data : bool
        Whether any default prior was scaled to the data.
    """

    priors_from_data: bool
    _kind: ClassVar[str] = "evidence"

    @classmethod
    def from_estimate(
        cls, value: float, se: float, priors_from_data: bool, n_draws: int, n_observed: int
    ) -> Self:
        """Return the result for an estimate from `n_draws` draws and `n_observed` steps."""
        # ArviZ exponentiates the pointwise terms, so a single term would underflow.
        n_terms = max(n_observed, 1)
        return cls(
            elpd=value,
            se=se,
            p=np.nan,
            n_samples=n_draws,
            n_data_points=n_terms,
            scale="log",
            warning=False,
            good_k=np.nan,
            elpd_i=xr.DataArray(np.full(n_terms, value / n_terms), dims="share"),
            priors_from_data=priors_from_data,
        )

    @property
    def value(self) -> float:
        """log p(data | model)."""
        return float(self.elpd)

    def __float__(self) -> float:
        return self.value

    def __str__(self) -> str:
        note = "; its priors were scaled to the data" if self.priors_from_data else ""
        return f"log evidence {self.value:.3f} (se {self.se:.3f}){note}"
