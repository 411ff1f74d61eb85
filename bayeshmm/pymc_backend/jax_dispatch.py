"""The JAX implementations of the Ops, mostly as host callbacks to the same Numba kernels."""

from collections.abc import Callable, Sequence

import jax
import numpy as np
from pytensor.gradient import disconnected_type
from pytensor.graph.basic import Apply
from pytensor.graph.fg import FunctionGraph
from pytensor.link.jax.dispatch import jax_funcify

from bayeshmm.pymc_backend.array_ops import LogSoftmax, Transposition
from bayeshmm.pymc_backend.kernel_op import KernelOp, build_python_function
from bayeshmm.pymc_backend.trellis_ops import Forward

type Arrays = Sequence[jax.Array]
type JaxFunction = Callable[..., jax.Array | Arrays]


@jax_funcify.register(KernelOp)
def _convert_to_callback(op: KernelOp, node: Apply, **_: object) -> JaxFunction:
    dtypes = [output.dtype for output in node.outputs]

    def run_on_host(*inputs: jax.Array) -> list[np.ndarray]:
        results = build_python_function(op)(*map(np.asarray, inputs))
        return list(results) if isinstance(results, tuple) else [results]

    def call_host(*inputs: jax.Array) -> jax.Array | Arrays:
        shapes = op.infer_shape(node, [np.shape(x) for x in inputs])
        output_types = list(map(jax.ShapeDtypeStruct, shapes, dtypes, strict=True))
        outputs = jax.pure_callback(run_on_host, output_types, *inputs, vmap_method="sequential")
        return tuple(outputs) if len(outputs) > 1 else outputs[0]

    return call_host


@jax_funcify.register(LogSoftmax)
def _convert_log_softmax(op: LogSoftmax, **_: object) -> JaxFunction:
    return lambda logits: (jax.nn.log_softmax(logits), jax.nn.softmax(logits))


@jax_funcify.register(Transposition)
def _convert_transposition(op: Transposition, **_: object) -> JaxFunction:
    return jax.numpy.transpose


@jax_funcify.register(Forward)
def _convert_forward(op: Forward, node: Apply, **_: object) -> JaxFunction:
    """Return the callback with the Op's pullback as its VJP, since JAX does the differentiation."""
    inputs, outputs = [x.type() for x in node.inputs], [x.type() for x in node.outputs]
    cotangent = outputs[0].type()
    gradients = op.pullback(
        inputs, outputs, [cotangent, *(disconnected_type() for _ in outputs[1:])]
    )
    float_indices = [i for i, x in enumerate(inputs) if x.dtype == "float64"]
    run_backward = jax_funcify(
        FunctionGraph([*inputs, *outputs, cotangent], [gradients[i] for i in float_indices])
    )
    run_forward = _convert_to_callback(op, node)

    def run_with_residuals(*values: jax.Array) -> tuple[Arrays, Arrays]:
        results = run_forward(*values)
        return results, (*values, *results)

    def compute_vjp(residuals: Arrays, cotangents: Arrays) -> tuple[jax.Array | None, ...]:
        by_index = dict(zip(float_indices, run_backward(*residuals, cotangents[0]), strict=True))
        return tuple(by_index.get(i) for i in range(len(inputs)))

    function = jax.custom_vjp(run_forward)
    function.defvjp(run_with_residuals, compute_vjp)
    return function
