"""Read any array, list or table into one validated container."""

from bayeshmm.data.reading import DataLike, read
from bayeshmm.data.sequences import Sequences

__all__ = ["DataLike", "Sequences", "read"]
