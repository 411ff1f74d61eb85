"""Every use of PyMC beyond its top-level namespace, which is the only part it keeps stable.

PyMC has an upper version bound for the sake of this module. Before raising it, run
`tests/pymc_backend/test_private_apis.py`.
"""

from pymc.distributions.dist_math import check_parameters
from pymc.distributions.distribution import SymbolicRandomVariable, _support_point, support_point
from pymc.distributions.mixture import MixtureRV
from pymc.distributions.multivariate import PrecisionMvNormalRV
from pymc.distributions.shape_utils import (
    _change_dist_size,
    change_dist_size,
    convert_shape,
    convert_size,
    rv_size_is_none,
)
from pymc.distributions.transforms import _default_transform
from pymc.distributions.truncated import TruncatedRV
from pymc.logprob.abstract import _logprob
from pymc.logprob.basic import conditional_logp
from pymc.logprob.transforms import CircularTransform, Transform
from pymc.logprob.utils import CheckParameterValue
from pymc.pytensorf import (
    collect_default_updates,
    constant_fold,
    reseed_rngs,
    rewrite_pregrad,
    rvs_in_graph,
)
from pymc.util import check_dist_not_registered
from pytensor.graph.op import Op
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.op import RandomVariable

__all__ = [
    "CheckParameterValue",
    "CircularTransform",
    "MixtureRV",
    "PrecisionMvNormalRV",
    "SymbolicRandomVariable",
    "Transform",
    "TruncatedRV",
    "change_dist_size",
    "check_dist_not_registered",
    "check_parameters",
    "collect_default_updates",
    "conditional_logp",
    "constant_fold",
    "convert_shape",
    "convert_size",
    "copy_distribution_name",
    "get_default_transform",
    "get_distribution_name",
    "is_random_variable",
    "register_log_density",
    "register_resize",
    "register_support_point",
    "reseed_rngs",
    "rewrite_pregrad",
    "rv_size_is_none",
    "rvs_in_graph",
    "set_distribution_name",
    "split_truncated",
    "support_point",
]

# Decorator factories that take an Op class, and implement `pm.logp`, `change_dist_size` and
# `support_point` for it.
register_log_density = _logprob.register
register_resize = _change_dist_size.register
register_support_point = _support_point.register


def is_random_variable(variable: object) -> bool:
    """Return whether `variable` is the output of a PyMC distribution."""
    return isinstance(getattr(variable, "owner_op", None), RandomVariable | SymbolicRandomVariable)


def get_distribution_name(variable: TensorVariable) -> str:
    """Return the name under which PyMC prints the distribution of `variable`."""
    op = variable.owner.op
    return str(getattr(op, "_print_name", [op])[0])


def set_distribution_name(op_class: type[Op], name: str) -> None:
    """Make PyMC print the variables of `op_class` as `name`, in text and in LaTeX."""
    op_class._print_name = (name, f"\\operatorname{{{name}}}")


def copy_distribution_name(source: Op, target: Op) -> None:
    """Make PyMC print the variables of `target` like those of `source`."""
    target._print_name = source._print_name


def get_default_transform(variable: TensorVariable) -> Transform | None:
    """Return the transform with which PyMC would sample `variable`, if any."""
    return _default_transform(variable.owner.op, variable)


def split_truncated(
    variable: TensorVariable,
) -> tuple[TensorVariable, TensorVariable, TensorVariable]:
    """Return the base distribution and the lower and upper bounds of a `TruncatedRV` variable."""
    *inputs, lower, upper = variable.owner.inputs
    return variable.owner.op.base_rv_op.make_node(*inputs).default_output(), lower, upper
