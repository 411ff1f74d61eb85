"""The values before a sequence, on which an autoregressive variable is conditioned."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class PresampleValues(NamedTuple):
    """The encoded values that a variable with p lags is conditioned on."""

    values: NDArray[np.float64]  # (S, p, C): the values before each sequence, NaN where unknown
    has_started: NDArray[np.bool_]  # (S,): whether any earlier value was observed
    # These are set once the data is encoded.
    # (T, C): the values that lack lags and are therefore not scored, with NaN for the others.
    conditioning_values: NDArray[np.float64] | None = None
    lags: NDArray[np.float64] | None = None  # (T, p, C)

    def select_sequences(self, sequences: NDArray[np.int64] | list[int]) -> PresampleValues:
        """Return the presample values of the sequences at these indexes."""
        return PresampleValues(self.values[sequences], self.has_started[sequences])

    def append_missing_step(self) -> PresampleValues:
        """Return the presample values of the step after a missing one."""
        missing = np.full_like(self.values[:, :1], np.nan)
        return PresampleValues(
            np.concatenate([self.values[:, 1:], missing], axis=1), self.has_started
        )
