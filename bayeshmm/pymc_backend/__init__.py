"""The trellis as PyTensor Ops, the `HiddenMarkov` distribution, and graph compilation.

Importing this package imports PyMC, so other packages import it inside functions. The modules,
from the top layer down:

- `distribution`, `arguments`: `HiddenMarkov` and the validation of its arguments
- `random_variable`: its graphs for simulation and for the log density
- `emission_density`: the (T, K) log emission densities, with missing values
- `log_density`, `compiling`: compiled and interpreted functions from graphs
- `wrapped_distributions`: priors with another dtype or support point
- `tensors`: inspection of tensors while a graph is built
- `trellis_ops`, `array_ops`, `kernel_op`, `jax_dispatch`: the Ops that call Numba kernels
- `pymc_internals`, `pytensor_internals`: every use of those libraries' private APIs
"""

from bayeshmm.pymc_backend.arguments import (
    check_observed_values,
    convert_initial,
    find_time_varying,
)
from bayeshmm.pymc_backend.compiling import ArrayFunction, evaluate_graph, use_float64
from bayeshmm.pymc_backend.distribution import HiddenMarkov
from bayeshmm.pymc_backend.emission_density import build_log_emission, get_emission_columns
from bayeshmm.pymc_backend.log_density import CompiledLogDensity, build_log_density_terms
from bayeshmm.pymc_backend.random_variable import (
    DENSE_STRUCTURE,
    ChainStructure,
    HiddenMarkovRV,
    build_bounds,
)
from bayeshmm.pymc_backend.tensors import (
    get_current_shape,
    get_current_value,
    is_discrete,
    require_length,
)
from bayeshmm.pymc_backend.wrapped_distributions import (
    cast_distribution,
    set_support_point,
    upcast_distribution,
)

__all__ = [
    "DENSE_STRUCTURE",
    "ArrayFunction",
    "ChainStructure",
    "CompiledLogDensity",
    "HiddenMarkov",
    "HiddenMarkovRV",
    "build_bounds",
    "build_log_density_terms",
    "build_log_emission",
    "cast_distribution",
    "check_observed_values",
    "convert_initial",
    "evaluate_graph",
    "find_time_varying",
    "get_current_shape",
    "get_current_value",
    "get_emission_columns",
    "is_discrete",
    "require_length",
    "set_support_point",
    "upcast_distribution",
    "use_float64",
]
