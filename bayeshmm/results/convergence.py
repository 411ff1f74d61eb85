"""Convergence diagnostics of MCMC draws."""

import numpy as np
import pandas as pd

from bayeshmm.global_state import lock_global_state
from bayeshmm.inference import InferenceResult
from bayeshmm.parameters import Parameters, count_draws
from bayeshmm.results.labeling import (
    build_row_index,
    build_row_mask,
    flatten_draws,
    get_reported_parameters,
)

MAX_R_HAT = 1.01
MIN_ESS = 400
# ArviZ splits each chain in two, which takes at least this many draws per chain.
_MIN_CHAIN_LENGTH = 4


@lock_global_state
def compute_diagnostics(parameters: Parameters, result: InferenceResult) -> pd.DataFrame:
    """Return the Monte Carlo error, ESS and R-hat of each scalar; NaN for a constant one."""
    from arviz_stats.base import array_stats

    reported = get_reported_parameters(parameters)
    columns = flatten_draws(reported, result.draws)
    varies = np.ptp(columns, axis=0) > 0
    table = pd.DataFrame(
        np.nan, build_row_index(reported), ["mcse_mean", "ess_bulk", "ess_tail", "r_hat"]
    )
    chains = columns.T.reshape(len(varies), result.n_chains, -1)[varies]
    n_rows, n_chains, chain_length = chains.shape
    if n_rows and chain_length >= _MIN_CHAIN_LENGTH:
        # ArviZ treats a range under 1e-15 as constant regardless of the units, so standardize.
        scale = chains.std(axis=(1, 2))
        chains = chains / scale[:, None, None]
        table.loc[varies, "mcse_mean"] = array_stats.mcse(chains, method="mean") * scale
        table.loc[varies, "ess_bulk"] = array_stats.ess(chains, method="bulk")
        table.loc[varies, "ess_tail"] = array_stats.ess(chains, method="tail", prob=(0.05, 0.95))
        if n_chains == 1:  # R-hat needs two chains, so compare the two halves
            chains = chains[..., : chain_length // 2 * 2].reshape(n_rows, 2, -1)
        table.loc[varies, "r_hat"] = array_stats.rhat(chains)
    return table[build_row_mask(reported)]


@lock_global_state
def find_convergence_warnings(diagnostics: pd.DataFrame, result: InferenceResult) -> list[str]:
    """Return a message, with a remedy, for each convergence criterion that `result` fails."""
    messages, r_hat = [], diagnostics["r_hat"]
    if result.interrupted:
        messages.append("An incomplete run does not count as converged; let sample finish.")
    if r_hat.isna().all():
        return [*messages, "There are too few draws to check convergence; raise draws."]
    if r_hat.max() > MAX_R_HAT:
        messages.append(
            f"R-hat is {r_hat.max():.3f} for {r_hat.idxmax()}, above {MAX_R_HAT}: the chains have "
            "not mixed. Raise draws and tune. If that does not help, the data may not support "
            "this many states: use fewer states or stronger priors."
        )
    ess = diagnostics[["ess_bulk", "ess_tail"]].min(axis=1)
    if ess.min() < MIN_ESS:
        messages.append(
            f"The effective sample size is {ess.min():.0f} for {ess.idxmin()}, below {MIN_ESS}: "
            "its Monte Carlo error is large. Raise draws."
        )
    if n_divergences := int(np.sum(result.sample_stats.get("diverging", 0))):
        messages.append(
            f"{n_divergences} of {count_draws(result.draws)} draws ended in a divergence, so the "
            "posterior may be biased. Raise target_accept (for example to 0.95), or use "
            "stronger priors or fewer states."
        )
    return messages
