"""`ModelWrapper`: the base class of the public model classes, which hold a `DeclaredModel`."""

from collections.abc import Hashable
from typing import Self

from bayeshmm.data import DataLike
from bayeshmm.data.times import Spacing
from bayeshmm.emissions import EmissionLike, get_declaration
from bayeshmm.model import DeclaredModel, Model
from bayeshmm.results import render_model
from bayeshmm.transitions import Transition

# The public class for each class of declared model.
_WRAPPER_CLASSES: dict[type, type[ModelWrapper]] = {}


class ModelWrapper:
    """The immutable declaration that `HMM` and `MarkovChain` share.

    A subclass that passes `model_class=` in its class statement becomes the type of `Fit.model`
    for models of that class. This lets `Fit` return an `HMM` without importing it.
    """

    _declared_model: DeclaredModel

    def __init_subclass__(cls, model_class: type[DeclaredModel] | None = None) -> None:
        super().__init_subclass__()
        if model_class is not None:
            _WRAPPER_CLASSES[model_class] = cls

    def __init__(self, declared_model: DeclaredModel) -> None:
        self.__dict__["_declared_model"] = declared_model

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"a model cannot be changed; declare a new one with another {name}")

    @classmethod
    def _from_declared_model(cls, declared_model: DeclaredModel) -> Self:
        wrapper = cls.__new__(cls)
        ModelWrapper.__init__(wrapper, declared_model)
        return wrapper

    @property
    def states(self) -> tuple[Hashable, ...]:
        """The names of the states."""
        return self._declared_model.states

    @property
    def emission(self) -> EmissionLike:
        """The emission, with its frozen priors and alphabet if the model is resolved."""
        return get_declaration(self._declared_model.emission)

    @property
    def transition(self) -> Transition:
        """The transition component, such as a `DirichletRows`."""
        return self._declared_model.chain.transition

    @property
    def initial(self) -> object:
        """The declaration of the initial distribution."""
        return self._declared_model.chain.initial.declaration

    @property
    def order_by(self) -> str | None:
        """The emission parameter that increases with the state index, if any."""
        return self._declared_model.order_by

    @property
    def by(self) -> Hashable:
        """The column or index level that identifies the sequences, if any."""
        return self._declared_model.by

    @property
    def time(self) -> Hashable:
        """The column or index level that orders the rows, if any."""
        return self._declared_model.time

    @property
    def spacing(self) -> Spacing:
        """The time from one step to the next, or "rows", if it was declared."""
        return self._declared_model.spacing

    def resolve(self, data: DataLike = None) -> Self:
        """Return the model with its default priors and its alphabet frozen to `data`.

        Fitting the result to other data keeps them. A `MarkovChain` without declared states takes
        the sorted symbols of `data`.

        Parameters
        ----------
        data : array, Series, DataFrame or list of them, optional
            As for `HMM.sample`. Without it, each parameter whose default prior depends on the data
            needs a value or an explicit prior.

        Returns
        -------
        HMM or MarkovChain
            A new model of the same class.
        """
        return self._from_declared_model(self._declared_model.resolve(data))

    def _repr_html_(self) -> str | None:
        return render_model(type(self).__name__, self._declared_model)


def get_declared_model(wrapper: ModelWrapper) -> DeclaredModel:
    """Return the `DeclaredModel` that an `HMM` or a `MarkovChain` holds."""
    return wrapper._declared_model


def wrap_model(model: Model) -> ModelWrapper | Model:
    """Return the public object for `model`. The adapter of a user's PyMC model has none."""
    if not isinstance(model, DeclaredModel):
        return model
    model_class = next(base for base in type(model).__mro__ if base in _WRAPPER_CLASSES)
    return _WRAPPER_CLASSES[model_class]._from_declared_model(model)
