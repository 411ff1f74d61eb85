"""Optional abilities of a `Model`, which inference and results use when they are present.

They are abstract classes rather than `typing.Protocol`s, because `isinstance` is called on them for
every query. B is the number of parameter draws and N of trellis states.
"""

from abc import abstractmethod

import numpy as np

from bayeshmm.model.protocol import Observations
from bayeshmm.parameters import Draws, Parameters
from bayeshmm.trellis.batch import ChainArrays
from bayeshmm.types import Floats, Integers, Interface


class ConjugateModel(Interface):
    """A model whose posterior has a closed form for some data, which enables `method="exact"`.

    The `compute_posterior_*` methods require `is_conjugate(observations)`.
    """

    @property
    @abstractmethod
    def has_conjugate_priors(self) -> bool:
        """Whether every free parameter has a prior that is conjugate for complete data."""

    @abstractmethod
    def is_conjugate(self, observations: Observations) -> bool:
        """Return whether the posterior given `observations` has a closed form."""

    @abstractmethod
    def compute_posterior_parameters(self, observations: Observations) -> Parameters:
        """Return the model's parameters with each prior replaced by its posterior."""

    @abstractmethod
    def compute_posterior_mean(self, observations: Observations) -> Draws:
        """Return the posterior mean as a batch of one draw."""

    @abstractmethod
    def compute_posterior_mode(self, observations: Observations, with_priors: bool) -> Draws:
        """Return the MAP estimate, or the ML estimate without priors, as a batch of one draw."""

    @abstractmethod
    def compute_exact_log_evidence(self, observations: Observations) -> float | None:
        """Return the log marginal likelihood, or None unless `is_conjugate(observations)`."""

    @abstractmethod
    def sample_initial_values(
        self, observations: Observations, n_draws: int, rng: np.random.Generator
    ) -> Draws:
        """Return initial values for an iterative method, from the conjugate part of the data."""


class CountScoredModel(Interface):
    """A model that computes its likelihood from sufficient counts, faster than a forward pass."""

    @abstractmethod
    def compute_count_score(
        self,
        draws: Draws,
        observations: Observations,
        past: tuple[Observations, Integers] | None = None,
        conjugate_data: Observations | None = None,
    ) -> float | None:
        """Return the log of the mean likelihood over `draws`, or None if it needs the trellis.

        Parameters
        ----------
        draws : Draws
        observations : Observations
            The data to score.
        past : tuple of Observations and (S,) integers, optional
            Earlier data, and the index of the sequence in it that each scored sequence continues.
        conjugate_data : Observations, optional
            The data whose exact posterior `draws` were sampled from. The mean is then integrated
            in closed form where possible.
        """


class ConditionalLikelihoodModel(Interface):
    """A model whose likelihood is conditional on the leading steps of each sequence."""

    @property
    @abstractmethod
    def n_leading_steps(self) -> int:
        """The number of steps at the start of a sequence that are conditioned on."""

    @abstractmethod
    def continue_leading_steps(self, chain: ChainArrays, log_filtered: Floats) -> ChainArrays:
        """Return `chain` continued from the (B, 1, N) `log_filtered`, for a leading step.

        This replaces `ChainArrays.continue_from` while filtering one step at a time.
        """


class SelfCheckingModel(Interface):
    """A model that adds its own checks before and after every fit."""

    @abstractmethod
    def check_observations(self, observations: Observations) -> None:
        """Raise `ValueError` if `observations` are impossible for all parameter values."""

    @abstractmethod
    def get_fit_warnings(
        self, draws: Draws, observations: Observations, *, with_priors: bool, is_exact: bool
    ) -> tuple[str, ...]:
        """Return warning messages about the fitted `draws`.

        `is_exact` is true for the closed-form method, which has no warnings of its own.
        """
