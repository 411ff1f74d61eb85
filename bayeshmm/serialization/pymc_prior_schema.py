"""PyMC priors with constant parameters, as the name and the arguments of their `.dist()`."""

import numpy as np
import pymc as pm
from pytensor.tensor import TensorVariable

from bayeshmm.parameters import Prior
from bayeshmm.parameters.pymc_priors import PyMCPrior
from bayeshmm.pymc_backend import evaluate_graph
from bayeshmm.pymc_backend.pymc_internals import TruncatedRV, rvs_in_graph, split_truncated
from bayeshmm.serialization.records import UnstorableError, Values, validate_keys
from bayeshmm.types import Floats

# The arguments of each distribution, in the order of its Op's inputs. "_" skips an input.
_ARGUMENTS = {
    "Beta": "alpha beta",
    "Cauchy": "alpha beta",
    "Dirichlet": "a",
    "ExGaussian": "mu sigma nu",
    "Exponential": "scale",
    "Flat": "",
    "Gamma": "alpha beta",
    "Gumbel": "mu beta",
    "HalfCauchy": "beta",
    "HalfFlat": "",
    "HalfNormal": "_ sigma",
    "HalfStudentT": "nu sigma",
    "InverseGamma": "alpha beta",
    "Kumaraswamy": "a b",
    "Laplace": "mu b",
    "LogNormal": "mu sigma",
    "Logistic": "mu s",
    "Moyal": "mu sigma",
    "Normal": "mu sigma",
    "Pareto": "alpha m",
    "SkewNormal": "mu sigma alpha",
    "StudentT": "nu mu sigma",
    "Triangular": "lower c upper",
    "TruncatedNormal": "mu sigma lower upper",
    "Uniform": "lower upper",
    "VonMises": "mu kappa",
    "Wald": "mu lam alpha",
    "Weibull": "alpha beta",
}
_KEYS = ("name", "arguments", "shape", "bounds", "from_data")


def _evaluate_constant(tensor: TensorVariable) -> Floats:
    if rvs_in_graph(tensor):
        raise UnstorableError("a prior has a random parameter")
    return np.asarray(evaluate_graph(tensor), dtype=np.float64)


def describe_prior(prior: Prior) -> Values:
    """Return the stored form of a PyMC prior, or raise `UnstorableError` if it has none."""
    if type(prior) is not PyMCPrior:
        raise UnstorableError(f"a prior of type {type(prior).__name__} cannot be saved")
    node, bounds = prior.variable.owner, None
    if isinstance(node.op, TruncatedRV):
        base, lower, upper = split_truncated(prior.variable)
        node, bounds = base.owner, [_evaluate_constant(lower), _evaluate_constant(upper)]
    name = next((n for n in _ARGUMENTS if isinstance(node.op, getattr(pm, n))), None)
    values = [] if name is None else node.op.dist_params(node)
    if name is None or len(values) != len(keys := _ARGUMENTS[name].split()):
        raise UnstorableError(f"the prior {node.op} has no stored form")
    arguments = {key: _evaluate_constant(value) for key, value in zip(keys, values, strict=True)}
    arguments.pop("_", None)
    if name == "Gamma":  # the Op takes the scale, and the file stores the rate
        arguments["beta"] = 1 / arguments["beta"]
    shape = tuple(map(int, np.shape(prior.get_center())))
    stored = {"name": name, "arguments": arguments, "shape": shape, "bounds": bounds}
    return stored | {"from_data": prior.from_data}


def build_prior(stored: Values) -> PyMCPrior:
    """Return the prior that `describe_prior` described as `stored`."""
    validate_keys("PyMC prior", stored, _KEYS)
    name, arguments, bounds = stored["name"], stored["arguments"], stored["bounds"]
    if name not in _ARGUMENTS:
        raise ValueError(f"the stored prior {name!r:.80} is unknown to this release")
    keys = [key for key in _ARGUMENTS[name].split() if key != "_"]
    validate_keys(f"PyMC prior {name}", arguments, keys)
    arrays = {key: np.asarray(value, dtype=np.float64) for key, value in arguments.items()}
    # PyMC expects None, and not infinity, for an absent bound.
    arrays = {
        key: x
        for key, x in arrays.items()
        if key not in ("lower", "upper") or not np.isinf(x).all()
    }
    variable = getattr(pm, name).dist(**arrays, shape=stored["shape"] or None)
    if bounds is not None:
        variable = pm.Truncated.dist(variable, *(None if np.isinf(b).all() else b for b in bounds))
    return PyMCPrior(variable, from_data=stored["from_data"])
