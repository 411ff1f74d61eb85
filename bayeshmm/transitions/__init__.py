"""The hidden process of a model, and the analysis of transition matrices.

A `LatentChain` combines a `Transition` with an `InitialDistribution`. To add a kind of transition,
subclass `Transition`, whose docstring describes the interface.
"""

from bayeshmm.transitions.augmentation import ChainTensors
from bayeshmm.transitions.base import (
    ExpectedCounts,
    ParameterValues,
    StartConditions,
    StationaryStart,
    Transition,
    TransitionStructure,
    TransitionSymmetries,
    TransitionValues,
    merge_counts,
)
from bayeshmm.transitions.chain import LatentChain, set_sequence_key
from bayeshmm.transitions.dirichlet import (
    DirichletRows,
    build_dirichlet_rows,
    build_history_edges,
    build_observed_rows,
    check_history_count,
    count_declared_states,
    get_declared_states,
    is_declared_left_to_right,
)
from bayeshmm.transitions.hierarchical import HierarchicalRows
from bayeshmm.transitions.initial import InitialDistribution
from bayeshmm.transitions.logit import LogitRows
from bayeshmm.transitions.matrices import (
    MAX_SYMBOLS,
    StatesLike,
    align_state_vector,
    build_matrix_frame,
    parse_states,
    read_square_matrix,
)
from bayeshmm.transitions.matrix_analysis import (
    compute_absorption,
    compute_hitting_times,
    compute_period,
    compute_stationary_by_reduction,
    find_communicating_classes,
)
from bayeshmm.transitions.periodicity import cyclic_periods
from bayeshmm.transitions.processes import (
    Coupled,
    Factorial,
    encode_label_range,
)
from bayeshmm.transitions.semi_markov import SemiMarkov
from bayeshmm.transitions.time_varying import TimeVaryingTransition

__all__ = [
    "MAX_SYMBOLS",
    "ChainTensors",
    "Coupled",
    "DirichletRows",
    "ExpectedCounts",
    "Factorial",
    "HierarchicalRows",
    "InitialDistribution",
    "LatentChain",
    "LogitRows",
    "ParameterValues",
    "SemiMarkov",
    "StartConditions",
    "StatesLike",
    "StationaryStart",
    "TimeVaryingTransition",
    "Transition",
    "TransitionStructure",
    "TransitionSymmetries",
    "TransitionValues",
    "align_state_vector",
    "build_dirichlet_rows",
    "build_history_edges",
    "build_matrix_frame",
    "build_observed_rows",
    "check_history_count",
    "compute_absorption",
    "compute_hitting_times",
    "compute_period",
    "compute_stationary_by_reduction",
    "count_declared_states",
    "cyclic_periods",
    "encode_label_range",
    "find_communicating_classes",
    "get_declared_states",
    "is_declared_left_to_right",
    "merge_counts",
    "parse_states",
    "read_square_matrix",
    "set_sequence_key",
]
