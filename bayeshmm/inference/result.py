"""The results that inference methods return."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from bayeshmm.parameters import Draws

type Estimate = Literal["posterior", "map", "ml", "known", "mmi", "mdi"]
# A sampler's diagnostics for each draw, such as "diverging", by name.
type SampleStats = dict[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class OptimizationRun:
    """The state of a local optimization from one initial point."""

    draws: Draws  # one draw: the last iterate that was finite and not degenerate
    history: tuple[float, ...]  # the objective at each iterate, starting with the initial point
    converged: bool = False
    is_degenerate: bool = False  # whether the next iterate had a state of unbounded density

    @property
    def value(self) -> float:
        """The objective at `draws`."""
        return self.history[-1]

    @property
    def is_finished(self) -> bool:
        return self.converged or self.is_degenerate


@dataclass(frozen=True)
class MultiStartResult:
    """A summary of the multi-start search for the best optimum.

    Attributes
    ----------
    converged : bool
        Whether the best run converged.
    history : tuple of float
        The objective at each iteration of the best run: the log-likelihood, plus the log prior
        except for maximum likelihood.
    n_starts : int
        The number of initial points that were tried.
    n_collapsed : int
        The number of final runs that ended at a degenerate point, where a state's density is
        unbounded. It equals `n_starts` if every run did.
    rivals : tuple of float
        For each competing mode, how many nats its objective is below the best. A competing mode is
        within 3 nats of the best, and assigns the steps differently under every relabeling.
    """

    converged: bool
    history: tuple[float, ...]
    n_starts: int
    n_collapsed: int
    rivals: tuple[float, ...] = ()


class MCMCChain(NamedTuple):
    """The draws of one chain after tuning, and the sampler's (draws,) statistics."""

    draws: Draws
    sample_stats: SampleStats


@dataclass(frozen=True)
class InferenceResult:
    """Parameter draws and how they were computed. A point estimate is one draw."""

    draws: Draws  # chain after chain
    estimate: Estimate
    method: str
    n_chains: int = 1
    sample_stats: SampleStats = field(default_factory=dict)  # each (chain, draw)
    search: MultiStartResult | None = None
    warnings: tuple[str, ...] = ()
    interrupted: bool = False  # whether sampling stopped before it had all the requested draws
