"""`Family`, the declaration of a parametric distribution that users construct and subclass.

A family knows nothing about states or inference. `build_emission` turns it into the `Emission`
that evaluates it.
"""

import inspect
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np

from bayeshmm.data import Sequences
from bayeshmm.data.sequences import ROLE_ADVICE
from bayeshmm.emissions.interface import Distribution
from bayeshmm.parameters import (
    CONSTRAINT_KINDS,
    Axes,
    Prior,
    Setting,
    SettingLike,
    Tensor,
    check_attribute_names,
    convert_setting,
    format_call,
    get_dimension_labels,
)
from bayeshmm.types import Booleans, Floats, InterfaceMeta
from bayeshmm.validation import validate_choice

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable

    from bayeshmm.pymc_backend import ArrayFunction

# The argument `shared`: one parameter name, or several.
type SharedNames = str | Iterable[str]
# The argument `zero_mass`: whether to add the mass, or the setting of its probability.
type ZeroMassLike = bool | SettingLike
type DefaultPriors = Mapping[str, Prior | Distribution]

_ZERO_MASS_SUPPORTS = ("positive", "nonnegative", "count")


class Support(NamedTuple):
    """A set of valid observations."""

    description: str  # completes "the value must be ..."
    contains: Callable[[Floats], Booleans] | None
    # Maps (T, C) values to a scale on which states have similar variances.
    stabilize_variance: Callable[[Floats], Floats] = np.asarray
    is_discrete: bool = False
    # Approximates the distance of each value from the boundary, if there is one.
    boundary_distance: Callable[[Floats], Floats] | None = None


def is_integral(y: Floats) -> Booleans:
    """Return whether each value is a whole number."""
    return np.asarray(y == np.floor(y))


# By the value of `Family.support`.
SUPPORTS = {
    "real": Support("a number", None),
    "positive": Support(
        "positive (zero_mass=True allows 0)", lambda y: y > 0, np.log, boundary_distance=abs
    ),
    "nonnegative": Support("0 or more", lambda y: y >= 0, np.cbrt, boundary_distance=abs),
    "unit": Support(
        "strictly between 0 and 1",
        lambda y: (y > 0) & (y < 1),
        lambda y: np.log(y / (1 - y)),
        boundary_distance=lambda y: y * (1 - y),
    ),
    "angle": Support(
        "an angle in radians, between -2 pi and 2 pi",
        lambda y: abs(y) <= 2 * np.pi + 1e-6,
        lambda y: np.hstack([np.cos(y), np.sin(y)]),
        boundary_distance=np.ones_like,
    ),
    "integer": Support("a whole number", is_integral, is_discrete=True),
    "count": Support(
        "a count: 0, 1, 2, ...", lambda y: (y >= 0) & is_integral(y), np.sqrt, is_discrete=True
    ),
    "binary": Support("0 or 1", lambda y: (y == 0) | (y == 1), is_discrete=True),
}


class ResponseColumns(NamedTuple):
    """The data columns that a family models."""

    multivariate: bool
    columns: tuple[Hashable, ...] | None = None  # None until there is data or a dict key
    by_name: bool = False  # whether `columns` are names rather than positions
    zeros_are_missing: bool = False  # true under a hurdle, which models the zeros itself


def parse_shared(shared: SharedNames, parameter_names: Iterable[str]) -> tuple[str, ...]:
    """Return the argument `shared` as a tuple, after checking it against `parameter_names`."""
    names, choices = (shared,) if isinstance(shared, str) else tuple(shared), tuple(parameter_names)
    for name in names:
        validate_choice("shared", name, choices)
    return names


def get_setting_shape(setting: Setting) -> tuple[int, ...]:
    """Return the shape of a fixed value or of a prior's values, and () for any other setting."""
    if isinstance(setting, Prior):
        return np.shape(setting.get_center())
    return setting.shape if isinstance(setting, np.ndarray) else ()


def _parse_zero_mass(zero_mass: ZeroMassLike) -> bool | Setting:
    if zero_mass is None or isinstance(zero_mass, bool | np.bool_):
        return bool(zero_mass)
    return convert_setting("zero", zero_mass)


def _check_zero_mass(family: Family) -> None:
    if family.support not in _ZERO_MASS_SUPPORTS or not family._allows_zero_mass:
        name = type(family).__name__
        raise ValueError(f"zero_mass is for positive and count families, and {name} is neither")


class _FamilyMeta(InterfaceMeta):
    """Gives every family the argument `zero_mass`, even if its own `__init__` does not take it."""

    def __call__(cls, *args: object, **kwargs: Any) -> Family:
        zero_mass = _parse_zero_mass(kwargs.get("zero_mass"))
        if zero_mass is False:
            return super().__call__(*args, **kwargs)
        del kwargs["zero_mass"]
        shared = kwargs.pop("shared", ())
        shared = (shared,) if isinstance(shared, str) else tuple(shared)
        if others := tuple(name for name in shared if name != "zero"):
            kwargs["shared"] = others
        family = super().__call__(*args, **kwargs)
        _check_zero_mass(family)
        family.zero_mass = zero_mass
        family.shared += ("zero",) if "zero" in shared else ()
        return family

    @property
    def __signature__(cls) -> inspect.Signature:
        """The signature of `__init__`, which that of `__call__` would otherwise hide."""
        signature = inspect.signature(cls.__init__)  # type: ignore[misc]
        return signature.replace(parameters=list(signature.parameters.values())[1:])


class Family(metaclass=_FamilyMeta):
    """A parametric distribution of one step's observation, with its own parameters in each state.

    To define one, set `domains` and `support`, and implement `dist` and `default_priors`.
    Densities, simulation and residuals are then derived from the PyMC distribution.

    Parameters
    ----------
    shared : str or list of str, optional
        The parameters that are tied across states.
    zero_mass : bool, PyMC distribution or array_like, default False
        For a positive or count family: whether to add a point mass at 0, or the prior or fixed
        value of its probability `zero`.
    **settings : PyMC distribution, array_like or str, optional
        For each parameter: nothing (its default prior), a PyMC `.dist()` (its prior), a number or
        an array (its fixed value), or a formula.

    Attributes
    ----------
    domains : dict of str to str
        For each parameter, one of "real", "positive", "nonnegative", "unit" and "circle". The
        first parameter that separates the states determines their order.
    support : str
        The valid observations: "real" (the default), "positive", "nonnegative", "unit", "angle",
        "integer", "count" or "binary".

    Examples
    --------
    >>> import pymc as pm
    >>> class Laplace(Family):
    ...     domains = {"mu": "real", "b": "positive"}
    ...
    ...     def dist(self, mu, b):
    ...         return pm.Laplace.dist(mu, b)
    ...
    ...     def default_priors(self, y):
    ...         return {"mu": pm.Normal.dist(y.mean(), y.std()), "b": pm.HalfNormal.dist(y.std())}
    """

    domains: ClassVar[dict[str, str]]
    support: ClassVar[str] = "real"
    multivariate: ClassVar[bool] = False
    # For each parameter, how its default prior is printed before there is data.
    default_descriptions: ClassVar[dict[str, str]] = {}
    _allows_zero_mass: ClassVar[bool] = True

    def __init__(
        self, *, shared: SharedNames = (), zero_mass: ZeroMassLike = False, **settings: SettingLike
    ) -> None:
        validate_choice("support", self.support, tuple(SUPPORTS))
        for name, kind in self.domains.items():
            validate_choice(f"the domain of {name}", kind, CONSTRAINT_KINDS)
        self.zero_mass = _parse_zero_mass(zero_mass)
        if self.zero_mass is not False:
            _check_zero_mass(self)
        extra_names = () if self.zero_mass is False else ("zero",)
        self.shared = parse_shared(shared, (*self.domains, *extra_names))
        for name in settings:
            validate_choice(f"a parameter of {type(self).__name__}", name, tuple(self.domains))
        self.settings = {name: convert_setting(name, settings.get(name)) for name in self.domains}
        self.response = ResponseColumns(self.multivariate)

    # The distribution. `*args: Any, **kwargs: Any` lets a subclass name its own parameters.

    @abstractmethod
    def dist(self, *args: Any, **kwargs: Any) -> Distribution:
        """Return the PyMC distribution.

        Parameters
        ----------
        **kwargs : TensorVariable
            Each parameter in `domains`, passed by name. They broadcast against each other.

        Returns
        -------
        TensorVariable
            The result of a PyMC `.dist()` call.
        """

    @abstractmethod
    def default_priors(self, y: Floats) -> DefaultPriors:
        """Return a weakly informative prior for each parameter.

        Parameters
        ----------
        y : ndarray of shape (n,)
            The observed values, without missing ones.

        Returns
        -------
        dict of str to TensorVariable
            A PyMC `.dist()` for each parameter in `domains`.
        """

    def cumulative(self, y: Floats, *args: Any, **kwargs: Any) -> Floats:
        """Return P(Y <= y). Override this if PyMC has no `logcdf` for the distribution.

        Parameters
        ----------
        y : ndarray
            Values inside the support.
        **kwargs : ndarray
            Each parameter in `domains`, passed by name. They broadcast against `y`.

        Returns
        -------
        ndarray
            Probabilities, in the broadcast shape.
        """
        try:
            return np.exp(self._pymc_functions.log_cdf(y_=cast_to_support(self, y), **kwargs))
        except NotImplementedError:
            raise NotImplementedError(
                f"PyMC has no logcdf for {type(self).__name__}; give the family a method "
                "cumulative(self, y, **parameters)"
            ) from None

    def sample_values(self, rng: np.random.Generator, *args: Any, **kwargs: Any) -> np.ndarray:
        """Draw one value for each entry of the parameter arrays.

        Parameters
        ----------
        rng : numpy.random.Generator
            The source of randomness.
        **kwargs : ndarray
            Each parameter in `domains`, passed by name. All have the same shape.

        Returns
        -------
        ndarray
            Values of that shape.
        """
        return self._pymc_functions.sample(rng=rng, **kwargs)

    @cached_property
    def _pymc_functions(self) -> _PyMCFunctions:
        import pymc as pm

        from bayeshmm.pymc_backend import ArrayFunction

        return _PyMCFunctions(
            ArrayFunction(partial(_apply_to_distribution, pm.logp, self.dist)),
            ArrayFunction(partial(_apply_to_distribution, pm.logcdf, self.dist)),
            ArrayFunction(self.dist),
        )

    # Options and data. The built-in families with vectors, symbols or lags override these.

    def get_options(self) -> dict[str, object]:
        """Return the constructor's arguments that are neither parameters nor at their default."""
        return {"shared": self.shared} if self.shared else {}

    def get_core_axes(self, name: str) -> Axes:
        """Return the axes of one state's value of the parameter `name`. A scalar has none."""
        return {}

    def adapt_to_data(self, data: Sequences | None, prefix: str = "") -> Self:
        """Return a copy that knows its columns, from `data` or else from its settings' shapes."""
        if self.response.columns is not None:
            return self
        if data is not None:
            columns = tuple(name for name in data.columns if name not in get_trial_columns(self))
            return assign_columns(self, columns, data.named)
        return _infer_columns(self, prefix) if self.multivariate else self

    def read_values(self, data: Sequences) -> Floats:
        """Return the (T, C) observations in `data`, after checking them against the support."""
        data = select_response(self, data)
        values, support = data.to_numbers(), SUPPORTS[self.support]
        if self.response.zeros_are_missing:
            values = np.where(values == 0, np.nan, values)
        if support.contains is not None:
            is_valid = support.contains(values) | np.isnan(values)
            data.check_values(values, is_valid, support.description)
        return values

    def __repr__(self) -> str:
        zero_mass = {"zero_mass": None if self.zero_mass is False else self.zero_mass}
        return format_call(type(self).__name__, self.settings, self.get_options(), zero_mass)

    def _replace(self, **attributes: object) -> Self:
        result = object.__new__(type(self))  # `copy.copy` takes several times longer
        result.__dict__.update(self.__getstate__(), **attributes)
        return result

    def __replace__(self, **attributes: object) -> Self:
        check_attribute_names(self, attributes)
        return self._replace(**attributes)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_pymc_functions"}


class TrialFamily(Family):
    """A family whose `dist`, `sample_values` and `cumulative` also take the trial count `n`."""

    @property
    @abstractmethod
    def trial_columns(self) -> tuple[Hashable, ...]:
        """The covariate column that holds the number of trials, if there is one."""

    @abstractmethod
    def read_trials(self, data: Sequences) -> Floats:
        """Return the (T,) number of trials at each step of `data`."""


# Columns


def get_trial_columns(family: Family) -> tuple[Hashable, ...]:
    """Return the covariate columns that `family` reads outside formulas."""
    return family.trial_columns if isinstance(family, TrialFamily) else ()


def read_trials(family: Family, data: Sequences) -> Floats | None:
    """Return the (T,) numbers of trials, or None if `family` has none."""
    return family.read_trials(data) if isinstance(family, TrialFamily) else None


def assign_columns[F: Family](family: F, columns: tuple[Hashable, ...], by_name: bool) -> F:
    """Return a copy of `family` that models `columns`."""
    return family._replace(response=family.response._replace(columns=columns, by_name=by_name))


def _infer_columns[F: Family](family: F, prefix: str) -> F:
    """Return a vector family with the columns that the labels or shapes of its settings imply."""
    for name, setting in family.settings.items():
        dims = list(family.get_core_axes(name))
        if dims and (labels := get_dimension_labels(setting, prefix + dims[-1])):
            return assign_columns(family, labels, by_name=True)
    for setting in family.settings.values():
        if shape := get_setting_shape(setting):
            return assign_columns(family, tuple(range(shape[-1])), family.response.by_name)
    raise ValueError(
        f"{type(family).__name__} needs data, or arrays for {', '.join(family.settings)}, to know "
        "its number of columns"
    )


def select_response(family: Family, data: Sequences) -> Sequences:
    """Return the columns that `family` models: by name, if both it and `data` have names."""
    if trial_columns := get_trial_columns(family):
        data = data.select_columns(name for name in data.columns if name not in trial_columns)
    multivariate, columns, by_name, _ = family.response
    # Simulations and forecasts name a single variable y, whatever its column was named.
    is_simulated = not multivariate and data.columns == ("y",)
    if columns and by_name and data.named and not is_simulated:
        data = data.select_columns(columns)
    n_expected = len(columns) if multivariate and columns else 1
    if len(data.columns) != n_expected:
        hint = "" if multivariate else "; pick one, or give {column: family} or MvNormal"
        raise ValueError(
            f"{type(family).__name__} models {n_expected} column{'s' * (n_expected > 1)}, but the "
            f"data has {len(data.columns)}: {list(data.columns)!r:.100}{hint}. {ROLE_ADVICE}"
        )
    return data


# Evaluating the PyMC distribution with NumPy, which compiles nothing


class _PyMCFunctions(NamedTuple):
    log_density: "ArrayFunction"
    log_cdf: "ArrayFunction"
    sample: "ArrayFunction"


def _apply_to_distribution(
    function: Callable[[Distribution, Tensor], "TensorVariable"],
    build_distribution: Callable[..., Distribution],
    /,
    y_: "TensorVariable",
    **parameters: "TensorVariable",
) -> "TensorVariable":
    """Return the graph of `function(distribution, y_)`, for arguments of shape (B, T, U, ...)."""
    if not all(value.type.broadcastable[1] for value in parameters.values()):
        return function(build_distribution(**parameters), y_)
    # PyMC broadcasts some distributions only along leading axes that their parameters lack.
    distribution = build_distribution(**{name: x[:, 0] for name, x in parameters.items()})
    return function(distribution, y_.swapaxes(0, 1)).swapaxes(0, 1)


def cast_to_support(family: Family, y: np.ndarray) -> np.ndarray:
    """Return `y` as integers if `family` is discrete."""
    return y.astype(np.int64) if SUPPORTS[family.support].is_discrete else y


def evaluate_pymc_log_density(
    family: Family, y: np.ndarray, parameters: Mapping[str, Floats]
) -> Floats:
    """Return the (B, T, U) log density of `family.dist`. `y` has the dtype of the support."""
    return family._pymc_functions.log_density(rng=None, y_=y, **parameters)
