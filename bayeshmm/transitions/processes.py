"""M parallel chains, called processes: independent (`Factorial`) or interacting (`Coupled`).

The trellis runs on their K^M joint states.
"""

from abc import abstractmethod
from collections.abc import Hashable, Iterable
from numbers import Integral
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from bayeshmm.data import Sequences
from bayeshmm.parameters import (
    MIN_INTERIOR_CONCENTRATION,
    ArrayModule,
    Axes,
    AxisLabels,
    CustomStateAxes,
    DependencyEdge,
    DependencyNode,
    Draws,
    Parameter,
    Parameters,
    Setting,
    SettingLike,
    align_to_axes,
    broadcast_to_axes,
    convert_setting,
    format_call,
    permute_processes,
)
from bayeshmm.state_mapping import ProcessMapping
from bayeshmm.stationary import check_irreducible
from bayeshmm.transitions.base import (
    ExpectedCounts,
    ParameterValues,
    StartConditions,
    TransitionStructure,
    TransitionSymmetries,
    TransitionValues,
)
from bayeshmm.transitions.dirichlet import DirichletTransition, RowPrior, build_row_parameter
from bayeshmm.transitions.matrices import (
    align_to_states,
    build_allowed_mask,
    check_trellis_size,
    get_default_initial,
    read_transition_array,
)
from bayeshmm.trellis.product import build_product_operator
from bayeshmm.types import Floats, Integers
from bayeshmm.validation import validate_count, validate_labels

# Larger counts are rejected before their labels are generated.
_MAX_PROCESSES = 64


class ProcessStructure(NamedTuple):
    """How the processes of a transition depend on each other, and how they are observed."""

    names: AxisLabels  # empty if they are the keys of the emission, until a model sets them
    # Whether each process is a Markov chain by itself, so that `transition` is (M, K, K).
    is_independent: bool
    # Whether their effects are summed in one column. Otherwise, each column has its own process.
    is_additive: bool
    effect: Setting = None  # the setting of those effects, which are parameters of the emission


class MultiProcessTransition(DirichletTransition):
    """The base class of `Factorial` and `Coupled`. The processes start independently."""

    # The properties from which a model builds its emission and its marginal chains.
    process_structure: ProcessStructure
    _mapping: ProcessMapping  # set by `resolve_priors`

    def __init__(
        self,
        concentration: ArrayLike,
        sticky: ArrayLike,
        allowed: ArrayLike | None,
        transition: ArrayLike | None,
    ) -> None:
        self.rows = RowPrior.from_arguments(concentration, sticky, allowed)
        table = None if transition is None else read_transition_array("transition", transition)
        self.settings = {"transition": table}

    @property
    def _processes(self) -> AxisLabels:
        return self.process_structure.names

    @abstractmethod
    def _get_axes(self, states: AxisLabels) -> Axes:
        """Return the axes of `transition`."""

    @abstractmethod
    def _expand_matrices(self, matrices: np.ndarray) -> np.ndarray:
        """Convert (M, K, K) arrays, indexed by each process's state, to `transition`'s shape."""

    @abstractmethod
    def permute_states(self, draws: Draws, processes: Integers, states: Integers) -> Draws:
        """Relabel `transition`, with the arguments of `Model.permute_states`."""

    def convert_fixed_value(self, name: str, value: ArrayLike) -> Floats:
        return read_transition_array(name, value)

    def get_state_mapping(self, states: AxisLabels) -> ProcessMapping:
        return ProcessMapping.from_processes(states, self._processes)

    def resolve_priors(
        self, data: Sequences | None, states: AxisLabels, start: StartConditions
    ) -> Self:
        n_states, n_processes, rows = len(states), len(self._processes), self.rows
        if n_states < 2:
            raise ValueError(f"each process needs at least 2 states, got {n_states}")
        cause = f"{n_processes} processes of {n_states} states"
        check_trellis_size(n_states**n_processes, cause, "use fewer processes or states")
        axes, state_axes = self._get_axes(states), {"process": self._processes, "state": states}
        support = build_allowed_mask(rows.allowed, states)
        sticky = broadcast_to_axes("sticky", rows.sticky, state_axes)
        concentration = broadcast_to_axes("concentration", rows.concentration, axes)
        concentration += self._expand_matrices(sticky[..., None] * np.eye(n_states))
        allowed = self._expand_matrices(np.broadcast_to(support, (n_processes, *support.shape)))
        setting = self.settings["transition"]
        parameter = build_row_parameter("transition", axes, setting, concentration, allowed)
        return self._replace(
            rows=RowPrior(
                align_to_axes("concentration", rows.concentration, axes),
                align_to_axes("sticky", rows.sticky, state_axes),
                align_to_states("allowed", rows.allowed, states),
            ),
            settings={"transition": align_to_axes("transition", setting, axes)},
            parameters=Parameters.from_parameters(parameter),
            structure=TransitionStructure(support, True, get_default_initial(rows.allowed, states)),
            _mapping=self.get_state_mapping(states),
            _is_stationary=start.is_stationary,
        )

    def _count_first_states(self, statistics: ExpectedCounts) -> Floats:
        return self._mapping.sum_by_state(statistics.initial.sum(axis=1))


class Factorial(MultiProcessTransition):
    """Independent chains on the same states, whose effects are summed in one observation.

    The mean of the family is `mu` plus the `effect` of each process's state, which is 0 for the
    first state. Its other parameters do not depend on the states. A step costs O(M K^(M+1)).

    Parameters
    ----------
    processes : int or list of hashable
        The number M of processes, or their names.
    effect : (M, K - 1) array_like or PyMC distribution, optional
        Fixed values, which may be (M,) for two states, or a prior made with `.dist()`. The default
        prior is scaled to the data.
    concentration : float, (K, K) or (M, K, K) array_like
        As for `DirichletRows`.
    sticky : float, (K,) or (M, K) array_like
        As for `DirichletRows`.
    allowed : (K, K) array_like of bool or "left-to-right", optional
        The transitions that each process can make.
    transition : (K, K) or (M, K, K) array_like, optional
        Fixed transition matrices.
    """

    def __init__(
        self,
        processes: int | Iterable[Hashable],
        *,
        effect: SettingLike = None,
        concentration: ArrayLike = MIN_INTERIOR_CONCENTRATION,
        sticky: ArrayLike = 0.0,
        allowed: ArrayLike | None = None,
        transition: ArrayLike | None = None,
    ) -> None:
        super().__init__(concentration, sticky, allowed, transition)
        self.process_structure = ProcessStructure(
            _parse_processes(processes),
            is_independent=True,
            is_additive=True,
            effect=convert_setting("effect", effect),
        )

    def __repr__(self) -> str:
        arguments = {
            "processes": encode_label_range(self._processes),
            "effect": self.process_structure.effect,
        }
        return format_call(type(self).__name__, arguments, vars(self.rows), self.settings)

    def format_lines(self) -> list[str]:
        return [f"independent processes {list(self._processes)}", *super().format_lines()]

    def get_dependencies(self) -> list[DependencyEdge]:
        nodes = (DependencyNode(f"process {name}", "hidden") for name in self._processes)
        return [DependencyEdge(node, node, 1) for node in nodes]

    def get_symmetries(self) -> TransitionSymmetries:
        return TransitionSymmetries(states=True, processes=True)

    def _get_axes(self, states: AxisLabels) -> Axes:
        return {"process": self._processes, "from_state": states, "to_state": states}

    def _expand_matrices(self, matrices: np.ndarray) -> np.ndarray:
        return matrices

    def resolve_priors(
        self, data: Sequences | None, states: AxisLabels, start: StartConditions
    ) -> Self:
        resolved = super().resolve_priors(data, states, start)
        if start.is_stationary:
            for matrix in resolved.parameters["transition"].value:
                check_irreducible(matrix)
        return resolved

    def compute_transition_values(
        self, parameters: ParameterValues, data: Sequences, xp: ArrayModule
    ) -> TransitionValues:
        operator = build_product_operator(len(self.structure.support), len(self._processes))
        return TransitionValues(parameters["transition"], operator)

    def _count_transitions(self, statistics: ExpectedCounts) -> Floats:
        return statistics.transitions

    def permute_states(self, draws: Draws, processes: Integers, states: Integers) -> Draws:
        matrices = permute_processes(draws["transition"], processes, states)
        return draws | {"transition": np.take_along_axis(matrices, states[:, :, None], axis=3)}


def _parse_processes(processes: object) -> AxisLabels:
    if isinstance(processes, str):
        raise TypeError(f"processes must be a count or a list of names, got {processes!r}")
    if not isinstance(processes, Integral) and np.iterable(processes):
        return validate_labels("processes", processes)
    if (count := validate_count("processes", processes)) > _MAX_PROCESSES:
        check_trellis_size(2**_MAX_PROCESSES, f"{count} processes", "use fewer")
    return tuple(range(count))


def encode_label_range(labels: AxisLabels) -> int | AxisLabels:
    """Return the number of `labels` if they are 0, 1, 2, ..., and otherwise `labels`."""
    return len(labels) if labels == tuple(range(len(labels))) else labels


class Coupled(MultiProcessTransition, CustomStateAxes):
    """One chain for each column of the emission, whose next state depends on all their states.

    `transition` has the dimensions (process, from_<first column>, from_<second column>, ...,
    to_state), and a Dirichlet prior on each row. Given the current states, the next states of the
    processes are independent.

    Parameters
    ----------
    concentration : float or array_like
        The prior counts, which broadcast to the shape of `transition`.
    sticky : float, (K,) or (M, K) array_like
        Added to the concentration where a process stays in its state.
    allowed : (K, K) array_like of bool or "left-to-right", optional
        The transitions that each process can make from its own state.
    transition : array_like, optional
        A fixed table.
    """

    process_structure = ProcessStructure((), is_independent=False, is_additive=False)

    def __init__(
        self,
        *,
        concentration: ArrayLike = MIN_INTERIOR_CONCENTRATION,
        sticky: ArrayLike = 0.0,
        allowed: ArrayLike | None = None,
        transition: ArrayLike | None = None,
    ) -> None:
        super().__init__(concentration, sticky, allowed, transition)

    def __repr__(self) -> str:
        return format_call(type(self).__name__, vars(self.rows), self.settings)

    def format_lines(self) -> list[str]:
        return [f"coupled processes {list(self._processes)}", *super().format_lines()]

    def get_dependencies(self) -> list[DependencyEdge]:
        nodes = [DependencyNode(f"state of {name}", "hidden") for name in self._processes]
        return [DependencyEdge(source, target, 1) for target in nodes for source in nodes]

    def _get_axes(self, states: AxisLabels) -> Axes:
        sources = {f"from_{name}": states for name in self._processes}
        return {"process": self._processes, **sources, "to_state": states}

    def get_renamed_axes(self, parameter: Parameter, states: AxisLabels) -> Axes:
        return self._get_axes(states)

    def _expand_matrices(self, matrices: np.ndarray) -> np.ndarray:
        n_processes, n_states, _ = matrices.shape
        process = np.arange(n_processes).reshape(n_processes, *[1] * n_processes)
        return matrices[process, np.indices((n_states,) * n_processes)]

    def resolve_priors(
        self, data: Sequences | None, states: AxisLabels, start: StartConditions
    ) -> Self:
        if "state" in self._processes:
            raise ValueError('a coupled process cannot be called "state"; rename that column')
        if start.is_stationary:
            raise ValueError(
                'initial="stationary" does not apply to coupled processes, which start '
                'independently but are dependent in the long run; use "uniform", "estimated" or a '
                "vector"
            )
        return super().resolve_priors(data, states, start)

    def compute_transition_values(
        self, parameters: ParameterValues, data: Sequences, xp: ArrayModule
    ) -> TransitionValues:
        table, mapping = parameters["transition"], self._mapping
        batch_shape = table.shape[:1] if xp is np else ()
        shape = (mapping.n_processes, mapping.n_trellis_states, len(mapping.states))
        rows = table.reshape((*batch_shape, *shape)).swapaxes(-3, -2)
        return TransitionValues(mapping.compute_joint(rows))

    def _count_transitions(self, statistics: ExpectedCounts) -> Floats:
        size = self._mapping.n_trellis_states
        joint_counts = statistics.transitions.reshape(-1, size, size)
        return self._mapping.sum_by_state(joint_counts).swapaxes(1, 2)

    def permute_states(self, draws: Draws, processes: Integers, states: Integers) -> Draws:
        """Permute only the states, since each process is identified by its column."""
        table, n_processes = draws["transition"], len(self._processes)
        for process in range(n_processes):
            axis = process + 2
            other_axes = tuple(other for other in range(1, n_processes + 3) if other != axis)
            table = np.take_along_axis(table, np.expand_dims(states[:, process], other_axes), axis)
        targets = np.expand_dims(states, tuple(range(2, n_processes + 2)))
        return draws | {"transition": np.take_along_axis(table, targets, -1)}
