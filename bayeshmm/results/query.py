"""`Query`: the data of one method call on a fit, and its evaluation over batches of draws."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bayeshmm import parallel
from bayeshmm.data import DataLike, Sequences
from bayeshmm.data.continuation import continue_sequences
from bayeshmm.model import Model, Observations
from bayeshmm.parameters import Draws, DrawsCache, count_draws, select_draws
from bayeshmm.results.fitted_model import FittedModel
from bayeshmm.trellis.batch import ForwardTables, Trellis
from bayeshmm.trellis.chunks import run_checked_forward
from bayeshmm.types import Floats, Integers
from bayeshmm.validation import check_memory


class History(NamedTuple):
    """The fitted data that new data follows, with `continues=True`."""

    query: Query
    # For each new sequence, the index of the fitted sequence that it continues.
    sequence_indices: Integers


@dataclass(eq=False)
class Query:
    """Encoded data, and the model under which it is evaluated."""

    model: Model
    observations: Observations
    history: History | None = None
    draws_cache: DrawsCache | None = None

    def build_trellis(self, draws: Draws) -> Trellis:
        """Return the trellis for `draws`, starting from the end of the history if there is one."""
        if self.draws_cache is not None and count_draws(draws) == 1:
            draws = self.draws_cache.get_cached_draws(draws)
        trellis = self.model.build_trellis(draws, self.observations)
        if self.history is None:
            return trellis
        previous, sequence_indices = self.history
        log_filtered = previous.run_forward(draws).compute_final_filter()[:, sequence_indices]
        return Trellis(trellis.chain.continue_from(log_filtered), trellis.log_emission)

    def run_forward(self, draws: Draws) -> ForwardTables:
        """Run the forward algorithm, or raise an error that names the first impossible step."""
        return run_checked_forward(self.build_trellis(draws), self.observations.data.describe_step)

    def check_leave_one_out(self, operation: str, remedy: str) -> None:
        """Raise `ValueError` if the density of a step depends on the values of earlier steps."""
        if self.observations.data.presample:
            raise ValueError(
                f"{operation} cannot leave out a step of an autoregression, because its value is "
                f"also a lag of later steps; {remedy}"
            )

    def map_batches[R](self, function: Callable[[Draws], R], draws: Draws) -> Iterator[R]:
        """Yield `function(batch)` in order, holding only a few batches of `draws` in memory."""
        draws = self.model.parameters.add_group_seeds(draws)
        return parallel.map_parallel(
            lambda batch: function(select_draws(draws, batch)), self._split_batches(draws)
        )

    def map_random_batches[R](
        self,
        function: Callable[[Draws, np.random.Generator], R],
        draws: Draws,
        rng: np.random.Generator,
    ) -> Iterator[R]:
        """Yield `function(batch, batch_rng)` in order, with an independent generator per batch."""
        draws, batches = self.model.parameters.add_group_seeds(draws), self._split_batches(draws)
        generators = rng.spawn(len(batches)) if len(batches) > 1 else [rng]
        return parallel.map_parallel(
            lambda task: function(select_draws(draws, task[0]), task[1]),
            list(zip(batches, generators, strict=True)),
        )

    def collect_batches(
        self, function: Callable[[Draws], Floats], draws: Draws, *shape: int
    ) -> Floats:
        """Write the (B, *shape) results of `function` into one preallocated array."""
        n_draws, start = count_draws(draws), 0
        check_memory(
            f"the result for {n_draws} draws",
            n_draws * math.prod(shape),
            "use fewer draws or steps",
        )
        result = np.empty((n_draws, *shape))
        for values in self.map_batches(function, draws):
            result[start : start + len(values)] = values
            start += len(values)
        return result

    def average_batches(self, sum_batch: Callable[[Draws], Floats], draws: Draws) -> Floats:
        """Return the mean over `draws`. `sum_batch` must return a new array of a batch's sum."""
        if (n_draws := count_draws(draws)) == 1:
            return sum_batch(draws)
        sums = self.map_batches(sum_batch, draws)
        result = next(sums)
        for batch_sum in sums:
            result += batch_sum
        result /= n_draws
        return result

    def _split_batches(self, draws: Draws) -> list[slice]:
        size = self.observations.trellis_size
        if self.history is not None:
            size += self.history.query.observations.trellis_size
        return parallel.split_batches(count_draws(draws), size)


def build_query(
    fitted: FittedModel,
    data: DataLike = None,
    known_states: DataLike = None,
    continues: bool = False,
    *,
    needs_trellis: bool = True,
) -> Query:
    """Return a query on `data`, or on the fitted data without its fitted `known_states`."""
    model, training = fitted.model, fitted.observations
    if training is None and (data is None or continues):
        raise ValueError("this fit holds no data, only parameters; pass all the data")
    if data is not None:
        observations = model.encode_data(data, known_states)
    elif continues:
        raise ValueError("continues=True needs the new data that follows the fitted data")
    else:
        assert training is not None
        if known_states is None:
            observations = Observations(training.data, training.encoded, training.state_mapping)
        else:
            observations = model.encode_data(training.data, known_states)
    if needs_trellis:
        check_memory("the trellis", 3 * observations.trellis_size, "pass fewer steps at a time")
    history = None
    if continues:
        previous = build_query(fitted, needs_trellis=needs_trellis)
        history = History(previous, _match_sequences(previous.observations.data, observations.data))
        observations = _continue_observations(model, history, observations)
    elif data is not None and training is not None and model.parameters.is_hierarchical:
        # Only a name, and not an index in a list, gives a sequence the effects of a fitted one.
        has_names = model.by is not None and observations.data.keys is not None
        if not has_names and not _has_same_values(training, observations):
            new_data = replace(observations.data, has_new_sequences=True)
            observations = _encode_again(model, new_data, observations.known_states)
    return Query(model, observations, history, fitted.draws_cache)


def restore_known_states(fitted: FittedModel, query: Query) -> Query | None:
    """Return `query` with the fitted `known_states`, or None if its data is not the fitted data."""
    training = fitted.observations
    if training is None or not _has_same_values(training, query.observations):
        return None
    observations = replace(query.observations, known_states=training.known_states)
    return replace(query, observations=observations)


def _has_same_values(first: Observations, second: Observations) -> bool:
    return np.array_equal(first.data.bounds, second.data.bounds) and np.array_equal(
        first.encoded.values, second.encoded.values, equal_nan=True
    )


def _encode_again(model: Model, data: Sequences, known_states: Integers | None) -> Observations:
    """Encode modified `data`, and attach `known_states`, which are already encoded."""
    return replace(model.encode_data(data), known_states=known_states)


def _match_sequences(previous: Sequences, new: Sequences) -> Integers:
    """Return each new sequence's index in `previous`: by name if both have names, else by order."""
    if previous.keys is not None and new.keys is not None:
        indices = np.asarray(previous.names.get_indexer(new.names), dtype=np.int64)
        if len(unmatched := new.names[indices < 0]):
            name = next(iter(unmatched))
            raise ValueError(f"continues=True, but the fitted data has no sequence {name!r}")
        return indices
    if previous.n_sequences != new.n_sequences:
        raise ValueError(
            f"continues=True needs one new sequence for each of the {previous.n_sequences} fitted "
            f"ones, got {new.n_sequences}"
        )
    return np.arange(new.n_sequences)


def _continue_observations(model: Model, history: History, new: Observations) -> Observations:
    """Return `new` with the time grid, sequence names and presample values of `history`."""
    previous, indices = history.query.observations, history.sequence_indices
    data = continue_sequences(previous.data, indices, new.data, model.spacing)
    if data.n_steps == new.data.n_steps:
        new = replace(new, data=data)
    else:  # missing steps were inserted for the absent times between the two
        known_states = new.known_states
        if known_states is not None:
            by_row = known_states if new.data.rows is None else known_states[new.data.rows]
            known_states = data.to_steps(by_row, -1)
        new = _encode_again(model, replace(data, presample={}), known_states)
    if model.parameters.is_hierarchical and new.data.keys is None:
        new = _encode_again(model, replace(new.data, keys=previous.data.keys), new.known_states)
    if presample := previous.encoded.get_presample("last"):
        presample = {name: values.select_sequences(indices) for name, values in presample.items()}
        new = _encode_again(model, replace(new.data, presample=presample), new.known_states)
    return new
