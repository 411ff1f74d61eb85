"""The No-U-Turn Sampler (Hoffman and Gelman 2014) on the PyMC model, through nutpie."""

import numpy as np

from bayeshmm import parallel
from bayeshmm.inference.gradient import limit_blas_threads, maximize_log_density, unconstrain_finite
from bayeshmm.inference.method import SamplerOptions
from bayeshmm.inference.nutpie_internals import import_nutpie, run_nutpie
from bayeshmm.inference.objective import Objective
from bayeshmm.inference.reparameterization import (
    MAX_WHITENED_COORDINATES,
    CenteringTransform,
    Reparameterization,
    WhiteningTransform,
)
from bayeshmm.inference.result import MCMCChain, SampleStats
from bayeshmm.inference.sampler import Sampler
from bayeshmm.parameters import Draws, get_nuts_settings

# The mode in the sampler's coordinates is close to the start, and need not be exact.
_MODE_MAX_ITER = 50
_MODE_TOLERANCE = 0.1
# Chains start within this many standard deviations of the mode, so that R-hat can detect problems.
_INITIAL_DISPERSION = 2.0
# Below this trellis size, a gradient takes less time than passing the GIL between threads.
_MIN_THREADED_TRELLIS_SIZE = 3000


class NutsSampler(Sampler):
    """NUTS with the states summed out. Its method options go to `nutpie.sample`."""

    min_tune = 1
    accepts_method_options = True

    def sample_chains(
        self, objective: Objective, start: Draws, rng: np.random.Generator, options: SamplerOptions
    ) -> list[MCMCChain]:
        import_nutpie()
        reparameterization, transform = _build_transforms(objective, start)
        is_whitened = isinstance(transform, WhiteningTransform)
        components = objective.model.emission, objective.model.chain
        target_accept, thin = max(get_nuts_settings(c, objective.n_steps) for c in components)
        n_threads = 1
        if objective.observations.trellis_size >= _MIN_THREADED_TRELLIS_SIZE:
            n_threads = min(options.chains, parallel.count_workers(options.cores))
        nutpie_options = dict(
            draws=options.draws * thin,
            tune=options.tune,
            chains=options.chains,
            cores=n_threads,
            seed=int(rng.integers(2**62)),
            progress_bar=options.progressbar,
            save_warmup=False,
            **{"target_accept": target_accept, **options.method_options},
        )
        with limit_blas_threads():
            raw_chains = run_nutpie(
                transform.compute_log_density,
                objective.parameters.n_free,
                _INITIAL_DISPERSION if is_whitened else objective.n_steps**-0.5,
                options.keep_partial_draws,
                nutpie_options,
            )
        chains = []
        for points, statistics in raw_chains:
            points = np.ascontiguousarray(points[thin - 1 :: thin])
            points = np.reshape([transform.transform_point(x) for x in points], points.shape)
            draws = objective.constrain_coordinates(reparameterization.transform_points(points))
            chains.append(MCMCChain(draws, _thin_statistics(statistics, thin, len(points))))
        return chains


def _build_transforms(
    objective: Objective, start: Draws
) -> tuple[Reparameterization, CenteringTransform]:
    """Return the two changes of variables, the second centered on the mode nearest to `start`."""
    log_density = objective.compiled_density.get_value_and_gradient(prior=True, jacobian=True)
    point = unconstrain_finite(objective, start)[0]
    with np.errstate(all="ignore"), limit_blas_threads():
        reparameterization = Reparameterization(objective.parameters, log_density, point)
        log_density = reparameterization.log_density
        iterates, _, _ = maximize_log_density(
            log_density, reparameterization.start, _MODE_MAX_ITER, _MODE_TOLERANCE
        )
        if len(point) > MAX_WHITENED_COORDINATES:
            return reparameterization, CenteringTransform(log_density, iterates[-1])
        return reparameterization, WhiteningTransform(log_density, iterates[-1])


def _thin_statistics(statistics: SampleStats, thin: int, n_kept: int) -> SampleStats:
    """Keep every `thin`-th value. A flag, such as a divergence, also counts between kept draws."""
    blocks = {name: x[: thin * n_kept].reshape(-1, thin) for name, x in statistics.items()}
    return {name: x.any(axis=1) if x.dtype == bool else x[:, -1] for name, x in blocks.items()}
