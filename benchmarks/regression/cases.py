"""The bayeshmm side of a representative subset of the benchmarks.

The cases use only the public API, so they run unchanged on other commits. Each is a function that
does its setup and returns the task to time. Modules that load heavy libraries are imported there.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import pandas as pd

import bayeshmm as bh
from benchmarks import em, factorial, markov_chains, queries, recursions, scaling, startup
from benchmarks.problems import FAMILIES, simulate_normal_series, simulate_problem
from benchmarks.timing import Task

SAMPLER_OPTIONS = {"draws": 250, "tune": 250, "chains": 2, "seed": 0, "progressbar": False}


class Case(NamedTuple):
    build_task: Callable[[], Task]
    uses_all_cores: bool = False
    # A task that starts a process keeps no state between calls, so one round warms it for all.
    starts_process: bool = False


def build_recursion_task(case: recursions.Case, operation: str) -> Task:
    return recursions.build_bayeshmm_tasks(case, recursions.simulate_inputs(case))[operation]


def build_small_fit_task() -> Task:
    hmm, y = bh.HMM(2, bh.Normal()), simulate_normal_series(2, 100)
    return lambda: hmm.fit_map(y, n_starts=1)


def build_declaration_task() -> Task:
    transition = [[0.9, 0.1], [0.2, 0.8]]
    return lambda: bh.HMM(2, bh.Normal()).with_parameters(transition=transition, mu=[0, 3], sigma=1)


def build_stream_task() -> Task:
    truth, y = queries.simulate_data()
    return partial(queries.run_stream, truth, y[:100])


def build_factorial_task(operation: str) -> Task:
    fit, _, y = factorial.build_problem()
    return partial(factorial.OPERATIONS[operation], fit, y)


def build_em_iteration_task(family: str, n_states: int, shape: str) -> Task:
    return partial(em.run_em, simulate_problem(family, n_states, em.LENGTHS[shape], seed=1), 13)


def build_em_search_task(family: str, n_states: int) -> Task:
    problem = simulate_problem(family, n_states, em.LENGTHS[em.LONG], seed=1)
    return partial(problem.hmm.fit_ml, problem.data)


def build_hamilton_task() -> Task:
    from benchmarks import hamilton

    return lambda: hamilton.fit_bayeshmm().summary()


def build_semi_markov_task() -> Task:
    hmm = bh.HMM(2, bh.Normal(), transition=bh.SemiMarkov("poisson", max_dwell=20))
    truth = hmm.with_parameters(mu=[0, 2], sigma=1, dwell_mu=[4, 9])
    return partial(hmm.fit_ml, truth.simulate(1000, seed=0)["y"].to_numpy(), n_starts=2)


def build_covariate_task() -> Task:
    hmm = bh.HMM(2, bh.Normal(mu="x"), transition=bh.LogitRows("x"))
    x, y = np.random.default_rng(0).normal(size=2000), simulate_normal_series(2, 2000)
    return partial(hmm.fit_map, pd.DataFrame({"x": x, "y": y}), n_starts=2)


def build_long_fit_task() -> Task:
    return partial(bh.HMM(4, bh.Normal()).fit_ml, scaling.simulate_long_series(10**6))


def build_classifier_task() -> Task:
    from benchmarks import digits

    rng = np.random.default_rng(0)
    labels, means = np.arange(300) % 3, rng.normal(size=(3, digits.N_STATES, 13))
    signals = [np.repeat(means[c], rng.integers(4, 12, digits.N_STATES), axis=0) for c in labels]
    training = digits.Utterances([x + rng.normal(size=x.shape) for x in signals], labels)
    return lambda: digits.fit_classifier(training).predict(training.sequences)


def build_gradient_task(kind: str, n_states: int, n_steps: int) -> Task:
    from benchmarks import gradient

    return gradient.build_gradient_task(kind, n_states, n_steps)


def build_gradient_fit_task() -> Task:
    hmm, y = bh.HMM(4, bh.Normal()), simulate_normal_series(4, 2000)
    return partial(hmm.fit_map, y, method="gradient")


def build_sampling_task(method: str, n_states: int, n_steps: int) -> Task:
    hmm, y = bh.HMM(n_states, bh.Normal()), simulate_normal_series(n_states, n_steps)
    return partial(hmm.sample, y, method=method, **SAMPLER_OPTIONS)


@cache
def sample_query_posterior() -> bh.Fit:
    return queries.sample_posterior(queries.simulate_data()[1], draws=250, tune=50)


def build_query_task(name: str) -> Task:
    return queries.build_query_tasks(sample_query_posterior())[name]


def build_chain_fit_task(n_steps: int) -> Task:
    return partial(bh.MarkovChain().fit_ml, markov_chains.sample_symbols(32, n_steps))


def build_identify_task() -> Task:
    data = markov_chains.sample_symbols(32, 100_000)
    return partial(bh.identify, data, markov_chains.sample_candidates(32, 3))


def build_periods_task() -> Task:
    return partial(bh.cyclic_periods, markov_chains.simulate_periodic_chain(1000, 100_000), 1000)


def build_script_task(script: str, run: Callable[[str], None] = startup.run_script) -> Task:
    startup.compile_bytecode()
    return partial(run, script)


def build_cases() -> dict[str, Case]:
    """Return the cases by name. Each name starts with its group, for use in filters."""
    cases: dict[str, Case] = {}

    def add_case(name: str, builder: Callable[..., Task], *arguments: object, **flags: bool):
        cases[name] = Case(partial(builder, *arguments), **flags)

    def add_recursions(group: str, case: recursions.Case, *operations: str) -> None:
        size = f"K={case.n_states} {case.n_sequences}x{case.n_steps} {case.topology}"
        for operation in operations or recursions.OPERATIONS:
            name = f"{group}: {operation}, {case.interface} {size}"
            add_case(name, build_recursion_task, case, operation)

    add_recursions("overhead", recursions.Case("trellis", 4, 1, 100), "log-likelihood", "Viterbi")
    add_recursions("overhead", recursions.Case("array", 2, 1, 100))
    add_recursions("overhead", recursions.Case("DataFrame", 4, 1, 10_000), "Viterbi")
    add_recursions("overhead", recursions.Case("array", 5, 300, 40, "left-to-right"), "smoothing")
    add_case("overhead: with_parameters", build_declaration_task)
    add_case("overhead: fit_map, 100 steps", build_small_fit_task)
    add_case("overhead: 100 stream updates", build_stream_task)

    add_recursions("recursions", recursions.Case("trellis", 4, 1, 10_000))
    add_recursions("recursions", recursions.Case("trellis", 64, 1, 10_000), "smoothing")
    add_recursions("recursions", recursions.Case("DataFrame", 4, 10_000, 10), "smoothing")
    add_case("recursions: factorial smoothing", build_factorial_task, "smoothing")

    for family in FAMILIES:
        add_case(f"em: iterations, {family} K=2", build_em_iteration_task, family, 2, em.LONG)
    add_case("em: iterations, Normal K=8 1000x10", build_em_iteration_task, "Normal", 8, em.SHORT)
    add_case("em: default search, Normal K=2", build_em_search_task, "Normal", 2)
    add_case("em: default search, MvNormal K=8", build_em_search_task, "MvNormal", 8)
    add_case("em: Hamilton with standard errors", build_hamilton_task)
    add_case("em: semi-Markov", build_semi_markov_task)
    add_case("em: covariates", build_covariate_task)
    add_case("em: classifier", build_classifier_task)
    add_case("em: 1,000,000 steps, all cores", build_long_fit_task, uses_all_cores=True)

    add_case("gradient: constant K=4 T=2000", build_gradient_task, "constant", 4, 2000)
    add_case("gradient: time-varying K=4 T=2000", build_gradient_task, "time-varying", 4, 2000)
    add_case("gradient: fit_map K=4 T=2000", build_gradient_fit_task)

    for method in ("nuts", "gibbs"):
        add_case(f"sampling: {method} K=2 T=500", build_sampling_task, method, 2, 500)
        add_case(f"sampling: {method} K=4 T=2000", build_sampling_task, method, 4, 2000)

    query_names = ("state_probabilities", "forecast", "check_dynamics", "residuals", "loo")
    for name in (*query_names, "sample_predictive, given states", "log_evidence"):
        add_case(f"queries: {name}", build_query_task, name)

    add_case("markov-chains: fit_ml, 1,000 steps", build_chain_fit_task, 1000)
    add_case("markov-chains: fit_ml, 1,000,000 steps", build_chain_fit_task, 10**6)
    add_case("markov-chains: identify", build_identify_task)
    add_case("markov-chains: cyclic_periods", build_periods_task)

    add_script = partial(add_case, uses_all_cores=True, starts_process=True)
    add_script("startup: import", build_script_task, "import bayeshmm")
    add_script("startup: first fit_ml", build_script_task, startup.FIT_SCRIPT)
    add_script("startup: first NUTS", build_script_task, startup.NUTS_SCRIPT)
    add_script(
        "startup: first fit_ml, empty cache",
        build_script_task,
        startup.FIT_SCRIPT,
        startup.run_with_empty_cache,
    )
    return cases
