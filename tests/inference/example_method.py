"""An example of a new inference method: random-walk Metropolis (Metropolis et al. 1953).

One registry entry makes it available as `hmm.sample(data, method="metropolis")`:

    METHODS.samplers["metropolis"] = RandomWalkMetropolis()

`Sampler` provides the initialization, the executors, the relabeling and the warnings.
"""

import numpy as np

from bayeshmm.cancellation import raise_if_cancelled
from bayeshmm.inference import MCMCChain, Sampler, unconstrain_finite

TARGET_ACCEPTANCE_RATE = 0.3


class RandomWalkMetropolis(Sampler):
    """Isotropic normal proposals in unconstrained coordinates, whose scale adapts while tuning."""

    def sample_chains(self, objective, start, rng, options):
        points = np.repeat(unconstrain_finite(objective, start), options.chains, axis=0)
        log_densities = self.compute_log_density(objective, points)
        step_size, kept_points, kept_acceptances = 0.1, [], []
        for iteration in range(options.tune + options.draws):
            raise_if_cancelled()
            proposals = points + step_size * rng.standard_normal(points.shape)
            proposal_densities = self.compute_log_density(objective, proposals)
            accepted = np.log(rng.random(options.chains)) < proposal_densities - log_densities
            points = np.where(accepted[:, None], proposals, points)
            log_densities = np.where(accepted, proposal_densities, log_densities)
            if iteration < options.tune:
                step_size *= np.exp(0.1 * (accepted.mean() - TARGET_ACCEPTANCE_RATE))
            else:
                kept_points.append(points)
                kept_acceptances.append(accepted)
        by_chain = np.stack(kept_points, axis=1), np.stack(kept_acceptances, axis=1)
        return [
            MCMCChain(objective.constrain_coordinates(coordinates), {"accepted": accepted})
            for coordinates, accepted in zip(*by_chain, strict=True)
        ]

    def compute_log_density(self, objective, points):
        """Return the unnormalized log posterior of each row of unconstrained `points`."""
        log_jacobian = objective.parameters.compute_log_jacobian(points)
        return objective.compute_value(objective.constrain_coordinates(points)) + log_jacobian
