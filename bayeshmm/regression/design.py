"""A formula's design matrices, with its transforms and scales frozen to reference data."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial, reduce
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd

from bayeshmm.data import Sequences
from bayeshmm.global_state import lock_global_state
from bayeshmm.regression.covariates import Labels, StepMask, encode_groups, read_covariates
from bayeshmm.regression.factors import (
    CodedTerm,
    Coding,
    Contrast,
    CovariateValues,
    Factor,
    FactorLookup,
    choose_coding,
    count_coded_columns,
)
from bayeshmm.regression.formula import Formula, add_error_context, parse_factor
from bayeshmm.regression.syntax import format_expression
from bayeshmm.types import Floats, Integers
from bayeshmm.validation import check_memory

# A `Coding` with each factor as text, for saving.
type SerializedCoding = dict[str | None, list[list[tuple[str, bool]]]]
# From the index of a row to its location in the data, for an error message.
type RowLocator = Callable[[int], str]

# A column is collinear if its residual on earlier columns is below this fraction of its norm.
_COLLINEARITY_TOLERANCE = 1e-11


class GroupDesign(NamedTuple):
    """The terms of one grouping, at M rows."""

    matrix: Floats  # (M, Q)
    codes: Integers  # (M,): indices into the fitted groups, followed by `new_labels`
    new_labels: Labels


@dataclass(frozen=True, eq=False)
class DesignMatrices:
    """The design of the common terms, and of each grouping's terms, at M rows."""

    common: Floats  # (M, P)
    grouped: dict[str, GroupDesign]

    def select_rows(self, rows: Integers) -> DesignMatrices:
        """Return the design at the indices `rows`."""
        grouped = {
            n: GroupDesign(g.matrix[rows], g.codes[rows], g.new_labels)
            for n, g in self.grouped.items()
        }
        return replace(self, common=self.common[rows], grouped=grouped)

    @cached_property
    @lock_global_state
    def unique_rows(self) -> tuple[DesignMatrices, Integers]:
        """The distinct rows, in order of appearance, and the index of each row among them."""
        parts = [self.common, *(part for g in self.grouped.values() for part in g[:2])]
        frame = pd.DataFrame(np.column_stack(parts))
        index = (
            frame.groupby(list(frame.columns), sort=False).ngroup().to_numpy(np.int64, copy=True)
        )
        return self.select_rows(np.unique(index, return_index=True)[1]), index


def _format_column_names(factor: Factor, contrast: Contrast | None, quote_names: bool) -> list[str]:
    name = format_expression(factor.expression, quote_names)
    if contrast is not None:
        return [f"{name}[{label}]" for label in contrast.labels]
    column_count = factor.count_columns(True)
    return [name] if column_count == 1 else [f"{name}[{index}]" for index in range(column_count)]


def _multiply_rowwise(left: Floats, right: Floats) -> Floats:
    """Return every product of a column of `left` and a column of `right`."""
    shape = len(left), left.shape[1] * right.shape[1]
    return (left[:, :, None] * right[:, None, :]).reshape(shape)


class TermColumns:
    """The P design columns of the common terms, or of the terms of one grouping.

    Attributes
    ----------
    names : tuple of P distinct str
    root : (P, P) upper triangular
        The reference's matrix is Q `root`, where Q's columns are uncorrelated with mean square 1.
        Q does not change with a covariate's units, nor with its origin if there is an intercept.
    means : (P,)
    """

    def __init__(self, text: str, terms: list[CodedTerm], get_factor: FactorLookup) -> None:
        self._text = text
        self._terms = [
            [(get_factor(x), get_factor(x).build_contrast(is_full)) for x, is_full in term]
            for term in terms
        ]
        self.names = self._build_names()
        if not self.names:
            raise ValueError("its terms have no columns in this data")
        self.root, self.means = np.eye(len(self.names)), np.eye(len(self.names))[0]

    def _build_names(self) -> tuple[str, ...]:
        # Backticks appear only if they are needed to distinguish names, such as `a:b` from a:b.
        for quote_names in (False, True):
            names = [
                ":".join(parts) or "Intercept"
                for term in self._terms
                for parts in product(*(_format_column_names(*x, quote_names) for x in term))
            ]
            if len(set(names)) == len(names):
                return tuple(names)
        # The labels of levels collide, as a level "mean" does with the first column of `0 + S(g)`.
        counts = (names[: index + 1].count(name) for index, name in enumerate(names))
        return tuple(x if n == 1 else f"{x} ({n})" for x, n in zip(names, counts, strict=True))

    def standardize_columns(self, matrix: Floats) -> None:
        """Set `root` and `means` from the (M, P) `matrix` of the reference data."""
        root = np.zeros_like(self.root)
        root[: len(matrix)] = np.linalg.qr(matrix, mode="r") / np.sqrt(len(matrix))
        residuals, norms = np.diag(root), np.linalg.norm(root, axis=0)
        for term in np.flatnonzero(abs(residuals) <= _COLLINEARITY_TOLERANCE * norms):
            raise ValueError(
                f"in the formula {self._text!r}, the term {self.names[term]!r} is constant in the "
                "rows that the model uses, or is collinear with the terms before it, so its "
                "coefficient is not identifiable"
            )
        self.root, self.means = root * np.sign(residuals)[:, None], matrix.mean(axis=0)

    @cached_property
    def inverse(self) -> Floats:
        return np.asarray(np.linalg.inv(self.root))

    def build_matrix(self, values: CovariateValues, row_count: int, locate: RowLocator) -> Floats:
        """Return the (row_count, P) matrix, or raise a ValueError unless it is finite."""
        if not row_count:
            return np.empty((0, len(self.names)))
        with add_error_context(self._text), np.errstate(all="ignore"):
            parts = [
                reduce(_multiply_rowwise, [factor.build_columns(values, c) for factor, c in term])
                if term
                else np.ones((row_count, 1))
                for term in self._terms
            ]
        matrix = np.ascontiguousarray(np.hstack(parts))
        for row, column in np.argwhere(~np.isfinite(matrix))[:1]:
            has_levels = any(contrast is not None for term in self._terms for _, contrast in term)
            raise ValueError(
                f"the term {self.names[column]!r} of the formula {self._text!r} is "
                f"{matrix[row, column]} at {locate(row)}, but must be finite"
                + ", and if categorical one of the fitted levels"
                * has_levels
            )
        return matrix


def _locate_row(data: Sequences, step_mask: StepMask, row: int) -> str:
    return data.describe_step(int(np.flatnonzero(step_mask)[row]))


def _fill_unused_rows(matrix: Floats, step_mask: StepMask, fill_value: Floats | float) -> Floats:
    if len(matrix) == len(step_mask):
        return matrix
    result = np.full((len(step_mask), matrix.shape[1]), fill_value)
    result[step_mask] = matrix
    return result


class Design:
    """A formula's columns, transforms and scales, frozen to `reference` covariate values.

    Without a reference, every covariate is numeric and nothing is standardized. A saved `coding`
    fixes the columns, so that a file's coefficients keep their meaning.
    """

    def __init__(
        self,
        formula: Formula,
        reference: CovariateValues | None,
        coding: SerializedCoding | None = None,
        locate: RowLocator = "row {} of the reference data".format,
    ) -> None:
        if reference is None and formula.is_stateful:
            raise ValueError(
                f"the formula {formula.text!r} takes its scales, knots or categories from data; "
                "call resolve(data) on the model first"
            )
        self.formula, self.reference = formula, reference
        values, text = reference or {}, formula.text
        row_count = max(map(len, values.values()), default=1)
        get_factor = cache(partial(Factor, reference=values))
        with add_error_context(text), np.errstate(all="ignore"):
            coded = _parse_coding(coding) if coding else choose_coding(formula.terms, get_factor)
            column_count = count_coded_columns(coded, get_factor)
            size = 3 * column_count * (row_count + column_count)
            check_memory(f"the design matrix of {text!r:.200}", size, "use fewer terms or rows")
            self.common = TermColumns(text, coded[None], get_factor)
            self.grouped = {
                n: TermColumns(text, coded[n], get_factor) for n in coded if n is not None
            }
        self.coding = _serialize_coding(coded)
        if reference:
            for terms in (self.common, *self.grouped.values()):
                terms.standardize_columns(terms.build_matrix(reference, row_count, locate))

    @classmethod
    def from_data(cls, formula: Formula, data: Sequences, step_mask: StepMask) -> Design:
        """Return the design whose reference is the steps of `data` in `step_mask`."""
        formula = formula.bind_names(data.columns)
        reference = read_covariates(formula, data, step_mask, None)
        for name in formula.groupings:
            encode_groups(data, name, (), step_mask)  # raises for a missing label
        return cls(formula, reference, locate=partial(_locate_row, data, step_mask))

    def __reduce__(self) -> tuple[type[Design], tuple[object, ...]]:
        return type(self), (self.formula, self.reference, self.coding)

    @lock_global_state
    def build_rows(
        self, data: Sequences, levels: dict[str, Labels], step_mask: StepMask
    ) -> DesignMatrices:
        """Return one row for each step. `levels` are the groups that have effects of their own.

        The covariates of steps outside `step_mask` are not read. Their rows are the mean row.
        """
        formula, row_count = self.formula.bind_names(data.columns), int(step_mask.sum())
        values = read_covariates(formula, data, step_mask, self.reference or {})
        locate, grouped = partial(_locate_row, data, step_mask), {}
        for name, terms in self.grouped.items():
            # A group's effects have independent priors, which is plausible only for centered terms.
            matrix = terms.build_matrix(values, row_count, locate)
            centered = matrix @ (terms.inverse * np.diag(terms.root))
            groups = encode_groups(data, name, levels.get(name, ()), step_mask)
            grouped[name] = GroupDesign(_fill_unused_rows(centered, step_mask, 0.0), *groups)
        common = self.common.build_matrix(values, row_count, locate)
        return DesignMatrices(_fill_unused_rows(common, step_mask, self.common.means), grouped)


def _parse_coding(coding: SerializedCoding) -> Coding:
    return {
        grouping: [tuple((parse_factor(text), is_full) for text, is_full in term) for term in terms]
        for grouping, terms in coding.items()
    }


def _serialize_coding(coding: Coding) -> SerializedCoding:
    return {
        grouping: [[(format_expression(x), is_full) for x, is_full in term] for term in terms]
        for grouping, terms in coding.items()
    }
