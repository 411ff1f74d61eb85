"""Normal HMMs in PyMC, with the likelihood from either `bh.HiddenMarkov` or a `scan`."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt


def build_scan_log_likelihood(
    log_transition: pt.TensorVariable, log_emission: pt.TensorVariable, n_states: int
) -> pt.TensorVariable:
    """Return the log-space forward algorithm. `log_transition` is (K, K) or (T, K, K)."""
    is_time_varying = log_transition.ndim == 3

    def advance_filter(log_densities, *rest):
        # `scan` passes sequences before outputs, and non-sequences after them.
        log_matrix, log_forward = rest if is_time_varying else rest[::-1]
        return pt.logsumexp(log_forward[:, None] + log_matrix, axis=0) + log_densities

    log_forward = pytensor.scan(
        advance_filter,
        sequences=[log_emission[1:], *([log_transition[1:]] if is_time_varying else [])],
        outputs_info=[log_emission[0] - np.log(n_states)],
        non_sequences=[] if is_time_varying else [log_transition],
        return_updates=False,
    )
    return pt.logsumexp(log_forward[-1])


def build_emission(y: np.ndarray, n_states: int) -> pt.TensorVariable:
    mu = pm.Normal("mu", y.mean(), 2 * y.std(), shape=n_states, initval=3.0 * np.arange(n_states))
    return pm.Normal.dist(mu, pm.HalfNormal("sigma", 2, shape=n_states))


def build_constant_model(y: np.ndarray, n_states: int, use_scan: bool) -> pm.Model:
    """Return a model with one transition matrix, whose rows have Dirichlet priors."""
    with pm.Model() as model:
        transition = pm.Dirichlet("transition", np.full((n_states, n_states), 1.1))
        emission = build_emission(y, n_states)
        if use_scan:
            log_emission = pm.logp(emission, y[:, None])
            pm.Potential("y", build_scan_log_likelihood(pt.log(transition), log_emission, n_states))
        else:
            # Imported here so that end-to-end timings of the `scan` model exclude it.
            import bayeshmm as bh

            bh.HiddenMarkov("y", transition=transition, emission=emission, observed=y)
    return model


def build_time_varying_model(y: np.ndarray, n_states: int, use_scan: bool) -> pm.Model:
    """Return a model whose transitions are a multinomial logit of one simulated covariate."""
    import bayeshmm as bh

    design = np.column_stack([np.ones(len(y)), np.random.default_rng(n_states).normal(size=len(y))])
    off_diagonal = 1 - np.eye(n_states)
    with pm.Model() as model:
        intercept = pm.Normal("intercept", -2, 2.5, shape=(n_states, n_states))
        slope = pm.Normal("slope", 0, 1.5, shape=(n_states, n_states))
        emission = build_emission(y, n_states)
        coefficients = pt.stack([(term * off_diagonal).ravel() for term in (intercept, slope)])
        logits = (design @ coefficients).reshape((len(y), n_states, n_states))
        if use_scan:
            log_transition = pt.special.log_softmax(logits, axis=-1)
            log_emission = pm.logp(emission, y[:, None])
            pm.Potential("y", build_scan_log_likelihood(log_transition, log_emission, n_states))
        else:
            transition = pt.special.softmax(logits, axis=-1)
            bh.HiddenMarkov("y", transition=transition, emission=emission, observed=y)
    return model
