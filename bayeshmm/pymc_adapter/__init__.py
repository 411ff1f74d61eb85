"""The `Model` protocol for a user's own PyMC model, which `Fit.from_pymc` builds on.

Importing this package imports PyMC. The modules, from the top layer down:

- `conversion`: the entry points, which read the model and its draws
- `adapter`: `PyMCModelAdapter`
- `parameter_table`: the variables that a fit reports, with their dimensions
- `relabeling`: the permutation of each draw, and the search for the variables' state axes
- `snapshot`: a frozen copy of the model's graph, evaluated for batches of draws
"""

from bayeshmm.pymc_adapter.adapter import PyMCModelAdapter
from bayeshmm.pymc_adapter.conversion import adapt_pymc_model, restore_pymc_fit

__all__ = ["PyMCModelAdapter", "adapt_pymc_model", "restore_pymc_fit"]
