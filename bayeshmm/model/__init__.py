"""The `Model` protocol, and the declared model that implements it."""

from bayeshmm.model.declared import (
    DeclaredModel,
    count_presample_steps,
    extract_selected_process,
    reset_model_priors,
    select_process,
    select_process_index,
    sum_emission_terms_by_state,
    supports_time_segments,
)
from bayeshmm.model.observed_chain import ObservedChainModel, infer_states
from bayeshmm.model.optional_protocols import (
    ConditionalLikelihoodModel,
    ConjugateModel,
    CountScoredModel,
    SelfCheckingModel,
)
from bayeshmm.model.protocol import Model, Observations, get_sequence_key
from bayeshmm.model.symmetry import (
    LabelSymmetries,
    Permutation,
    find_likelihood_symmetries,
    find_symmetries,
    permute_labels,
)

__all__ = [
    "ConditionalLikelihoodModel",
    "ConjugateModel",
    "CountScoredModel",
    "DeclaredModel",
    "LabelSymmetries",
    "Model",
    "Observations",
    "ObservedChainModel",
    "Permutation",
    "SelfCheckingModel",
    "count_presample_steps",
    "extract_selected_process",
    "find_likelihood_symmetries",
    "find_symmetries",
    "get_sequence_key",
    "infer_states",
    "permute_labels",
    "reset_model_priors",
    "select_process",
    "select_process_index",
    "sum_emission_terms_by_state",
    "supports_time_segments",
]
