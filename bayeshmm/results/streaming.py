"""Online filtering, one observation at a time."""

import math
from collections.abc import Hashable, Iterable, Mapping
from copy import copy
from typing import cast

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from bayeshmm.data import DataLike, Sequences
from bayeshmm.data.continuation import StreamClock
from bayeshmm.data.presample import PresampleValues
from bayeshmm.data.tables import convert_to_pandas
from bayeshmm.data.times import get_time_level, is_numeric, parse_dates
from bayeshmm.data.values import Column, format_values, to_array, to_scalar
from bayeshmm.model import ConditionalLikelihoodModel, Model
from bayeshmm.parameters import CachedDraws
from bayeshmm.results.covariates import convert_to_frame
from bayeshmm.results.fitted_model import FittedModel
from bayeshmm.results.query import build_query
from bayeshmm.state_mapping import build_label_index
from bayeshmm.types import Floats

_SINGLE_STEP_BOUNDS = np.array([0, 1], dtype=np.int64)


def _read_cell(value: object) -> Column:
    """Return one scalar as a column of length 1."""
    cell = to_array([np.nan if value is None or value is np.ma.masked else value])
    if cell.ndim > 1:
        raise ValueError(f"observation must be one step, but it holds {value!r:.80}")
    return cell


def _read_observation(observation: DataLike, model: Model) -> Sequences | None:
    """Return `observation` as one step, or None for a scalar missing value (all columns)."""
    if isinstance(observation, tuple):
        if observation in model.variables[0].symbols:
            return Sequences((np.fromiter([observation], object),), (0,), _SINGLE_STEP_BOUNDS)
        if hasattr(observation, "_asdict"):  # a named tuple
            observation = observation._asdict()
    elif isinstance(observation, xr.DataArray) and observation.ndim == 1:
        series = observation.to_series()
        observation = series if series.index.inferred_type == "string" else observation
    elif isinstance(observation, pd.DataFrame):
        if len(observation) != 1:
            raise ValueError(f"observation must be one step, got {len(observation)} rows")
        observation = {name: column.iloc[0] for name, column in observation.items()}
    if isinstance(observation, Mapping | pd.Series):
        cells = tuple(_read_cell(value) for _, value in observation.items())
        return Sequences(cells, tuple(observation.keys()), _SINGLE_STEP_BOUNDS, named=True)
    if pd.api.types.is_list_like(observation) and np.ndim(cast(ArrayLike, observation)):
        cells = tuple(map(_read_cell, cast(Iterable[object], observation)))
        return Sequences(cells, tuple(range(len(cells))), _SINGLE_STEP_BOUNDS)
    cell = _read_cell(observation)
    return None if pd.isna(cell[0]) else Sequences((cell,), (0,), _SINGLE_STEP_BOUNDS)


def _read_step_covariates(covariates: DataLike) -> dict[Hashable, Column]:
    """Return each covariate as a column of length 1."""
    frame = convert_to_frame(covariates)
    if len(frame) != 1:
        raise ValueError(f"covariates must be those of one step, got {len(frame)} rows")
    return {name: to_array(column) for name, column in frame.items()}


def _find_time(observation: DataLike, step: Sequences, model: Model) -> pd.Index | None:
    """Return the time of a step, from the column `model.time` or from the label of its row."""
    if model.time in step.columns and step.named:
        return pd.Index(step.get_column(step.columns.index(model.time)))
    if isinstance(observation, pd.DataFrame):
        labels = get_time_level(observation.index)
        is_named_number = labels.name not in (None, model.by) and is_numeric(labels)
        return labels if is_named_number or parse_dates(labels) is not None else None
    label = observation.name if isinstance(observation, pd.Series) else None
    return pd.Index([label]) if isinstance(label, pd.Timestamp | pd.Period) else None


class Stream:
    """An online filter, as returned by `Fit.stream`. Each step takes constant time and memory.

    Attributes
    ----------
    n_steps : int
        The number of steps filtered so far, including missing ones.
    log_score : float
        The log predictive density of those steps, as `Fit.log_score` computes it.
    """

    def __init__(self, fitted: FittedModel, covariates: DataLike = None) -> None:
        model = self._model = fitted.model
        self._default_covariates = _read_step_covariates(covariates)
        self._draws = CachedDraws(model.parameters.add_group_seeds(fitted.draws))
        self._state_index = build_label_index(fitted.states).rename("state")
        for dim, labels in model.state_mapping.extra_axes.items():
            levels = [build_label_index(labels).rename(dim), self._state_index]
            self._state_index = pd.MultiIndex.from_product(levels)
        self._clock = StreamClock(model.spacing)
        # The name of the fitted sequence that the stream continues, as an index of length 1.
        self._keys: pd.Index | None = None
        self._presample: dict[str, PresampleValues] = {}
        # (B, 1, K). Logarithms keep a state from underflowing before later data favors it.
        self._log_filtered: Floats | None = None
        self._log_likelihoods = np.zeros((fitted.n_draws, 1, 1))
        # Set if the likelihood is conditional on the stream's first steps.
        self._conditional_model = model if isinstance(model, ConditionalLikelihoodModel) else None
        self.n_steps = 0

    def _continue_sequence(self, fitted: FittedModel, sequence: Hashable) -> None:
        """Move the stream to the end of the fitted `sequence`."""
        query = build_query(fitted)
        data = query.observations.data
        if sequence not in data.names and (sequence is not None or data.n_sequences > 1):
            raise ValueError(
                "sequence must name the fitted sequence to continue "
                f"({format_values(data.names)}), got {sequence!r}"
            )
        index = 0 if sequence is None else data.names.get_loc(sequence)
        self._log_filtered = query.collect_batches(
            lambda draws: query.run_forward(draws).compute_final_filter()[:, [index]],
            fitted.draws,
            1,
            fitted.model.state_mapping.n_trellis_states,
        )
        presample = query.observations.encoded.get_presample("last")
        self._presample = {
            name: values.select_sequences([index]) for name, values in presample.items()
        }
        if data.time_values is not None:
            times = data.time_values[data.bounds[index] : data.bounds[index + 1]]
            self._clock = self._clock.record_times(times, data.frequency)
        self._keys, self._conditional_model = data.names[[index]], None

    @property
    def log_score(self) -> float:
        """The log predictive density of the steps so far, as `Fit.log_score` computes it."""
        log_likelihoods = self._log_likelihoods.ravel()
        return float(np.logaddexp.reduce(log_likelihoods) - math.log(len(log_likelihoods)))

    def update(self, observation: DataLike, *, covariates: DataLike = None) -> pd.Series:
        """Filter one step, and return p(state | all steps so far), averaged over draws.

        Parameters
        ----------
        observation : scalar, list, dict or row of a DataFrame
            None or NaN is a missing step. If the observation has a time, in the model's `time`
            column or as its index, that time must follow the earlier ones, and the model's
            `spacing` inserts a missing step for each absent time.
        covariates : dict, optional
            The covariates of this step, unless `observation` contains them.

        Returns
        -------
        pandas.Series
            Probabilities, indexed by state, or by process and state.

        Raises
        ------
        ValueError
            If the observation is invalid or impossible. The stream is then unchanged.
        """
        model, observation = self._model, convert_to_pandas(observation)
        step, time = _read_observation(observation, model), None
        if step is not None and step.named:
            self._validate_sequence_name(step)
            time = _find_time(observation, self._attach_covariates(step, covariates), model)
        clock, n_absent = self._clock.add_step(time)
        if n_absent:
            self._filter_after_absent_steps(n_absent, step, observation, covariates)
        else:
            self._filter_step(step, observation, covariates)
        self._clock = clock
        assert self._log_filtered is not None
        mean = np.exp(self._log_filtered[:, 0]).sum(axis=0) / len(self._log_filtered)
        probabilities = model.state_mapping.sum_by_state(mean).ravel()
        return pd.Series(probabilities, self._state_index.view(), copy=False)

    def _attach_covariates(self, step: Sequences, covariates: DataLike) -> Sequences:
        """Add the stream's sequence name and position, and any absent covariates, to `step`."""
        columns = self._default_covariates
        if covariates is not None:
            columns = columns | _read_step_covariates(covariates)
        columns = {name: cell for name, cell in columns.items() if name not in step.columns}
        step.cells, step.columns = (*step.cells, *columns.values()), (*step.columns, *columns)
        step.keys, step.has_new_sequences = self._keys, self._keys is None
        step.stream_step = self.n_steps
        return step

    def _validate_sequence_name(self, step: Sequences) -> None:
        """Raise if `step` names another sequence than the fitted one that the stream continues."""
        by = self._model.by
        if self._keys is not None and by in step.columns:
            name = step.get_column(step.columns.index(by))[0]
            if name != self._keys[0]:
                raise ValueError(
                    f"the observation has {by}={to_scalar(name)!r}, but the stream continues "
                    f"sequence {to_scalar(self._keys[0])!r}"
                )

    def _filter_after_absent_steps(
        self, n_absent: int, step: Sequences | None, observation: DataLike, covariates: DataLike
    ) -> None:
        """Filter `n_absent` missing steps and then `step`, or raise and change nothing."""
        updated = copy(self)
        try:
            for _ in range(n_absent):
                updated._filter_step(None, None, None)
        except ValueError as error:
            raise ValueError(
                f"the observation follows {n_absent} absent steps, which need covariates. "
                "Pass each to update, with None as its observation"
            ) from error
        updated._filter_step(step, observation, covariates)
        self.__dict__.update(updated.__dict__)

    def _filter_step(
        self, step: Sequences | None, observation: DataLike, covariates: DataLike
    ) -> None:
        """Update the filtered distribution with one step, or raise and change nothing."""
        model, previous = self._model, self._log_filtered
        log_emission: Floats | float = 0.0
        if step is None:
            missing_step = self._attach_covariates(Sequences.from_lengths(1), covariates)
            chain = model.build_chain_arrays(self._draws, missing_step)
            presample = {
                name: values.append_missing_step() for name, values in self._presample.items()
            }
        else:
            step.presample = self._presample
            observations = model.encode_data(self._attach_covariates(step, covariates))
            trellis = model.build_trellis(self._draws, observations)
            chain, log_emission = trellis.chain, trellis.log_emission
            presample = observations.encoded.get_presample("last")
        if previous is not None:
            chain.check_entry()
            conditional = self._conditional_model
            if conditional is not None and self.n_steps < conditional.n_leading_steps:
                chain = conditional.continue_leading_steps(chain, previous)
            else:
                chain = chain.continue_from(previous)
        log_joint = chain.log_initial + log_emission
        log_predictive = np.logaddexp.reduce(log_joint, axis=2, keepdims=True)
        if not log_predictive.min() > -np.inf:
            raise ValueError(
                f"{observation!r:.80} is impossible under the model at step {self.n_steps} of the "
                "stream: no reachable state can emit it"
            )
        self._log_filtered, self._presample = log_joint - log_predictive, presample
        self._log_likelihoods = self._log_likelihoods + log_predictive
        self.n_steps += 1


def start_stream(
    fitted: FittedModel, continues: bool, sequence: Hashable, covariates: DataLike
) -> Stream:
    """Return a filter at the start of a sequence or the end of a fitted one. See `Fit.stream`."""
    if not isinstance(continues, bool | np.bool_):
        raise TypeError(
            f"continues must be True or False, got {continues!r:.80}; pass observations to the "
            "stream's update method"
        )
    if sequence is not None and not continues:
        raise ValueError(f"sequence={sequence!r} needs continues=True")
    stream = Stream(fitted, covariates)
    if continues:
        stream._continue_sequence(fitted, sequence)
    return stream
