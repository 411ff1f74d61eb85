"""The assembly of a declared model's `pm.Model`. PyMC is imported only when one is built."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from bayeshmm.parameters import Parameters
from bayeshmm.state_mapping import StateMapping
from bayeshmm.transitions import ChainTensors
from bayeshmm.types import Floats, Integers

if TYPE_CHECKING:
    import pymc as pm
    from pytensor.tensor import TensorVariable

_CANNOT_SIMULATE_MESSAGE = (
    "the PyMC model of an autoregressive HMM holds the observed lags, so it scores but cannot "
    "simulate; use Fit.sample_predictive, Fit.simulate or HMM.sample_prior_predictive"
)


class ObservedVariableInputs(NamedTuple):
    """The inputs of the `HiddenMarkov` variable `y`."""

    chain: ChainTensors
    emissions: list[TensorVariable]
    lengths: TensorVariable
    values: Floats  # NaN where missing
    emission_states: Integers | None = None  # as in `ChainStructure`
    known_states: Integers | None = None
    has_observed_lags: bool = False  # whether the emissions hold lagged data as constants


def assemble_pymc_model(
    parameters: Parameters,
    mapping: StateMapping,
    build_inputs: Callable[[dict[str, TensorVariable]], ObservedVariableInputs],
) -> pm.Model:
    """Return a model with the priors of `parameters`, and `y` built from their tensors."""
    import pymc as pm

    from bayeshmm.pymc_backend import DENSE_STRUCTURE, ChainStructure, HiddenMarkov, use_float64

    with use_float64() as sampler_dtype, pm.Model(coords=parameters.coords, model=None) as model:
        tensors = {
            name: parameter.register_variable(sampler_dtype)
            for name, parameter in parameters.items()
            if not parameter.is_derived
        }
        inputs = build_inputs(tensors)
        initial, transition, operator = inputs.chain
        structure = DENSE_STRUCTURE
        known_states: np.ndarray | None = inputs.known_states
        if operator is not None or not mapping.is_identity:
            structure = ChainStructure(inputs.emission_states, operator, mapping.n_trellis_states)
            if known_states is not None:
                known_states = mapping.build_known_state_mask(known_states)
        is_missing = np.isnan(inputs.values)
        values = np.where(is_missing, 0.0, inputs.values)
        HiddenMarkov(
            "y",
            initial=initial,
            transition=transition,
            emission=inputs.emissions[0] if len(inputs.emissions) == 1 else inputs.emissions,
            lengths=inputs.lengths,
            known_states=None if known_states is None else pm.Data("known_states", known_states),
            missing=pm.Data("missing", is_missing),
            observed=pm.Data("y_data", values, shape=(None, *values.shape[1:])),
            _structure=structure,
            _cannot_simulate=_CANNOT_SIMULATE_MESSAGE if inputs.has_observed_lags else None,
        )
    return model
