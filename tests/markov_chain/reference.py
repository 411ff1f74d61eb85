"""Reference likelihoods and evidences of an observed chain, by enumerating the missing states.

A transition array has one axis per state of the history, and a last axis for the next state.
"""

from collections import Counter
from itertools import product

import numpy as np


def enumerate_completions(sequences, n_states, given, initial=None):
    """Yield each completion of `sequences`, with the probability of its missing leading steps."""
    initial = np.full(n_states, 1 / n_states) if initial is None else initial
    missing = [
        (index, step)
        for index, sequence in enumerate(sequences)
        for step, state in enumerate(sequence)
        if state is None
    ]
    for states in product(range(n_states), repeat=len(missing)):
        completed, weight = [list(sequence) for sequence in sequences], 1.0
        for (index, step), state in zip(missing, states, strict=True):
            completed[index][step] = state
            weight *= initial[state] if step < given else 1.0
        yield completed, weight


def list_transitions(sequences, order, given):
    """Return the history and the state of each step after the first `given`."""
    return [
        tuple(sequence[step - order : step + 1])
        for sequence in sequences
        for step in range(given, len(sequence))
    ]


def compute_likelihood(sequences, transition, given=None, initial=None):
    order, n_states = transition.ndim - 1, transition.shape[-1]
    given = order if given is None else given
    return sum(
        weight * np.prod([transition[entry] for entry in list_transitions(completed, order, given)])
        for completed, weight in enumerate_completions(sequences, n_states, given, initial)
    )


def compute_urn_probability(transitions, concentration):
    """Return the product of the one-step predictive probabilities of a Pólya urn."""
    entry_counts, row_counts, probability = Counter(), Counter(), 1.0
    for entry in transitions:
        history, row = entry[:-1], concentration[entry[:-1]]
        probability *= (row[entry[-1]] + entry_counts[entry]) / (row.sum() + row_counts[history])
        entry_counts[entry] += 1
        row_counts[history] += 1
    return probability


def compute_posterior(sequences, concentration, given=None, initial=None):
    """Return the evidence, and the posterior mean of the transition array."""
    order, n_states = concentration.ndim - 1, concentration.shape[-1]
    given = order if given is None else given
    evidence, mean = 0.0, 0.0
    for completed, weight in enumerate_completions(sequences, n_states, given, initial):
        transitions, counts = list_transitions(completed, order, given), concentration.astype(float)
        for entry in transitions:
            counts[entry] += 1
        weight *= compute_urn_probability(transitions, concentration)
        evidence += weight
        mean += weight * counts / counts.sum(axis=-1, keepdims=True)
    return evidence, mean / (evidence or 1.0)


def sample_transition_array(n_states, order, seed=0):
    return np.random.default_rng(seed).dirichlet(np.ones(n_states), (n_states,) * order)


def simulate_path(transition, length, seed=0, missing_rate=0.0):
    rng, order = np.random.default_rng(seed), transition.ndim - 1
    path = [0] * order
    while len(path) < length:
        row = transition[tuple(path[len(path) - order :])]
        path.append(int(rng.choice(len(row), p=row)))
    return [None if rng.random() < missing_rate else state for state in path]
