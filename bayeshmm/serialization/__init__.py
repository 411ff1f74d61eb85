"""The file format of saved fits: its schema, its migrations, saving and loading."""

from bayeshmm.serialization.loading import load_fit
from bayeshmm.serialization.saving import save_fit

__all__ = ["load_fit", "save_fit"]
