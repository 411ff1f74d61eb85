"""The validated container of observations that inference methods and queries read."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike, NDArray

from bayeshmm.data import labels, retention, times
from bayeshmm.data.presample import PresampleValues
from bayeshmm.data.times import Frequency, Steps
from bayeshmm.data.values import (
    Codes,
    Column,
    encode_symbols,
    format_values,
    get_ordered_symbols,
    to_numbers,
    to_scalar,
    validate_symbols_are_atomic,
)
from bayeshmm.validation import compute_bounds, to_float_array

ROLE_ADVICE = "Name a column of times with time=, and a column of sequence names with by="


@dataclass(eq=False, repr=False)
class Sequences:
    """One or more sequences of observations, with the labels that results will carry.

    *Rows* are the caller's. *Steps* are the trellis's: sequence after sequence, absent dates
    included. Build one with `read`, and treat it, and the arrays it gives, as read-only.

    Attributes
    ----------
    cells : (n_rows, C) array, or tuple of C (n_rows,) arrays
        The values as given, in row order.
    columns : tuple
        Their C names.
    bounds : (S + 1,) int64 array
        Sequence s covers steps ``bounds[s]:bounds[s + 1]``.
    named : bool
        Whether the names came from a DataFrame or Dataset.
    rows : (n_rows,) int64 array or None
        The step of each row; None when row i is step i.
    index : pandas.Index or None
        The time or label of each row, which results carry.
    keys : pandas.Index or None
        The caller's label of each sequence.
    grid : pandas.Index or None
        The time of each step, if the data has times, as opposed to row labels.
    frequency : pandas.DateOffset, number or None
        The time from one step to the next, where it is known.
    presample : dict
        The `PresampleValues` of each autoregressive variable, by its parameters' name prefix.
    key_name : hashable
        The name under which a formula finds each step's sequence, unless a column has that name.
    has_new_sequences : bool
        Whether the sequences differ from the fitted ones, even where their labels are equal.
    row_labels : pandas.Index or None
        The caller's index, where `time=` has put other values in `index`.
    stream_step : int or None
        For a single observation of a stream, its position there, which error messages report.
    """

    cells: np.ndarray | tuple[Column, ...]
    columns: tuple[Hashable, ...]
    bounds: Steps
    named: bool = False
    rows: Steps | None = None
    index: pd.Index | None = None
    keys: pd.Index | None = None
    grid: pd.Index | None = None
    frequency: Frequency | None = None
    presample: dict[str, PresampleValues] = field(default_factory=dict)
    key_name: Hashable = None
    has_new_sequences: bool = False
    row_labels: pd.Index | None = None
    stream_step: int | None = None

    @classmethod
    def from_lengths(cls, lengths: ArrayLike) -> Sequences:
        """Return sequences of these lengths with no columns, for labeling simulations."""
        lengths = np.atleast_1d(lengths)
        bounds = compute_bounds(lengths, int(to_float_array("lengths", lengths).sum()))
        return cls((), (), bounds, has_new_sequences=True)

    def __repr__(self) -> str:
        return f"<Sequences: {self.n_sequences}, of {self.n_steps} steps; columns {self.columns}>"

    @property
    def lengths(self) -> Steps:
        """The number of steps in each sequence."""
        return self.bounds[1:] - self.bounds[:-1]

    @property
    def n_steps(self) -> int:
        """The number of steps in all sequences together."""
        return int(self.bounds[-1])

    @property
    def n_rows(self) -> int:
        """The number of steps that the caller gave."""
        return self.n_steps if self.rows is None else len(self.rows)

    @property
    def n_sequences(self) -> int:
        """The number of sequences."""
        return len(self.bounds) - 1

    @property
    def names(self) -> pd.Index:
        """The label of each sequence."""
        return pd.RangeIndex(self.n_sequences) if self.keys is None else self.keys

    @cached_property
    def step_times(self) -> pd.Index:
        """The time label of each step."""
        if self.grid is not None:
            return self.grid
        if self.index is not None:
            index = times.get_time_level(self.index)
            return index if self.rows is None else index[self.step_rows]
        if self.n_sequences == 1:
            return pd.RangeIndex(self.n_steps)
        return pd.Index(times.compute_positions(self.bounds), copy=False)

    @property
    def time_values(self) -> pd.Index | None:
        """The time of each step, if all sequences have times of one type."""
        return None if self.grid is None or self.grid.dtype == object else self.grid

    @property
    def group_labels(self) -> tuple[Hashable, ...]:
        """The label of each sequence, as a member of a population."""
        return tuple(
            f"<new {name}>" if self.has_new_sequences else to_scalar(name) for name in self.names
        )

    def is_key(self, name: Hashable) -> bool:
        """Return whether `name` refers to the sequence labels, as opposed to a column."""
        return name is not None and name == self.key_name and name not in self.columns

    def get_cached[T](self, key: Hashable, build: Callable[[], T]) -> T:
        """Return `build()`, computed once for each `key`."""
        memory: dict[Hashable, T] = self.__dict__.setdefault("_memory", {})
        if key not in memory:
            memory[key] = build()
        return memory[key]

    def get_column(self, position: int) -> Column:
        """Return the values of one column as given, in row order."""
        return self.cells[position] if isinstance(self.cells, tuple) else self.cells[:, position]

    def copy(self) -> Sequences:
        """Return a copy that shares no buffer with the caller's data, and no unused label."""
        cells, index, row_labels = self.cells, self.index, self.row_labels
        if row_labels is not None and index is not None:
            row_labels = retention.copy_row_labels(row_labels, (self.key_name, index.name))
        return replace(
            self,
            cells=tuple(map(retention.copy_column, cells))
            if isinstance(cells, tuple)
            else cells.copy(),
            index=None if index is None else retention.copy_time_index(index, self.key_name),
            keys=None if self.keys is None else retention.copy_index(self.keys),
            grid=None if self.grid is None else self.grid.copy(deep=True),
            frequency=times.normalize_calendar(self.frequency),
            row_labels=row_labels,
        )

    def select_columns(self, columns: Iterable[Hashable]) -> Sequences:
        """Return the data with only `columns`, in that order."""
        columns = (columns,) if isinstance(columns, str) else tuple(columns)
        columns = tuple(name for name in columns if not self.is_key(name))
        if columns == self.columns:
            return self
        for name in columns:
            if name not in self.columns:
                raise ValueError(
                    f"the data has no column {name!r}; it has {format_values(self.columns)}"
                )
        cells = tuple(self.get_column(self.columns.index(name)) for name in columns)
        return replace(self, cells=cells, columns=columns)

    def drop_columns(self, columns: Collection[Hashable]) -> Sequences:
        """Return the data without `columns`."""
        return self.select_columns(name for name in self.columns if name not in columns)

    def take_steps(self, steps: ArrayLike, bounds: ArrayLike) -> Sequences:
        """Return the ascending `steps`, split into sequences at `bounds`, with their labels."""
        steps = np.asarray(steps, dtype=np.int64)
        bounds = compute_bounds(np.diff(bounds), len(steps))
        kept, rows = steps, None
        if self.rows is not None:
            source = self.step_rows[steps]
            present = np.flatnonzero(source >= 0)
            rows = present[np.argsort(source[present], kind="stable")]
            kept = source[rows]
        cells, index = self.cells, self.index
        if index is None and self.grid is None:
            index = self.step_times if self.rows is None else self.step_times[self.rows]
        return replace(
            self,
            cells=tuple(c[kept] for c in cells) if isinstance(cells, tuple) else cells[kept],
            bounds=bounds,
            rows=None if rows is None or np.array_equal(rows, np.arange(len(steps))) else rows,
            index=None if index is None else index[kept],
            row_labels=None if self.row_labels is None else self.row_labels[kept],
            keys=self.names[self._find_sequences(steps[bounds[:-1]])],
            grid=None if self.grid is None else self.grid[steps],
            presample={},
        )

    def to_numbers(self) -> NDArray[np.float64]:
        """Return the values as a contiguous (n_steps, C) float64 array, with NaN where missing."""
        if isinstance(self.cells, np.ndarray) and self.cells.dtype.kind in "biuf":
            values = np.ascontiguousarray(self.cells, dtype=np.float64)
        else:
            values = np.empty((self.n_rows, len(self.columns)))
            for position in range(len(self.columns)):
                values[:, position] = to_numbers(
                    self.get_column(position), self._build_row_formatter(position)
                )
        values = self.to_steps(values, np.nan)
        if np.count_nonzero(np.isinf(values)):
            self.check_values(values, ~np.isinf(values), "finite (a missing value is NaN)")
        return values

    def encode_symbols(
        self, alphabet: Iterable[Hashable] | None = None, *, declared_by: str = "symbols="
    ) -> tuple[Codes, tuple[Hashable, ...]]:
        """Return the only column as (n_steps,) indexes into an alphabet, with -1 where missing.

        The alphabet, returned too, is by default the distinct values: in the order of an ordered
        categorical, and otherwise sorted. Messages name `declared_by` as the argument that
        declares it.
        """
        if len(self.columns) != 1:
            raise ValueError(
                f"symbols must be in one column, got columns {format_values(self.columns)}. "
                f"{ROLE_ADVICE}"
            )
        column = self.get_column(0)
        if alphabet is None and isinstance(column, pd.Categorical) and column.ordered:
            alphabet = get_ordered_symbols(column)
        codes, alphabet = encode_symbols(
            column, alphabet, self._build_row_formatter(0), declared_by
        )
        return self.to_steps(codes, -1), alphabet

    def infer_alphabet(self, declared_by: str) -> tuple[Hashable, ...]:
        """Return the symbols of the only column, unless each looks like a whole sequence."""
        codes, alphabet = self.encode_symbols(declared_by=declared_by)
        if isinstance(alphabet[0], str) and not isinstance(self.get_column(0), pd.Categorical):
            validate_symbols_are_atomic(alphabet, int((codes >= 0).sum()), declared_by)
        return alphabet

    def describe_step(self, step: int) -> str:
        """Return the position, time and sequence of `step`, for an error message."""
        if self.stream_step is not None:
            return f"step {self.stream_step} of the stream"
        sequence = self._find_sequences(step)
        position = step - self.bounds[sequence]
        row = step if self.rows is None else self.step_rows[step]
        label = times.format_label(self.step_times[step])
        notes = [label] if label not in (str(position), str(row)) else []
        if row != position and (self.index is not None or self.rows is not None):
            notes.append(f"row {row}" if row >= 0 else "absent from the data")
        note = f" ({', '.join(notes)})" if notes else ""
        return f"step {position}{note} of sequence {to_scalar(self.names[sequence])!r}"

    def check_values(self, values: np.ndarray, valid: NDArray[np.bool_], expected: str) -> None:
        """Raise for the first of the (n_steps,) or (n_steps, C) `values` that is not `valid`."""
        if np.count_nonzero(valid) == valid.size:
            return
        entry = np.unravel_index(np.argmin(valid), valid.shape)
        subject = "the data"
        if (values.shape[1] if values.ndim > 1 else 1) == len(self.columns):
            subject = self._describe_column(int(entry[1]) if len(entry) > 1 else 0)
        raise ValueError(
            f"{subject} is {to_scalar(values[entry])!r} at {self.describe_step(int(entry[0]))}, "
            f"but must be {expected}"
        )

    def label_array(
        self,
        values: np.ndarray,
        dims: tuple[str, ...],
        coords: Mapping[str, labels.Labels] | None = None,
        name: Hashable = None,
    ) -> xr.DataArray:
        """Return `values`, whose "time" axis runs over steps, labeled and in row order."""
        values = np.asarray(values)
        if self.rows is not None:
            values = values.take(self.rows, axis=dims.index("time"))
        return labels.build_data_array(values, dims, *self._coordinates, coords or {}, name)

    def build_future_labels(self, steps: int) -> list[pd.Index]:
        """Return the `steps` time labels after the end of each sequence."""
        own = self.step_times
        is_numbered = self.index is not None and times.is_row_numbers(self.index)
        if is_numbered and self.grid is None and self.n_sequences > 1:
            own = pd.Index(
                times.compute_positions(self.bounds)
            )  # the next row is another sequence's
        return times.build_future_labels(own, self.bounds, self.frequency, steps)

    @cached_property
    def step_rows(self) -> Steps:
        """The row of each step, or -1 for an absent date."""
        return self.to_steps(np.arange(self.n_rows), -1)

    @cached_property
    def _coordinates(self) -> tuple[labels.Axis, np.ndarray]:
        """The time and the sequence of each row."""
        if self.index is not None:
            time = times.get_time_level(self.index)
        elif self.grid is None and self.rows is None and len(self.bounds) == 2:
            time = pd.RangeIndex.from_range(range(self.bounds[1]), "time")
        else:
            time = self.step_times if self.rows is None else self.step_times[self.rows]
        sequence = labels.build_sequence_labels(self.keys, self.bounds, self.rows)
        return labels.build_index("time", time), sequence

    def _find_sequences(self, steps: int | Steps) -> Steps:
        return np.searchsorted(self.bounds, steps, side="right") - 1

    def to_steps(self, values: np.ndarray, missing: float) -> np.ndarray:
        """Return `values`, given by row, as a contiguous array by step."""
        if self.rows is None:
            # Numba would compile every kernel a second time for a read-only array.
            return values if values.flags.writeable and values.flags.c_contiguous else values.copy()
        spread = np.full((self.n_steps, *values.shape[1:]), missing, dtype=values.dtype)
        spread[self.rows] = values
        return spread

    def _describe_column(self, position: int) -> str:
        anonymous = not self.named and self.columns == (0,)
        return "the data" if anonymous else f"column {self.columns[position]!r}"

    def _build_row_formatter(self, position: int) -> partial[str]:
        return partial(
            self.describe_row, self._describe_column(position), self.get_column(position)
        )

    def describe_row(self, subject: str, column: Column, row: int) -> str:
        """Return a value and its position, for an error message."""
        step = row if self.rows is None else self.rows[row]
        return f"{subject} is {to_scalar(column[row])!r:.80} at {self.describe_step(step)}"
