"""Parameters: their domains, their priors, and how evidence updates them."""

from bayeshmm.parameters.component import (
    Component,
    NutsSettings,
    ObjectiveBlock,
    maximize_numerically,
)
from bayeshmm.parameters.domain_base import scatter_with_constants
from bayeshmm.parameters.domains import (
    CONSTRAINT_KINDS,
    Circle,
    Covariance,
    Interval,
    Real,
    Simplex,
    build_constraint,
)
from bayeshmm.parameters.draws import GROUP_SEEDS_KEY, Draws, compute_weighted_log
from bayeshmm.parameters.influence import STATE_NODE, DependencyEdge, DependencyNode
from bayeshmm.parameters.labelled import (
    AxisLabels,
    LabeledArray,
    UnlabeledAxis,
    align_to_axes,
    attach_labels,
    find_label_indices,
    get_axis_labels,
    get_dimension_labels,
    is_default_index,
    share_label_order,
    to_labeled_array,
)
from bayeshmm.parameters.matrices import (
    compute_cholesky_factors,
    get_diagonals,
    multiply_matrix_vector,
)
from bayeshmm.parameters.matrix_priors import (
    DiagonalInverseGamma,
    InverseWishart,
    SphericalInverseGamma,
)
from bayeshmm.parameters.parameter import (
    LAG_DIMS,
    STATE_DIMS,
    Axes,
    Parameter,
    Parameters,
    Setting,
    broadcast_to_axes,
    convert_setting,
    is_formula,
)
from bayeshmm.parameters.prior_base import LikelihoodStatistics, Prior, format_numbers
from bayeshmm.parameters.priors import MIN_INTERIOR_CONCENTRATION, Normal
from bayeshmm.parameters.probabilities import compute_softmax, sample_categorical
from bayeshmm.parameters.settled import CachedDraws, DrawsCache, cache_per_draws
from bayeshmm.parameters.symmetry import (
    component_dims,
    match_permutations,
    permute_processes,
    stand_ins,
)

__all__ = [
    "CONSTRAINT_KINDS",
    "GROUP_SEEDS_KEY",
    "LAG_DIMS",
    "MIN_INTERIOR_CONCENTRATION",
    "STATE_DIMS",
    "STATE_NODE",
    "Axes",
    "AxisLabels",
    "CachedDraws",
    "Circle",
    "Component",
    "Covariance",
    "DependencyEdge",
    "DependencyNode",
    "DiagonalInverseGamma",
    "Draws",
    "DrawsCache",
    "Interval",
    "InverseWishart",
    "LabeledArray",
    "LikelihoodStatistics",
    "Normal",
    "NutsSettings",
    "ObjectiveBlock",
    "Parameter",
    "Parameters",
    "Prior",
    "Real",
    "Setting",
    "Simplex",
    "SphericalInverseGamma",
    "UnlabeledAxis",
    "align_to_axes",
    "attach_labels",
    "broadcast_to_axes",
    "build_constraint",
    "cache_per_draws",
    "component_dims",
    "compute_cholesky_factors",
    "compute_softmax",
    "compute_weighted_log",
    "convert_setting",
    "find_label_indices",
    "format_numbers",
    "get_axis_labels",
    "get_diagonals",
    "get_dimension_labels",
    "is_default_index",
    "is_formula",
    "match_permutations",
    "maximize_numerically",
    "multiply_matrix_vector",
    "permute_processes",
    "sample_categorical",
    "scatter_with_constants",
    "share_label_order",
    "stand_ins",
    "to_labeled_array",
]
