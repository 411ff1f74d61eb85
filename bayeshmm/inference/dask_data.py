"""Reads a Dask DataFrame or Bag as partitions that stay on their workers. It imports Dask."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, cast

import dask
import numpy as np
import pandas as pd
from dask.bag import Bag

from bayeshmm.data import DataLike, Sequences
from bayeshmm.data.reading import concatenate_sequences
from bayeshmm.data.time_axis import build_time_grid
from bayeshmm.inference.partitions import DataPartitions
from bayeshmm.model import DeclaredModel, Observations

if TYPE_CHECKING:
    from dask.delayed import Delayed

# The total number of steps that are sent to the client, for the default priors and the search.
SUBSAMPLE_STEPS = 100_000


class _DaskPartitions:
    """`DataPartitions` persisted by Dask, which recomputes those of a lost worker."""

    def __init__(self, observations: Iterable["Delayed"]) -> None:
        self._observations = dask.persist(*observations)
        self.n_steps = sum(self.map_observations(lambda partition: partition.data.n_steps))

    def map_observations[R](self, function: Callable[[Observations], R]) -> Iterable[R]:
        return cast(Iterable[R], dask.compute(*map(dask.delayed(function), self._observations)))


def prepare_dask_data(
    model: DeclaredModel, collection: DataLike, known_states: DataLike
) -> tuple[DeclaredModel, Observations, DataPartitions]:
    """Return the model resolved against a subsample, that subsample, and the encoded partitions."""
    is_frame = hasattr(collection, "columns")
    if not (is_frame or isinstance(collection, Bag)):
        raise TypeError(f"Dask data must be a DataFrame or a Bag of sequences, got {collection!r}")
    if is_frame and model.by is None:
        raise ValueError("a Dask DataFrame needs by=, since no sequence may span two partitions")
    if known_states is not None and not isinstance(known_states, str):
        raise TypeError("with Dask data, known_states must be the name of a column")
    read_partition = dask.delayed(_read_partition)
    remote_model = dask.delayed(model, traverse=False)
    raw_partitions = cast(Bag, collection).to_delayed()
    partitions = dask.persist(*(read_partition(remote_model, raw) for raw in raw_partitions))
    step_count = max(SUBSAMPLE_STEPS // len(partitions), 100)
    summaries = dask.compute(*(dask.delayed(_take_head)(p, step_count) for p in partitions))
    if not any(summaries):
        raise ValueError("the Dask collection is empty")
    heads, names = zip(*filter(None, summaries), strict=True)
    if is_frame:
        _validate_whole_sequences(names, model.by)
    subsample = replace(concatenate_sequences(list(heads)), key_name=heads[0].key_name)
    if (times := subsample.time_values) is not None:  # all partitions need the same spacing
        build_time_grid(times, subsample.bounds, model.spacing, subsample.describe_step)
    model, observations = model.prepare_fit(subsample, known_states)
    remote_model = dask.delayed(model, traverse=False)
    nonempty = (p for p, summary in zip(partitions, summaries, strict=True) if summary)
    encoded = (remote_model.encode_data(partition, known_states) for partition in nonempty)
    return model, observations, _DaskPartitions(encoded)


def _read_partition(
    model: DeclaredModel, partition: pd.DataFrame | Iterable[DataLike]
) -> Sequences | None:
    """Return the sequences of a DataFrame or of a Bag's iterable; None if it is empty."""
    if not isinstance(partition, pd.DataFrame):
        items = [list(item) if isinstance(item, str) else item for item in partition]
        return model.read_data(items, is_sequence_list=True) if items else None
    if not len(partition):
        return None
    sequences = model.read_data(partition)
    if sequences.time_values is None:
        raise ValueError(
            "Dask does not keep the order of the rows that it sorts or shuffles, so the order of "
            "each sequence cannot be verified. Name the column of dates or step numbers with time="
        )
    return sequences


def _take_head(data: Sequences | None, step_count: int) -> tuple[Sequences, pd.Index] | None:
    """Return the first `step_count` steps of a partition, and the names of all its sequences."""
    if data is None:
        return None
    step_count = min(step_count, data.n_steps)
    bounds = np.unique(np.minimum(data.bounds, step_count))
    return data.take_steps(np.arange(step_count), bounds), data.names


def _validate_whole_sequences(names: tuple[pd.Index, ...], by: Hashable) -> None:
    all_names = names[0].append(list(names[1:]))
    for name in all_names[all_names.duplicated()]:
        raise ValueError(
            f"sequence {name!r} lies in several partitions; make {by!r} the sorted index, so that "
            "each lies in one, and name the column that orders its rows with time="
        )
