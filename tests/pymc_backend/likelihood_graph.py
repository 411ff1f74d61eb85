"""The `Forward` Op on dense log-space inputs."""

import pytensor.tensor as pt

from bayeshmm.pymc_backend.trellis_ops import Forward, count_states, flatten_transition


def build_log_likelihood(log_initial, log_transition, log_emission, bounds):
    """Return the (S,) log-likelihoods, for a (K, K) or (T, K, K) `log_transition`."""
    log_transition = pt.as_tensor_variable(log_transition)
    n_states = count_states(log_transition)
    weights, index = flatten_transition(log_transition, n_states)
    return Forward(n_states)(pt.atleast_2d(log_initial), weights, index, log_emission, bounds)[0]
