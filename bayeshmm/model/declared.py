"""`DeclaredModel`: a chain and an emission, as the implementation of `Model` behind `HMM`."""

from collections.abc import Hashable, Mapping
from copy import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Self, cast

import numpy as np
from numpy.typing import ArrayLike

from bayeshmm.data import DataLike, Sequences
from bayeshmm.data.reading import validate_column_roles
from bayeshmm.data.tables import load_lazy_data
from bayeshmm.data.times import Spacing, normalize_calendar
from bayeshmm.emissions import (
    Emission,
    EmissionLike,
    IndependentColumns,
    ObservedVariable,
    ProcessEmission,
    SeparableProcesses,
    build_emission,
    build_process_emission,
    format_emission_lines,
    get_emission_dependencies,
    get_lags,
    get_ordering_names,
    get_responses,
)
from bayeshmm.global_state import GLOBAL_STATE_LOCK
from bayeshmm.model.data_reader import DataReader
from bayeshmm.model.protocol import Model, Observations, build_sequence_key
from bayeshmm.model.pymc_model import ObservedVariableInputs, assemble_pymc_model
from bayeshmm.parameters import (
    AxisLabels,
    CachedDraws,
    DependencyEdge,
    Draws,
    Parameters,
    SettingLike,
    cache_per_draws,
    fix_parameters,
    get_covariate_columns,
    get_parameter_names,
    rename_states,
    reset_default_priors,
    share_label_order,
)
from bayeshmm.regression import LinearPredictor
from bayeshmm.state_mapping import ProcessMapping, StateMapping
from bayeshmm.transitions import (
    DirichletRows,
    LatentChain,
    StatesLike,
    Transition,
    build_dirichlet_rows,
    parse_states,
)
from bayeshmm.transitions.processes import MultiProcessTransition
from bayeshmm.trellis.batch import MAX_STATES, ChainArrays, Trellis
from bayeshmm.types import Floats, Integers
from bayeshmm.validation import validate_choice

if TYPE_CHECKING:
    import pymc as pm
    from pytensor.tensor import TensorVariable

_CACHED_PROPERTIES = ("parameters", "state_mapping", "emission_mapping", "_reader")


class DeclaredModel:
    """An immutable model declaration, which implements `Model` once it is resolved.

    The constructor's arguments are those of `HMM`. `copy.replace` makes modified copies.

    Attributes
    ----------
    chain : LatentChain
        The states, the transition and the initial distribution.
    emission : Emission
    silent_start : bool
        The argument of that name. `chain.has_silent_start` is also true if the emission needs it.
    """

    chain: LatentChain
    emission: Emission
    by: Hashable
    time: Hashable
    spacing: Spacing
    order_by: str | None = None
    silent_start = False
    _selected_process: int | None = None

    def __init__(
        self,
        states: StatesLike,
        emission: EmissionLike,
        *,
        transition: Transition | ArrayLike = DirichletRows(),  # noqa: B008 (immutable)
        initial: SettingLike = None,
        order_by: str | None = None,
        by: Hashable = None,
        time: Hashable = None,
        spacing: Spacing = None,
        silent_start: bool = False,
    ) -> None:
        if not isinstance(silent_start, bool | np.bool_):
            raise TypeError(f"silent_start must be True or False, got {silent_start!r}")
        if isinstance(transition, type | str):
            raise TypeError(f"transition must be like bh.DirichletRows(), got {transition!r}")
        if not isinstance(transition, Transition):
            transition = build_dirichlet_rows(transition)
        emission, transition = _match_processes(build_emission(emission), transition)
        lags = get_lags(emission)
        chain = LatentChain(
            parse_states(states, MAX_STATES),
            _remove_response_covariates(transition, emission),
            initial,
            has_silent_start=bool(silent_start) or lags.needs_silent_start,
            n_lags=lags.state_lags,
            sequence_key=build_sequence_key(by),
        )
        self._initialize(chain, emission, by=by, time=time, spacing=spacing)
        self.__dict__.update(
            order_by=_parse_order_by(order_by, emission), silent_start=bool(silent_start)
        )
        chain.validate_declaration()

    def _initialize(
        self,
        chain: LatentChain,
        emission: Emission,
        *,
        by: Hashable,
        time: Hashable,
        spacing: Spacing,
    ) -> None:
        """Set the attributes that every subclass has."""
        validate_column_roles(by, time)
        spacing = normalize_calendar(spacing)
        self.__dict__.update(chain=chain, emission=emission, by=by, time=time, spacing=spacing)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"a model cannot be changed; declare a new one with another {name}")

    def _replace(self, **attributes: object) -> Self:
        result = object.__new__(type(self))  # `copy.copy` takes several times longer
        uncached = {name: x for name, x in vars(self).items() if name not in _CACHED_PROPERTIES}
        result.__dict__.update(uncached, **attributes)
        return result

    def __replace__(self, **attributes: object) -> Self:
        return self._replace(**attributes)

    # Declaration

    @property
    def states(self) -> AxisLabels:
        return self.chain.states

    @property
    def variables(self) -> list[ObservedVariable]:
        return self.emission.variables

    @property
    def covariate_columns(self) -> tuple[Hashable, ...]:
        return self._reader.covariate_columns

    @cached_property
    def parameters(self) -> Parameters:
        return Parameters.from_parameters(
            *self.chain.parameters.values(), *self.emission.parameters.values()
        )

    @cached_property
    def state_mapping(self) -> StateMapping:
        mapping = self.chain.augmentation.state_mapping
        if self._selected_process is None:
            return mapping
        assert isinstance(mapping, ProcessMapping)
        return mapping.select_process(self._selected_process)

    @cached_property
    def emission_mapping(self) -> StateMapping:
        """The mapping from the trellis states to the densities of the emission."""
        if isinstance(self.emission, ProcessEmission):
            return StateMapping(tuple(range(self.state_mapping.n_trellis_states)))
        return self.chain.augmentation.window_mapping

    @share_label_order()
    def resolve(self, data: DataLike = None) -> Self:
        """Return the model with its default priors and its alphabet frozen to `data`.

        Without data, each parameter whose default prior depends on data needs a value or a prior.
        """
        sequences = None if data is None else self.read_data(data)
        emission_data = sequences and self._reader.select_emission_columns(sequences)
        return self._replace(
            chain=self.chain.resolve_priors(sequences),
            emission=self.emission.resolve_priors(emission_data, {"state": self.states}),
            _selected_process=None,
        )

    def fix_parameters(self, values: Mapping[str, object]) -> Self:
        """Return an unresolved copy with the parameters in `values` fixed."""
        components = (self.chain.initial, self.chain.transition, self.emission)
        names = tuple(name for component in components for name in get_parameter_names(component))
        for name in values:
            validate_choice("a parameter of this model", name, names)
        arrays = cast(Mapping[str, ArrayLike], values)  # the components validate them
        emission = fix_parameters(self.emission, arrays)
        return self._replace(chain=self.chain.fix_parameters(arrays), emission=emission)

    def rename_states(self, states: AxisLabels) -> Self:
        chain = replace(rename_states(self.chain, states), states=states)
        return self._replace(chain=chain, emission=rename_states(self.emission, states))

    def permute_states(self, draws: Draws, processes: Integers, states: Integers) -> Draws:
        if not isinstance(self.emission, ProcessEmission):
            return self.parameters.permute_states(draws, states[:, 0])
        draws = self.chain.permute_states(draws, processes, states)
        return self.emission.permute_states(draws, processes, states)

    def get_dependencies(self) -> list[DependencyEdge]:
        edges = self.chain.get_dependencies()
        hidden = tuple(dict.fromkeys(edge.target for edge in edges))
        return [*edges, *get_emission_dependencies(self.emission, hidden)]

    def format_lines(self) -> list[str]:
        """Return a line for the emission, for each parameter, and for each option in use."""
        options = {
            "order_by": self.order_by,
            "by": self.by,
            "time": self.time,
            "spacing": self.spacing,
            "silent_start": self.chain.has_silent_start or None,
        }
        return [
            *self.chain.format_lines(),
            *format_emission_lines(self.emission),
            *(f"{name} = {value!r}" for name, value in options.items() if value is not None),
        ]

    # Data

    @cached_property
    def _reader(self) -> DataReader:
        return DataReader(self.chain, self.emission, self.by, self.time, self.spacing)

    def read_data(self, data: DataLike, *, is_sequence_list: bool = False) -> Sequences:
        """Return `data` as validated sequences.

        With `is_sequence_list`, the items of a list are sequences, whatever their shape.
        """
        if isinstance(data, Sequences):
            return data
        return self._reader.read_data(data, is_sequence_list)

    def _read_labeled_data(
        self, data: DataLike, known_states: DataLike
    ) -> tuple[Sequences, Integers | None]:
        """Return the sequences without their label columns, and any known state indices."""
        sequences = self.read_data(data)
        if known_states is None:
            return sequences, None
        codes, label_columns = self.state_mapping.encode_known_states(sequences, known_states)
        if label_columns:
            remaining = (name for name in sequences.columns if name not in label_columns)
            sequences = sequences.select_columns(remaining)
        return sequences, codes if (codes >= 0).any() else None

    def encode_data(self, data: DataLike, known_states: DataLike = None) -> Observations:
        return self.encode_sequences(*self._read_labeled_data(data, known_states))

    def encode_sequences(
        self, data: Sequences, known_states: Integers | None = None
    ) -> Observations:
        """Encode sequences that are already read. `known_states` holds indices, or -1."""
        data = self._reader.drop_unused_columns(data)
        encoded = self.emission.encode_data(self._reader.select_emission_columns(data))
        if presample := encoded.get_presample("start"):
            data = replace(data, presample=presample)
        return Observations(data, encoded, self.state_mapping, known_states)

    def prepare_fit(
        self, data: DataLike, known_states: DataLike = None
    ) -> tuple[Self, Observations]:
        """Return the model resolved on `data`, and an encoded copy of `data`."""
        data, known_states = (load_lazy_data(value, self.time) for value in (data, known_states))
        with GLOBAL_STATE_LOCK:
            return self._prepare_data(data, known_states)

    def _prepare_data(self, data: DataLike, known_states: DataLike) -> tuple[Self, Observations]:
        sequences, codes = self._read_labeled_data(data, known_states)
        model = self.resolve(sequences)
        sequences = model._reader.drop_unused_columns(sequences).copy()
        return model, model.encode_sequences(sequences, codes)

    # Evaluation

    def build_chain_arrays(self, draws: Draws, data: Sequences) -> ChainArrays:
        if type(draws) is not CachedDraws or self.chain.is_time_varying:
            return self.chain.build_chain_arrays(draws, data)
        return self._get_homogeneous_chain(draws).replace_bounds(data.bounds)

    @cache_per_draws
    def _get_homogeneous_chain(self, draws: Draws) -> ChainArrays:
        """Return the arrays of a chain that is the same for all data."""
        return self.chain.build_chain_arrays(draws, Sequences.from_lengths(1))

    def build_trellis(self, draws: Draws, observations: Observations) -> Trellis:
        log_density = self.emission.compute_log_density(draws, observations.encoded)
        log_emission = self.emission_mapping.expand_to_trellis(log_density)
        chain = self.build_chain_arrays(draws, observations.data)
        return observations.build_trellis(chain, log_emission)

    def compute_cdf(self, draws: Draws, observations: Observations) -> tuple[Floats, Floats]:
        exclusive, inclusive = self.emission.compute_cdf(draws, observations.encoded)
        mapping = self.emission_mapping
        return mapping.expand_to_trellis(exclusive), mapping.expand_to_trellis(inclusive)

    def sample_observations(
        self, draws: Draws, states: Integers, data: Sequences, rng: np.random.Generator
    ) -> Floats:
        emission_data = self._reader.select_emission_columns(data)
        density_indices = self.emission_mapping.map_paths(states)
        return self.emission.sample_observations(draws, density_indices, emission_data, rng)

    def build_pymc_model(
        self, observations: Observations, parameters: Parameters | None = None
    ) -> pm.Model:
        """Return the PyMC model, with the priors of `parameters` in place of its own if given."""
        parameters = parameters or self.parameters
        build_inputs = partial(self._build_observed_inputs, observations, parameters)
        return assemble_pymc_model(parameters, self.state_mapping, build_inputs)

    def _build_observed_inputs(
        self, observations: Observations, parameters: Parameters, tensors: dict[str, TensorVariable]
    ) -> ObservedVariableInputs:
        import pymc as pm

        emission, data = self.emission, observations.data
        emissions = emission.build_distribution(tensors, self._reader.select_emission_columns(data))
        lengths = pm.Data("lengths", data.lengths)
        values = observations.encoded.modeled_values
        is_scalar = len(self.variables) == 1 and self.variables[0].axis is None
        emission_states = self.emission_mapping.state_indices
        if isinstance(emission, SeparableProcesses):
            emission_states = emission.member_states
        return ObservedVariableInputs(
            self.chain.build_tensors(tensors, data, lengths),
            emissions,
            lengths,
            values[:, 0] if is_scalar else values,
            emission_states=emission_states,
            known_states=observations.known_states,
            has_observed_lags=bool(count_presample_steps(self)),
        )


def _match_processes(emission: Emission, transition: Transition) -> tuple[Emission, Transition]:
    """Return both components with the same processes, if the transition has several."""
    if not isinstance(transition, MultiProcessTransition):
        return emission, transition
    structure = transition.process_structure
    emission = build_process_emission(
        emission, structure.names, structure.effect, is_additive=structure.is_additive
    )
    if emission.processes != structure.names:
        transition = replace(
            transition, process_structure=structure._replace(names=emission.processes)
        )
    return emission, transition


def _remove_response_covariates(transition: Transition, emission: Emission) -> Transition:
    """Return `transition` with formulas that do not read the columns that `emission` names."""
    if not isinstance(emission, IndependentColumns):
        return transition
    responses = [name for response in get_responses(emission) for name in response.columns or ()]
    settings = {
        name: value.exclude_responses(responses) if isinstance(value, LinearPredictor) else value
        for name, value in transition.settings.items()
    }
    transition = replace(transition, settings=settings)
    for column in set(get_covariate_columns(transition)) & set(emission.keys):
        raise ValueError(
            f"column {column!r} is an observation, so it cannot also be a covariate of the "
            "transition into the same step; give the formula a copy that is shifted by one row"
        )
    return transition


def _parse_order_by(order_by: str | None, emission: Emission) -> str | None:
    """Return the name of the parameter that `order_by` refers to."""
    if order_by is None:
        return None
    names = tuple(get_ordering_names(emission))
    if f"{order_by}_coef" in names:  # a formula is ordered by its value at the covariates' means
        return f"{order_by}_coef"
    validate_choice("order_by", order_by, names)
    return order_by


def reset_model_priors[M: DeclaredModel](model: M) -> M:
    """Return `model` without the priors that `resolve` derived from data. Its alphabet stays."""
    chain, emission = reset_default_priors(model.chain), reset_default_priors(model.emission)
    return model._replace(chain=chain, emission=emission)


def count_presample_steps(model: DeclaredModel) -> int:
    """Return the number of previous observations that each emission is conditional on."""
    return get_lags(model.emission).value_lags


def supports_time_segments(model: DeclaredModel) -> bool:
    """Return whether a sequence can be split in time, with only state probabilities passed on.

    That excludes steps that depend on earlier steps, and chains that never forget their start.
    """
    depends_on_past = count_presample_steps(model) or not model.chain.augmentation.is_identity
    return not (depends_on_past or model.chain.is_left_to_right)


def sum_emission_terms_by_state(model: DeclaredModel, terms: Floats) -> Floats:
    """Sum one term for each density of the emission to one for each declared state."""
    if isinstance(model.emission, ProcessEmission):
        return model.state_mapping.sum_by_state(terms)
    return np.asarray(terms.reshape(-1, len(model.states)).sum(axis=0))


def select_process_index(model: DeclaredModel, index: int | None) -> DeclaredModel:
    """Return a copy of `model` whose results report one process, or all if `index` is None."""
    return replace(model, _selected_process=index)


def select_process(model: Model, name: Hashable) -> DeclaredModel:
    """Return a copy of `model` whose results report only the process `name`."""
    if not isinstance(model, DeclaredModel) or not isinstance(model.state_mapping, ProcessMapping):
        raise ValueError("this model has one chain; only Factorial and Coupled have processes")
    return select_process_index(model, model.state_mapping.get_process_index("process", name))


def extract_selected_process(model: Model, draws: Draws) -> tuple[Model, Draws]:
    """Return a model and draws whose chain is the selected process alone, if it is independent.

    Its K x K matrix is much smaller than the joint one. Only the chain of the result is valid, not
    its emission. Any other model is returned unchanged.
    """
    index = model.state_mapping.selected_process
    if index is None or not isinstance(model, DeclaredModel):
        return model, draws
    transition = model.chain.transition
    assert isinstance(transition, MultiProcessTransition)
    if not transition.process_structure.is_independent:
        return model, draws
    chain = LatentChain(model.states, DirichletRows()).resolve_priors(None)
    process_draws = {name: draws[name][:, index] for name in chain.parameters}
    return replace(select_process_index(model, None), chain=chain), draws | process_draws
