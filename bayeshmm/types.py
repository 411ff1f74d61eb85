"""The type aliases and the abstract base class that all packages share."""

from abc import ABCMeta

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.float64]
type Integers = NDArray[np.int64]
type Booleans = NDArray[np.bool_]
type Seed = int | np.random.SeedSequence | np.random.Generator | None


class InterfaceMeta(ABCMeta):
    """`ABCMeta` without virtual subclasses, which makes `isinstance` several times faster."""

    __instancecheck__ = type.__instancecheck__


class Interface(metaclass=InterfaceMeta):
    """An abstract base class. Each EM iteration and Gibbs sweep tests for many of these."""
