"""Sample the Normal HMM with Stan or NumPyro, in a process that need not have bayeshmm.

python samplers.py stan|numpyro INPUT.npz OUTPUT.npz

Chains run sequentially from the mode in the input. The time covers warm-up and sampling, and
excludes compilation.
"""

import shutil
import sys
import time
from pathlib import Path

import numpy as np

PARAMETER_NAMES = ("transition", "mu", "sigma")


def run_stan(inputs: dict[str, np.ndarray]) -> tuple[float, dict[str, np.ndarray]]:
    from cmdstanpy import CmdStanModel

    source, installed = (
        Path(__file__).with_name("normal_hmm.stan"),
        Path(sys.prefix) / "normal_hmm.stan",
    )
    if not installed.exists() or installed.read_text() != source.read_text():
        shutil.copy(source, installed)
    model = CmdStanModel(
        stan_file=installed, stanc_options={"O1": True}, cpp_options={"STAN_NO_RANGE_CHECKS": True}
    )
    data = {name: inputs[name] for name in ("y", "mu_mean", "mu_sd", "alpha", "beta")}
    start = time.perf_counter()
    fit = model.sample(
        data | {"K": len(inputs["mu"]), "T": len(inputs["y"])},
        inits={
            "transition": inputs["transition"],
            "mu": inputs["mu"],
            "variance": inputs["sigma"] ** 2,
        },
        chains=int(inputs["chains"]),
        parallel_chains=1,
        seed=1,
        show_progress=False,
    )
    seconds = time.perf_counter() - start
    draws = {name: fit.stan_variable(name) for name in PARAMETER_NAMES}
    return seconds, {name: x.reshape(fit.chains, -1, *x.shape[1:]) for name, x in draws.items()}


def run_numpyro(inputs: dict[str, np.ndarray]) -> tuple[float, dict[str, np.ndarray]]:
    import jax

    jax.config.update("jax_enable_x64", True)
    import jax.numpy as jnp
    import numpyro
    from dynamax.hidden_markov_model import hmm_filter
    from numpyro import distributions as dist
    from numpyro.infer import MCMC, NUTS, init_to_value

    n_states, y = len(inputs["mu"]), jnp.asarray(inputs["y"])

    def define_model() -> None:
        transition = numpyro.sample(
            "transition", dist.Dirichlet(jnp.full((n_states, n_states), 1.1))
        )
        mu = numpyro.sample(
            "mu", dist.Normal(jnp.full(n_states, inputs["mu_mean"]), inputs["mu_sd"])
        )
        variance = numpyro.sample(
            "variance", dist.InverseGamma(jnp.full(n_states, inputs["alpha"]), inputs["beta"])
        )
        sigma = numpyro.deterministic("sigma", jnp.sqrt(variance))
        log_emission = dist.Normal(mu, sigma).log_prob(y[:, None])
        numpyro.factor(
            "y",
            hmm_filter(jnp.full(n_states, 1 / n_states), transition, log_emission).marginal_loglik,
        )

    initial_values = {
        "transition": inputs["transition"],
        "mu": inputs["mu"],
        "variance": inputs["sigma"] ** 2,
    }

    def run_chain(key: jax.Array) -> dict[str, jax.Array]:
        kernel = NUTS(define_model, init_strategy=init_to_value(values=initial_values))
        sampler = MCMC(kernel, num_warmup=1000, num_samples=1000, progress_bar=False)
        sampler.run(key)
        return sampler.get_samples()

    keys = jax.random.split(jax.random.key(1), int(inputs["chains"]))
    compiled = jax.jit(run_chain).lower(keys[0]).compile()
    start = time.perf_counter()
    chains = [jax.block_until_ready(compiled(key)) for key in keys]
    return time.perf_counter() - start, {
        name: np.array([c[name] for c in chains]) for name in PARAMETER_NAMES
    }


if __name__ == "__main__":
    seconds, draws = {"stan": run_stan, "numpyro": run_numpyro}[sys.argv[1]](
        dict(np.load(sys.argv[2]))
    )
    np.savez(sys.argv[3], seconds=seconds, **draws)
