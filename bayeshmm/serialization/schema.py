"""The schema of a stored model: every type name and key, its accessor, and its constructor.

The string literals here are the file format, and never change. After a rename in the package,
edit the accessor or the `build` function. A class serves as its own `build` only if it is public,
since the names of its arguments are then fixed. To make a class storable, add one entry.
"""

from collections.abc import Mapping

from bayeshmm.model import DeclaredModel, ObservedChainModel
from bayeshmm.parameters import Prior
from bayeshmm.regression import LinearPredictor
from bayeshmm.serialization.emission_schema import EMISSIONS, get_declared_form
from bayeshmm.serialization.prior_schema import PREDICTOR, PRIORS
from bayeshmm.serialization.records import Accessors, Declaration, Record, Values, validate_keys
from bayeshmm.serialization.transition_schema import TRANSITIONS
from bayeshmm.serialization.values import Codec

_COLUMN_ROLES: Accessors[DeclaredModel] = {
    "by": lambda x: x.by,
    "time": lambda x: x.time,
    "spacing": lambda x: x.spacing,
}
_HMM_ARGUMENTS: Accessors[DeclaredModel] = {
    "states": lambda x: x.states,
    "emission": lambda x: x.emission,
    "transition": lambda x: x.chain.transition,
    "initial": lambda x: x.chain.initial.declaration,
    "order_by": lambda x: x.order_by,
    **_COLUMN_ROLES,
    "silent_start": lambda x: x.silent_start,
}
_MARKOV_CHAIN_ARGUMENTS: Accessors[ObservedChainModel] = {
    # The symbols of the data, which `rename_states` leaves unchanged.
    "states": lambda x: x.variables[0].symbols,
    "transition": lambda x: x.chain.transition,
    "order": lambda x: x.order,
    "initial": lambda x: x.chain.initial.declaration,
    **_COLUMN_ROLES,
}


# Every storable class, by its stored name.
DECLARATIONS: Mapping[str, Declaration] = {
    "HMM": Declaration((DeclaredModel,), Record(_HMM_ARGUMENTS, DeclaredModel)),
    "MarkovChain": Declaration(
        (ObservedChainModel,), Record(_MARKOV_CHAIN_ARGUMENTS, ObservedChainModel)
    ),
    "Predictor": Declaration((LinearPredictor,), PREDICTOR),
    **EMISSIONS,
    **TRANSITIONS,
    **PRIORS,
}


def _describe_declaration(name: str, value: object) -> Values:
    declaration = DECLARATIONS[name]
    stored = {"name": name, "arguments": declaration.arguments.read_values(value)}
    return stored | {
        key: supplement.record.read_values(value)
        for key, supplement in declaration.supplements.items()
        if supplement.is_present(value)
    }


def _build_declaration(stored: Values) -> object:
    name = stored.get("name", "")
    if name not in DECLARATIONS:
        raise ValueError(f"the stored class {name!r:.80} is unknown to this release")
    declaration = DECLARATIONS[name]
    supplements = declaration.supplements
    validate_keys(name, stored, ("name", "arguments", *supplements), optional=supplements)
    value = declaration.arguments.restore(name, stored["arguments"])
    for key, supplement in supplements.items():
        if key in stored:
            value = supplement.record.restore(f"{key!r} of {name}", stored[key], value)
    return value


class ModelCodec(Codec):
    """A codec that also stores the classes that models are made of."""

    def describe_value(self, value: object) -> tuple[str, Values]:
        value = get_declared_form(value)
        for name, declaration in DECLARATIONS.items():
            if type(value) in declaration.classes:
                return "declaration", _describe_declaration(name, value)
        if isinstance(value, Prior):
            from bayeshmm.serialization import pymc_prior_schema  # imports PyMC

            return "PyMC prior", pymc_prior_schema.describe_prior(value)
        return super().describe_value(value)

    def build_value(self, name: str, arguments: Values) -> object:
        if name == "declaration":
            return _build_declaration(arguments)
        if name == "PyMC prior":
            from bayeshmm.serialization import pymc_prior_schema  # imports PyMC

            return pymc_prior_schema.build_prior(arguments)
        return super().build_value(name, arguments)
