"""Parameters as the variables of a PyMC model. Importing this module imports PyMC."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pytensor.tensor import TensorVariable

from bayeshmm.parameters.constraints import Constraint
from bayeshmm.parameters.priors import Prior
from bayeshmm.pymc_backend import cast_distribution, set_support_point
from bayeshmm.pymc_backend.pymc_internals import Transform
from bayeshmm.types import Floats


class ConstraintTransform(Transform):
    """A constraint's bijection. It computes in float64, and returns the dtype of its input."""

    name = "free"

    def __init__(self, constraint: Constraint) -> None:
        self.constraint = constraint
        self.ndim_supp = len(constraint.shape)

    def forward(self, value: TensorVariable, *_: TensorVariable) -> TensorVariable:
        return self.constraint.unconstrain_value(value.astype("float64"), pt).astype(value.dtype)

    def backward(self, value: TensorVariable, *_: TensorVariable) -> TensorVariable:
        constrained = self.constraint.constrain_coordinates(value.astype("float64"), pt)
        return constrained.astype(value.dtype)

    def log_jac_det(self, value: TensorVariable, *_: TensorVariable) -> TensorVariable:
        return self.constraint.compute_log_jacobian(value.astype("float64"), pt)


def register_data(name: str, value: ArrayLike) -> TensorVariable:
    """Add `pm.Data` of a fixed shape, so that compiled code can be reused for other values."""
    array = np.array(value, dtype=np.float64)
    return pm.Data(name, array, shape=array.shape)


def register_free_variable(
    name: str,
    prior: Prior,
    constraint: Constraint,
    dims: tuple[str, ...],
    support_point: Floats | None,
    sampler_dtype: str,
) -> TensorVariable:
    """Add a free variable of `sampler_dtype` to the current PyMC model, and return it as float64.

    PyMC's samplers accept only free variables of the dtype `floatX`.
    """
    arguments = {key: register_data(f"{name}_prior_{key}", x) for key, x in prior.arguments.items()}
    dist = prior.build_distribution(constraint.shape, **arguments)
    if support_point is not None:
        dist = set_support_point(dist, support_point)
    if dist.dtype != sampler_dtype:
        dist = cast_distribution(dist, sampler_dtype)
    variable = pm.modelcontext(None).register_rv(
        dist, name, dims=dims, default_transform=ConstraintTransform(constraint)
    )
    return variable.astype("float64")


def build_constrained_tensors(
    constraints: Mapping[str, Constraint], coordinates: TensorVariable
) -> tuple[dict[str, TensorVariable], TensorVariable]:
    """Return each parameter's tensor and the log Jacobian, for a vector of `coordinates`.

    The constraints' numeric fields become shared variables, which a PyMC transform cannot hold.
    """
    values, log_jacobians, start = {}, [], 0
    for name, constraint in constraints.items():
        arrays = {key: np.asarray(getattr(constraint, key)) for key in constraint.numeric_fields}
        shared = {key: pytensor.shared(array, shape=array.shape) for key, array in arrays.items()}
        symbolic, part = replace(constraint, **shared), coordinates[start : start + constraint.size]
        values[name] = symbolic.constrain_coordinates(part, pt)
        log_jacobians.append(symbolic.compute_log_jacobian(part, pt))
        start += constraint.size
    return values, pt.add(*log_jacobians)
