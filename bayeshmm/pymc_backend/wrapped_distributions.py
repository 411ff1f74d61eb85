"""PyMC distributions that wrap another one, to change its dtype or its support point."""

import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Constant
from pytensor.graph.replace import clone_replace, graph_replace
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable

from bayeshmm.pymc_backend.kernel_op import Tensors
from bayeshmm.pymc_backend.pymc_internals import (
    SymbolicRandomVariable,
    copy_distribution_name,
    register_log_density,
    register_support_point,
    support_point,
)
from bayeshmm.types import Floats


class _WrapperRV(SymbolicRandomVariable):
    """An Op whose first input is a distribution, and that prints like that distribution."""

    @classmethod
    def wrap_distribution(
        cls, dist: TensorVariable, dtype: str, *others: TensorVariable
    ) -> TensorVariable:
        """Return the output, of `dtype`, of this Op applied to `dist` and `others`."""
        inputs = [variable.type() for variable in (dist, *others)]
        op = cls(inputs, [inputs[0].copy().astype(dtype)], ndim_supp=dist.owner.op.ndim_supp)
        copy_distribution_name(dist.owner.op, op)
        return op(dist, *others)

    def dist_params(self, node: Apply) -> Tensors:
        wrapped = node.inputs[0].owner
        return list(wrapped.op.dist_params(wrapped))


class CastRV(_WrapperRV):
    """Its input, cast to another float dtype."""


class SupportPointRV(_WrapperRV):
    """Its first input, with its second as the support point."""


def cast_distribution(dist: TensorVariable, dtype: str) -> TensorVariable:
    """Return the same distribution with values of `dtype`."""
    return CastRV.wrap_distribution(dist, dtype)


def upcast_distribution(dist: TensorVariable) -> TensorVariable:
    """Return the same distribution with float64 values and a float64 density.

    Whatever `floatX` is, PyTensor stores a Python float as float32 if that is exact, and then
    computes terms such as log(sigma) in float32.
    """
    is_float64 = dist.dtype == "float64" and not _find_float32_constants(dist)
    return dist if is_float64 else cast_distribution(dist, "float64")


def set_support_point(dist: TensorVariable, point: Floats) -> TensorVariable:
    """Return the same distribution, with `point` as the initial value of PyMC's samplers.

    An `initval` would do the same, but PyMC cannot clone a model that has one, which `pm.do`,
    `pm.observe` and `pm.compute_log_likelihood` need.
    """
    return SupportPointRV.wrap_distribution(dist, dist.dtype, pt.constant(point))


def _find_float32_constants(variable: TensorVariable) -> list[Constant]:
    constants = (v for v in ancestors([variable]) if isinstance(v, Constant))
    return [v for v in constants if getattr(v, "dtype", None) == "float32"]


@register_log_density(CastRV)
def _build_cast_log_density(
    op: CastRV, values: Tensors, dist: TensorVariable, **_: object
) -> TensorVariable:
    value = values[0].astype("float64")
    placeholder = value.type()
    log_density = pm.logp(dist, placeholder)
    if values[0].dtype == "float64":
        constants = _find_float32_constants(log_density)
        upcast_constants = {v: pt.constant(v.data, dtype="float64") for v in constants}
        log_density = clone_replace(log_density, upcast_constants, rebuild_strict=False)
    return graph_replace(log_density, {placeholder: value}, strict=False)


@register_support_point(CastRV)
def _cast_support_point(op: CastRV, rv: TensorVariable, dist: TensorVariable) -> TensorVariable:
    return support_point(dist).astype(rv.dtype)


@register_log_density(SupportPointRV)
def _build_wrapped_log_density(
    op: SupportPointRV, values: Tensors, dist: TensorVariable, point: TensorVariable, **_: object
) -> TensorVariable:
    return pm.logp(dist, values[0])


@register_support_point(SupportPointRV)
def _get_support_point(
    op: SupportPointRV, rv: TensorVariable, dist: TensorVariable, point: TensorVariable
) -> TensorVariable:
    return point
