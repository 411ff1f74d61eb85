"""Inputs for the recursions and slow reference results, shared with the tests of the Ops."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import strategies as st
from scipy.special import logsumexp, softmax

from tests import oracles


def compute_log(probabilities):
    with np.errstate(divide="ignore"):
        return np.log(probabilities)


class TrellisCase(NamedTuple):
    initial: np.ndarray
    transition: np.ndarray
    log_emission: np.ndarray
    lengths: list

    @property
    def bounds(self):
        return np.cumsum([0, *self.lengths])

    def iterate_sequences(self):
        """Yield each sequence's steps, and its arguments for the oracles."""
        for start, stop in zip(self.bounds[:-1], self.bounds[1:], strict=True):
            steps = slice(start, stop)
            transition = self.transition[steps] if self.transition.ndim == 3 else self.transition
            yield steps, (self.initial, transition, self.log_emission[steps])

    def compute_log_likelihoods(self):
        return np.array(
            [oracles.log_likelihood(*arguments) for _, arguments in self.iterate_sequences()]
        )

    def compute_expectations(self, factors=None):
        """Return smoothed probabilities and transition counts, by enumeration."""
        n_steps, n_states = self.log_emission.shape
        smoothed, counts = np.zeros((n_steps, n_states)), np.zeros((n_steps, n_states, n_states))
        for s, (steps, arguments) in enumerate(self.iterate_sequences()):
            paths, joint = oracles.enumerate_paths(*arguments)
            if joint.max() > -np.inf:
                weights = softmax(joint) * (1 if factors is None else factors[s])
                indicators = np.eye(n_states)[paths]
                smoothed[steps] = np.einsum("p,ptk->tk", weights, indicators)
                pairs = np.einsum("p,pti,ptj->tij", weights, indicators[:, :-1], indicators[:, 1:])
                counts[steps][1:] = pairs
        return smoothed, counts if self.transition.ndim == 3 else counts.sum(axis=0)


def sample_stochastic_rows(rng, shape, zero_fraction=0.0):
    rows = rng.dirichlet(np.ones(shape[-1]), shape[:-1])
    rows[(rng.random(shape) < zero_fraction) & (rows < rows.max(axis=-1, keepdims=True))] = 0
    return rows / rows.sum(axis=-1, keepdims=True)


@st.composite
def generate_cases(draw, state_counts=(2, 3), impossible=False):
    """Draw small ragged cases, with zeros, missing steps and log densities in the thousands."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    n_states = draw(st.sampled_from(state_counts))
    lengths = draw(st.lists(st.integers(1, 5), min_size=1, max_size=3))
    n_steps, zero_fraction = sum(lengths), draw(st.sampled_from([0.0, 0.5]))
    transition = sample_stochastic_rows(
        rng,
        (n_steps, n_states, n_states) if draw(st.booleans()) else (n_states, n_states),
        zero_fraction,
    )
    log_emission = rng.normal(size=(n_steps, n_states)) * draw(st.sampled_from([1, 40, 300, 2000]))
    log_emission[rng.random(n_steps) < 0.2] = 0
    if impossible:
        log_emission[rng.random((n_steps, n_states)) < 0.2] = -np.inf
    return TrellisCase(
        sample_stochastic_rows(rng, (n_states,), zero_fraction), transition, log_emission, lengths
    )


def compute_reference_counts(initial, transition, log_emission):
    """Return the expected transition counts of one possible sequence, computed in log space."""
    n_steps, n_states = log_emission.shape
    log_transition = np.broadcast_to(compute_log(transition), (n_steps, n_states, n_states))
    alpha, beta = np.zeros((2, n_steps, n_states))
    alpha[0] = compute_log(initial) + log_emission[0]
    for t in range(1, n_steps):
        alpha[t] = logsumexp(alpha[t - 1, :, None] + log_transition[t], axis=0) + log_emission[t]
    counts = np.zeros(log_transition.shape)
    for t in range(n_steps - 1, 0, -1):
        log_future = log_transition[t] + log_emission[t] + beta[t]
        beta[t - 1] = logsumexp(log_future, axis=1)
        counts[t] = softmax(alpha[t - 1, :, None] + log_future)
    return counts if transition.ndim == 3 else counts.sum(axis=0)


def _build_reference_case(record):
    initial, transition, log_emission = (
        np.array(record[key], dtype=float) for key in ("initial", "transition", "log_emission")
    )
    if transition.ndim == 3:  # the file omits the transition into the first step
        transition = np.concatenate([transition[-1:], transition])
    case = TrellisCase(initial, transition, log_emission, [len(log_emission)])
    return pytest.param(case, record["expected"], id=record["name"])


# Values from 80-digit arithmetic.
REFERENCE_CASES = [
    _build_reference_case(record)
    for record in json.loads((Path(__file__).parents[1] / "numerics.json").read_text())
]
