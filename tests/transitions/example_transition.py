"""An example of a new kind of transition, written against the `Transition` interface alone."""

from copy import replace

import numpy as np

from bayeshmm.parameters import Parameter, Parameters, convert_setting, priors
from bayeshmm.transitions import Transition, TransitionStructure, TransitionValues


class Ring(Transition):
    """States on a ring. At each step, the chain advances by one with probability `advance`."""

    def __init__(self, advance=None):
        self.settings = {"advance": convert_setting("advance", advance)}

    def resolve_priors(self, data, states, start):
        default = priors.Beta(np.array(2.0), np.array(2.0))
        advance = Parameter.from_setting("advance", "unit", {}, self.settings["advance"], default)
        identity = np.eye(len(states), dtype=bool)
        structure = TransitionStructure(support=identity | np.roll(identity, 1, axis=1))
        return replace(self, parameters=Parameters.from_parameters(advance), structure=structure)

    def compute_transition_values(self, parameters, data, xp):
        advance = parameters["advance"][..., None, None]
        identity = np.eye(len(self.structure.support))
        return TransitionValues((1 - advance) * identity + advance * np.roll(identity, 1, axis=1))
