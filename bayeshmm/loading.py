"""`load`: the public function that reads a saved fit."""

import os
from typing import TYPE_CHECKING

from bayeshmm.fit import Fit
from bayeshmm.model_wrapper import ModelWrapper, get_declared_model
from bayeshmm.serialization import load_fit

if TYPE_CHECKING:
    import pymc as pm


def load(path: str | os.PathLike[str], model: "ModelWrapper | pm.Model | None" = None) -> Fit:
    """Read a file that `Fit.save` wrote, in this or any earlier release. Nothing in it is executed.

    Parameters
    ----------
    path : str or path-like
    model : HMM, MarkovChain or pymc.Model, optional
        The model that was fitted. It is required if it has user-defined components, such as a
        family, and for a fit from `Fit.from_pymc`.

    Returns
    -------
    Fit

    Raises
    ------
    ValueError
        If the file is truncated, damaged, of a newer format or not a saved fit, or if `model`
        gives the saved draws another log prior or log-likelihood.
    """
    unwrapped = get_declared_model(model) if isinstance(model, ModelWrapper) else model
    return Fit(load_fit(path, unwrapped))
