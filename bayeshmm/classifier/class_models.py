"""`ClassModels`: one set of parameter draws per class, and the scores that they give to sequences.

C is the number of classes, S of sequences, T of steps and K of states.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bayeshmm import parallel
from bayeshmm.classifier.inputs import select_sequences
from bayeshmm.data import Sequences
from bayeshmm.data.values import to_scalar
from bayeshmm.inference import label_final_steps
from bayeshmm.model import DeclaredModel, Observations
from bayeshmm.parameters import Draws, compute_derived, count_draws, select_draws
from bayeshmm.trellis.batch import Trellis
from bayeshmm.types import Floats, Integers
from bayeshmm.validation import check_memory

# Sequences are scored in batches of about this many steps, which bounds the memory use.
BATCH_STEPS = 4096


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """The training data of a classifier, as a whole and split by class."""

    data: Sequences
    class_indices: Integers  # (S,)
    class_prior: Floats  # (C,)
    class_observations: tuple[Observations, ...]
    estimate: str


@dataclass(frozen=True, eq=False)
class ClassModels:
    """A model resolved on the data of all classes, with separate draws for each class."""

    model: DeclaredModel
    class_draws: tuple[Draws, ...]
    end_in_last_state: bool
    cores: int | None = None
    # Returns (C, T, K) log scores that replace the model's emission densities.
    emission_scorer: Callable[[Observations], Floats] | None = None
    # The factor on the log-likelihoods in the class posterior.
    likelihood_scale: float = 1.0

    def encode_sequences(self, data: Sequences) -> Observations:
        """Encode `data`, with each final step labeled if paths must end in the last state."""
        if not self.end_in_last_state:
            return self.model.encode_sequences(data)
        known_states = label_final_steps(data.bounds, len(self.model.states))
        return self.model.encode_sequences(data, known_states)

    def split_batches(self, data: Sequences) -> list[Sequences]:
        """Split `data` into batches of whole sequences, in order."""
        n_cells = 4 * int(data.lengths.max()) * self.model.state_mapping.n_trellis_states
        check_memory("the trellis", n_cells, "use shorter sequences")
        starts = np.flatnonzero(np.diff(data.bounds[:-1] // BATCH_STEPS)) + 1
        batches = np.split(np.arange(data.n_sequences), starts)
        return [select_sequences(data, indices) for indices in batches]

    def score_sequences(self, data: Sequences, use_viterbi: bool) -> Floats:
        """Return the (S, C) log-likelihoods. Each batch is encoded once, for all classes."""

        def encode_and_score(batch: Sequences) -> Floats:
            return self.score_batch(self.encode_sequences(batch), use_viterbi)

        batches = self.split_batches(data)
        return np.concatenate(list(parallel.map_parallel(encode_and_score, batches, self.cores)))

    def score_batch(self, observations: Observations, use_viterbi: bool = False) -> Floats:
        """Return the (S, C) logs of the mean likelihood over the draws of each class."""
        emission_scores, columns = self._compute_emission_scores(observations), []
        for class_draws, class_scores in zip(self.class_draws, emission_scores, strict=True):
            draws = self.model.parameters.add_group_seeds(class_draws)
            n_draws, total = count_draws(draws), np.full(observations.data.n_sequences, -np.inf)
            for batch in parallel.split_batches(n_draws, observations.trellis_size):
                trellis = self._build_trellis(
                    select_draws(draws, batch), observations, class_scores
                )
                scores = trellis.viterbi().log_prob if use_viterbi else trellis.log_likelihood()
                total = np.logaddexp(total, np.logaddexp.reduce(scores, axis=0))
            columns.append(total - math.log(n_draws))
        return np.column_stack(columns)

    def compute_log_posterior(self, scores: Floats, class_prior: Floats) -> Floats:
        """Return (S, C) log p(class | sequence). Each row of `scores` needs a finite entry."""
        relative_scores = scores - scores.max(axis=1, keepdims=True)
        log_joint = self.likelihood_scale * relative_scores + np.log(class_prior)
        return np.asarray(log_joint - np.logaddexp.reduce(log_joint, axis=1, keepdims=True))

    def decode_path(self, class_index: int, observations: Observations) -> tuple[Integers, float]:
        """Return the (T,) Viterbi path at the mean draw of a class, and its log probability."""
        draws = self.class_draws[class_index]
        point = draws if count_draws(draws) == 1 else self.model.parameters.compute_mean(draws)
        class_scores = self._compute_emission_scores(observations)[class_index]
        trellis = self._build_trellis(point, observations, class_scores)
        decoded = trellis.viterbi()
        trellis.check_possible(decoded.log_prob, observations.data.describe_step)
        return decoded.paths[0], float(decoded.log_prob.sum())

    def check_sequence_lengths(self, data: Sequences) -> None:
        """Raise `ValueError` for a sequence whose length prevents it from ending as required."""
        if not self.end_in_last_state:
            return
        model, mapping = self.model, self.model.state_mapping
        point = compute_derived(model.chain, model.parameters.get_initial_values())
        log_emission = np.zeros((1, data.n_steps, mapping.n_trellis_states))
        scores = Trellis(model.build_chain_arrays(point, data), log_emission).viterbi().log_scores
        can_end = mapping.sum_by_state(1.0 * (scores[0] > -np.inf))[:, -1] > 0
        for sequence in np.flatnonzero(~can_end[data.bounds[1:] - 1]):
            steps = np.flatnonzero(can_end)
            offsets = steps - data.bounds[np.searchsorted(data.bounds, steps, side="right") - 1]
            minimum = f", which takes at least {offsets.min() + 1}" if len(offsets) else ""
            raise ValueError(
                f"sequence {to_scalar(data.names[sequence])!r} has {data.lengths[sequence]} steps, "
                f"and no path of that length ends in the last state{minimum}; use fewer states, "
                "allow skips, or set end_in_last_state=False"
            )

    def _compute_emission_scores(self, observations: Observations) -> list[Floats | None]:
        """Return the (T, K) replacement emission scores of each class, or None for each."""
        if self.emission_scorer is None:
            return [None] * len(self.class_draws)
        return list(self.emission_scorer(observations))

    def _build_trellis(
        self, draws: Draws, observations: Observations, emission_scores: Floats | None
    ) -> Trellis:
        if emission_scores is None:
            return self.model.build_trellis(draws, observations)
        log_emission = np.repeat(emission_scores[None], count_draws(draws), axis=0)
        return observations.build_trellis(
            self.model.build_chain_arrays(draws, observations.data),
            self.model.state_mapping.expand_to_trellis(log_emission),
        )
