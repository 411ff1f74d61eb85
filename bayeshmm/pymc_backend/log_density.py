"""A PyMC model's log density and gradient, as one compiled function of a flat vector."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from itertools import pairwise

import numba
import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.compile.mode import NUMBA
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FrozenFunctionGraph, FunctionGraph
from pytensor.graph.replace import clone_replace, graph_replace
from pytensor.graph.rewriting.basic import in2out, node_rewriter
from pytensor.graph.traversal import io_toposort
from pytensor.scalar import identity
from pytensor.tensor import TensorVariable
from pytensor.tensor.basic import Split
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise

from bayeshmm.cancellation import raise_if_cancelled
from bayeshmm.numba_internals import Dispatcher
from bayeshmm.pymc_backend.compiling import evaluate_graph, use_float64
from bayeshmm.pymc_backend.kernel_op import Tensors
from bayeshmm.pymc_backend.pymc_internals import conditional_logp, rewrite_pregrad
from bayeshmm.pymc_backend.pytensor_internals import build_nogil_function
from bayeshmm.trellis.compiling import compile_signature
from bayeshmm.types import Floats

# Maps an unconstrained vector to the free variables by name, and the log Jacobian.
type ConstrainFunction = Callable[
    [TensorVariable], tuple[Mapping[str, TensorVariable], TensorVariable]
]


@node_rewriter([Split])
def _replace_split_with_slices(_: FunctionGraph, node: Apply) -> Tensors | None:
    """Avoid `np.split`, the gradient of a concatenation, which takes Numba 2 s to compile."""
    array, sizes = node.inputs
    if not isinstance(sizes, Constant):
        return None
    leading_axes, bounds = (slice(None),) * node.op.axis, [0, *np.cumsum(sizes.data).tolist()]
    return [array[(*leading_axes, slice(start, stop))] for start, stop in pairwise(bounds)]


@node_rewriter([CAReduce])
def _make_reduction_fusable(_: FunctionGraph, node: Apply) -> Tensors | None:
    """Avoid an unfused reduction of a matrix, whose sort of strides takes Numba 3 s to compile."""
    (array,) = node.inputs
    if array.ndim < 2 or isinstance(array.owner_op, Elemwise):
        return None
    return [node.op(Elemwise(identity)(array))]


_REWRITES = (
    NUMBA.provided_optimizer.including("local_check_parameter_to_ninf_switch")
    # Sharing the factorization of a small matrix gains nothing, and takes 6 s more to compile.
    .excluding("reuse_decomposition_multiple_solves")
    .register(
        (in2out(_replace_split_with_slices), 1.9),  # before PyTensor's specialization
        (in2out(_make_reduction_fusable), 99.9),  # just before its loop fusion
    )
)


@lru_cache(maxsize=64)
def _compile_graph(frozen_graph: FrozenFunctionGraph) -> Dispatcher:
    """Return the function of a scalar graph's value, and of its gradient by the first input."""
    graph = frozen_graph.unfreeze()
    log_density = rewrite_pregrad(graph.outputs[0].copy())
    gradient = pt.grad(log_density, graph.inputs[0])
    return build_nogil_function(graph.inputs, [log_density, gradient], _REWRITES)


def _find_data_subgraphs(output: TensorVariable, inputs: Tensors) -> list[Variable]:
    """Return the largest subgraphs that depend on shared data and not on `inputs`."""
    input_dependent, data_dependent = set(inputs), set()
    subgraphs: dict[Variable, None] = {}  # an ordered set

    def is_data(variable: Variable) -> bool:
        return variable in data_dependent or isinstance(variable, SharedVariable)

    for node in io_toposort(inputs, [output]):
        if input_dependent.intersection(node.inputs):
            input_dependent.update(node.outputs)
            for variable in filter(is_data, node.inputs):
                # Broadcasting stays in the compiled graph, where the rewrites can exploit it.
                while isinstance(variable.owner_op, DimShuffle):
                    variable = variable.owner.inputs[0]
                subgraphs[variable] = None
        elif any(map(is_data, node.inputs)):
            data_dependent.update(node.outputs)
    return [variable for variable in subgraphs if not isinstance(variable, Constant)]


def _get_root_cause(error: BaseException) -> BaseException:
    return error if error.__cause__ is None else _get_root_cause(error.__cause__)


def build_log_density_terms(model: pm.Model, values: Mapping[str, TensorVariable]) -> Tensors:
    """Return the log prior and the log-likelihood of `model` at its free variables' `values`."""
    free = {variable: variable.type() for variable in model.free_RVs}
    observed = {variable: model.rvs_to_values[variable] for variable in model.observed_RVs}
    terms = conditional_logp(free | observed)
    totals = [sum(terms[value].sum() for value in group.values()) for group in (free, observed)]
    replacements = {
        placeholder: placeholder.type.filter_variable(values[variable.name])
        for variable, placeholder in free.items()
    }
    return graph_replace(totals, replacements)


class CompiledLogDensity:
    """A model's log density as a function of `size` unconstrained coordinates.

    Subgraphs that depend only on shared data are evaluated once, here. The rest is compiled once
    for each graph structure, so a model with other data, of any length, reuses the machine code.
    """

    @use_float64()
    def __init__(self, model: pm.Model, size: int, constrain: ConstrainFunction) -> None:
        point = pt.vector("point", shape=(size,))
        # 0 or 1 for the prior and for the Jacobian, so that one compilation serves every objective.
        weights = pt.vector("weights", shape=(2,))
        values, log_jacobian = constrain(point)
        log_prior, log_likelihood = build_log_density_terms(model, values)
        log_density = log_likelihood + weights[0] * log_prior + weights[1] * log_jacobian
        data = _find_data_subgraphs(log_density, [point, weights])
        self._data = [
            np.array(value, order="C") if isinstance(variable, TensorVariable) else value
            for variable, value in zip(data, evaluate_graph(data), strict=True)
        ]
        placeholders = [variable.type() for variable in data]
        log_density = clone_replace(log_density, dict(zip(data, placeholders, strict=True)))
        self._function = _compile_graph(
            FrozenFunctionGraph.from_io([point, weights, *placeholders], [log_density])
        )
        arguments = (np.zeros(size), np.ones(2), *self._data)
        compile_signature(self._function, tuple(map(numba.typeof, arguments)))
        # The first call compiles PyTensor's BLAS lookups, which are never cached. It is outside
        # `compile_signature`, so that not every process prints the compilation notice.
        self._function(*arguments)

    def get_value_and_gradient(
        self, *, prior: bool, jacobian: bool
    ) -> Callable[[Floats], tuple[float, Floats]]:
        """Return the thread-safe function from a point to its log density and gradient."""
        function, arguments = self._function, (np.array([prior, jacobian], float), *self._data)

        def compute_value_and_gradient(point: Floats) -> tuple[float, Floats]:
            raise_if_cancelled()
            try:
                value, gradient = function(point, *arguments)
            except SystemError as error:
                # Numba runs Python code to return an array, and wraps a KeyboardInterrupt there.
                raise _get_root_cause(error) from None
            return float(value), gradient

        return compute_value_and_gradient
