"""Covariates and group labels at each step, and random effects for groups that were not fitted."""

import hashlib
from collections.abc import Hashable
from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bayeshmm.data import Sequences
from bayeshmm.data.values import find_near_duplicate, format_values, to_array
from bayeshmm.parameters import GROUP_SEEDS_KEY, Draws, count_draws
from bayeshmm.regression.factors import CovariateValues
from bayeshmm.regression.formula import Formula
from bayeshmm.regression.syntax import MAX_COLUMNS
from bayeshmm.types import Floats, Integers

type Labels = tuple[Hashable, ...]
type StepMask = NDArray[np.bool_]  # (T,): the steps whose covariates are used

# The label of a group whose random effects are at the center of the population.
TYPICAL_GROUP = "<typical group>"


def check_formula_columns(formula: Formula, data: Sequences) -> None:
    """Raise a ValueError unless `data` has every column that `formula` names."""
    for name in formula.columns:
        if name not in data.columns and not data.is_key(name):
            available = (
                f"it has {format_values(data.columns)}"
                if data.named
                else "the data has no named columns"
            )
            raise ValueError(
                f"the formula {formula.text!r} names {name!r}, which is not a column of the data; "
                f"{available}"
            )


def _check_present(data: Sequences, name: str, is_missing: StepMask) -> None:
    if not is_missing.any():
        return
    step = int(np.argmax(is_missing))
    if data.step_rows[step] < 0:
        raise ValueError(
            f"the covariate {name!r} is needed at a step that has no row: spacing has added "
            f"{data.describe_step(step)}. Add rows that hold the covariates of such steps and NaN "
            'as their observations, or use spacing="rows"'
        )
    raise ValueError(
        f"the covariate {name!r} is missing at {data.describe_step(step)}, where the model "
        "requires a value"
    )


def _mask_column(data: Sequences, name: str, step_mask: StepMask) -> Sequences:
    """Return the column `name` alone, with missing values at the steps outside `step_mask`."""
    selected = data.select_columns([name])
    if step_mask.all():
        return selected
    if data.is_key(name):
        codes, labels = _encode_labels(data, name)
        categories = pd.Index(labels, tupleize_cols=False)
        keys = pd.Categorical.from_codes(np.where(step_mask, codes, -1), categories, ordered=True)
        return replace(data, cells=(keys,), columns=(name,), rows=None, index=None)
    column = selected.get_column(0)
    row_mask = step_mask if data.rows is None else step_mask[data.rows]
    # A nullable dtype keeps integers exact.
    values = pd.array(column) if column.dtype.kind in "biu" else column
    series = pd.Series(values, dtype=object if column.dtype == object else None)
    return replace(selected, cells=(to_array(series.where(row_mask)),))


def _encode_labels(
    data: Sequences, name: Hashable, levels: Labels | None = None
) -> tuple[Integers, Labels]:
    """Return each step's index in `levels` (-1 if missing), and `levels`: by default, sorted."""
    if data.is_key(name):
        # Each sequence is read as one step, so that it has its label at absent dates too.
        labels = pd.Index(data.group_labels, tupleize_cols=False)
        steps = Sequences((labels.to_numpy(),), (name,), np.arange(len(labels) + 1), named=True)
        codes, levels = steps.encode_symbols(levels or labels.unique(), declared_by="")
        return np.repeat(codes, data.lengths), levels
    selected = data.select_columns([name])
    declared_by = "a categorical dtype" if levels is None else ""
    column = selected.get_column(0)
    if levels is None and isinstance(column, pd.Categorical):
        levels = tuple(column.remove_unused_categories().categories)
        levels = levels if column.ordered else tuple(sorted(levels, key=_get_sort_key))
    elif levels is None and pd.isna(column).all():
        levels = ()
    return selected.encode_symbols(levels, declared_by=declared_by)


def _get_sort_key(value: Hashable) -> tuple[bool, Hashable]:
    return isinstance(value, str), value


def encode_group_labels(data: Sequences, name: Hashable, levels: Labels) -> tuple[Integers, Labels]:
    """Return each step's index (-1 if missing) in `levels` plus the new labels, and the latter."""
    codes, labels = _encode_labels(data, name)
    fitted = set(levels)
    new_labels = tuple(label for label in labels if label not in fitted)
    all_labels = (*levels, *new_labels)
    duplicate = find_near_duplicate(all_labels) if new_labels else None
    if duplicate and duplicate[0] >= len(levels):
        raise ValueError(
            f"{name!r} has the group {all_labels[duplicate[0]]!r}, which differs from "
            f"{duplicate[1]!r} only by case, space, a final period or type"
        )
    indices = {label: index for index, label in enumerate(all_labels)}
    return np.array([*(indices[label] for label in labels), -1], dtype=np.int64)[codes], new_labels


def encode_groups(
    data: Sequences, name: str, levels: Labels, step_mask: StepMask
) -> tuple[Integers, Labels]:
    """Apply `encode_group_labels`, and require a label in `step_mask`. Other steps get index 0."""
    codes, new_labels = encode_group_labels(data, name, levels)
    _check_present(data, name, (codes < 0) & step_mask)
    return np.maximum(codes, 0), new_labels if levels or new_labels else (TYPICAL_GROUP,)


def _is_categorical(formula: Formula, data: Sequences, name: str) -> bool:
    if name in formula.categories or data.is_key(name):
        return True
    if isinstance(column := data.select_columns([name]).get_column(0), pd.Categorical):
        return True
    if column.dtype.kind in "biufmM":
        return False
    # Text that is mostly numbers is numeric, so that reading it reports the invalid entries.
    values = pd.Series(np.asarray(column, dtype=object)).dropna().drop_duplicates()
    text = values[[isinstance(value, str) for value in values]].astype(str)
    return bool(
        2 * pd.to_numeric(text.str.replace(",", "."), errors="coerce").isna().sum() > len(values)
    )


def read_covariates(
    formula: Formula, data: Sequences, step_mask: StepMask, reference: CovariateValues | None
) -> CovariateValues:
    """Return floats or categories for each covariate, at the steps in `step_mask` only.

    Types and levels are those of `reference`, in which an absent covariate is numeric. If it is
    None, they are inferred from these steps.
    """
    check_formula_columns(formula, data)
    values: dict[str, Floats | pd.Categorical] = {}
    for name in formula.covariates:
        masked, levels = _mask_column(data, name, step_mask), None
        if reference is None:
            if _is_categorical(formula, masked, name):
                levels = _encode_labels(masked, name)[1]
        elif isinstance(column := reference.get(name), pd.Categorical):
            levels = tuple(column.categories)
        if levels is None:
            numbers = masked.to_numbers()[:, 0]
            _check_present(data, name, np.isnan(numbers) & step_mask)
            values[name] = numbers[step_mask]
            continue
        if len(levels) > MAX_COLUMNS:
            raise ValueError(
                f"the covariate {name!r} has {len(levels)} categories, over the limit of "
                f"{MAX_COLUMNS}; give it a random effect, (1 | {name})"
            )
        codes = _encode_labels(masked, name, levels)[0]
        _check_present(data, name, (codes < 0) & step_mask)
        values[name] = pd.Categorical.from_codes(codes[step_mask], pd.Index(levels), ordered=True)
    return values


def _mix_bits(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Apply the output function of SplitMix64 (Steele, Lea and Flood 2014)."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def generate_group_uniforms(draws: Draws, name: str, labels: Labels, size: int) -> Floats:
    """Return (B, labels, size) numbers in (0, 1) for groups that were not fitted.

    They depend only on the draw's seed, `name` and the label, so a new group has the same effects
    in every batch, at every step of a stream, and in its forecast. NaN stands for the center of the
    population, which applies to `TYPICAL_GROUP` and to draws without seeds, such as `Fit.params`.
    """
    if GROUP_SEEDS_KEY not in draws:
        return np.full((count_draws(draws), len(labels), size), np.nan)
    digests = (hashlib.blake2b(repr((name, label)).encode(), digest_size=8) for label in labels)
    keys = np.frombuffer(b"".join(digest.digest() for digest in digests), dtype="<u8")
    streams = _mix_bits(_mix_bits(draws[GROUP_SEEDS_KEY].astype(np.uint64))[:, None] ^ keys)
    counters = np.arange(1, size + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    result = ((_mix_bits(streams[..., None] + counters) >> np.uint64(12)) + 0.5) / 2.0**52
    result[:, [label == TYPICAL_GROUP for label in labels]] = np.nan
    return np.asarray(result)
