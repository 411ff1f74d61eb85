"""Inspection of tensors while a graph is built: values, shapes, and patterns worth rewriting."""

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.mode import Mode
from pytensor.compile.ops import TypeCastingOp
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import explicit_graph_inputs
from pytensor.scalar import Cast, Exp, Identity
from pytensor.tensor import TensorVariable
from pytensor.tensor.shape import SpecifyShape
from pytensor.tensor.special import Softmax, log_softmax
from pytensor.tensor.subtensor import AdvancedSubtensor

from bayeshmm.global_state import GLOBAL_STATE_LOCK
from bayeshmm.pymc_backend.array_ops import LogSoftmax
from bayeshmm.pymc_backend.pymc_internals import constant_fold, rvs_in_graph
from bayeshmm.validation import SUM_TOLERANCE

_INTERPRETED_MODE = Mode(linker="py", optimizer=None)


def get_current_value(tensor: TensorVariable) -> np.ndarray | None:
    """Return the value of a constant, of `pm.Data` or of a function of them; otherwise None."""
    if isinstance(tensor, Constant):
        return np.asarray(tensor.data)
    if isinstance(tensor, SharedVariable):
        return np.asarray(tensor.get_value(borrow=True))
    if any(True for _ in explicit_graph_inputs([tensor])) or rvs_in_graph(tensor):
        return None
    with GLOBAL_STATE_LOCK:
        return np.asarray(tensor.eval(mode=_INTERPRETED_MODE))


def get_current_length(tensor: TensorVariable, axis: int) -> int | None:
    """Return the length of `axis` with the current data, or None if it depends on an input."""
    if (static_length := tensor.type.shape[axis]) is not None:
        return int(static_length)
    if isinstance(tensor, SharedVariable):
        return int(tensor.get_value(borrow=True).shape[axis])
    value = get_current_value(tensor.shape[axis])
    if value is None:
        (length,) = constant_fold([tensor.shape[axis]], raise_not_constant=False)
        value = get_current_value(pt.as_tensor_variable(length))
    return None if value is None else int(value)


def get_current_shape(tensor: TensorVariable) -> tuple[int | None, ...]:
    """Return `get_current_length` of every axis."""
    return tuple(get_current_length(tensor, axis) for axis in range(tensor.ndim))


def is_discrete(tensor: TensorVariable) -> bool:
    """Return whether `tensor` has an integer or boolean dtype."""
    return np.dtype(tensor.dtype).kind in "biu"


def require_length(name: str, tensor: TensorVariable, axis: int) -> int:
    """Return the current length of `axis`, or raise a ValueError about the argument `name`."""
    if (length := get_current_length(tensor, axis)) is None:
        raise ValueError(
            f"the length of axis {axis} of {name} must be known when the graph is built; "
            "declare it with pt.specify_shape"
        )
    return length


def is_elementwise(tensor: TensorVariable, scalar_op: type) -> bool:
    """Return whether `tensor` is the result of an elementwise `scalar_op`."""
    return isinstance(getattr(tensor.owner_op, "scalar_op", None), scalar_op)


def _is_identity(tensor: TensorVariable) -> bool:
    """Return whether `tensor` equals its input, up to its static type or a cast from float32."""
    if is_elementwise(tensor, Cast):
        return (tensor.owner.inputs[0].dtype, tensor.dtype) == ("float32", "float64")
    is_type_change = isinstance(tensor.owner_op, SpecifyShape | TypeCastingOp)
    return is_type_change or is_elementwise(tensor, Identity)


def _skip_identities(tensor: TensorVariable) -> TensorVariable:
    while _is_identity(tensor):
        tensor = tensor.owner.inputs[0]
    return tensor


def _is_row_softmax(tensor: TensorVariable) -> bool:
    return isinstance(tensor.owner_op, Softmax) and tensor.owner_op.axis == (tensor.ndim - 1,)


def split_gather(stack: TensorVariable) -> tuple[TensorVariable, TensorVariable | None]:
    """Return the operands of a `stack` built as `matrices[index]`, or else (`stack`, None)."""
    source = _skip_identities(stack)
    if isinstance(source.owner_op, AdvancedSubtensor) and source.owner_op.idx_list == (0,):
        matrices, index = source.owner.inputs
        if index.ndim == 1 and index.dtype != "bool":
            nonnegative_index = index + (index < 0) * matrices.shape[0]
            return matrices.astype(stack.dtype), nonnegative_index.astype("int64")
    return stack, None


def build_normalization_check(probabilities: TensorVariable) -> TensorVariable:
    """Return a boolean tensor: whether the last axis of `probabilities` sums to 1."""
    probabilities = split_gather(probabilities)[0] if probabilities.ndim > 1 else probabilities
    if _is_row_softmax(_skip_identities(probabilities)):
        return pt.constant(np.True_)
    return abs(probabilities.sum(axis=-1) - 1) <= SUM_TOLERANCE


def build_stable_log(probabilities: TensorVariable) -> TensorVariable:
    """Return the logarithm, with a finite gradient at 0 and no underflow after a softmax or exp."""
    source = _skip_identities(probabilities)
    if source.ndim == 3 and _is_row_softmax(source) and (n_states := source.type.shape[-1]):
        return LogSoftmax(n_states)(source.owner.inputs[0])[0]
    if isinstance(source.owner_op, Softmax):
        return log_softmax(source.owner.inputs[0].astype("float64"), axis=source.owner_op.axis)
    if is_elementwise(source, Exp):
        return source.owner.inputs[0].astype("float64")
    is_zero = pt.eq(probabilities, 0)
    return pt.switch(is_zero, -np.inf, pt.log(pt.switch(is_zero, 1.0, probabilities)))
