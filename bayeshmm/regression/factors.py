"""The factors of terms: their values, with transforms frozen to reference data, and their coding.

The choice of which categorical factors omit a level, so that no column is redundant, follows
Patsy: https://patsy.readthedocs.io/en/latest/formulas.html
"""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from functools import reduce
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd

from bayeshmm.data.values import format_values
from bayeshmm.regression.syntax import (
    CATEGORICAL_TRANSFORMS,
    DEFAULT_CONSTANTS,
    MAX_COLUMNS,
    TRANSFORM_OPTIONS,
    BinaryOperation,
    Call,
    Comparison,
    Expression,
    Literal,
    Term,
    UnaryOperation,
    Variable,
    count_columns,
    format_expression,
)
from bayeshmm.types import Floats

type CovariateValues = Mapping[str, Floats | pd.Categorical]
type _Value = np.ndarray | pd.Categorical | float | str | None

_ARITHMETIC: dict[str, Callable[[Floats, Floats], Floats]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "**": operator.pow,
}
_COMPARISONS: dict[str, Callable[..., np.ndarray]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


class Contrast(NamedTuple):
    matrix: Floats  # (levels, columns)
    labels: list[str]


def _transpose_rows(value: _Value) -> _Value:
    """Make rows the last axis, so that one column broadcasts against the columns of a basis."""
    return value.T if isinstance(value, np.ndarray) else value


class Factor:
    """An expression whose transforms keep the state of their first evaluation.

    Attributes
    ----------
    levels : list or None
        The categories of a categorical factor in the `reference` data. None for a numeric one.
    """

    def __init__(self, expression: Expression, reference: CovariateValues) -> None:
        self.expression = expression
        self._transforms: dict[Call, Callable[..., Floats]] = {}
        wrappers, inner = [], expression
        while isinstance(inner, Call) and inner.function in ("I", *CATEGORICAL_TRANSFORMS):
            wrappers.append(inner)
            inner = inner.argument
        self._coding = next((call for call in wrappers if call.function in ("S", "T")), None)
        self.levels: list[Hashable] | None = None
        column = reference.get(inner.name) if isinstance(inner, Variable) else None
        if isinstance(column, pd.Categorical):
            self.levels = column.categories.tolist()
        elif any(call.function != "I" for call in wrappers):
            values = np.asarray(self._evaluate_node(inner, reference))
            if values.ndim != 1:
                raise ValueError(f"the argument of {format_expression(expression)} is not a column")
            self.levels = np.unique(values[np.isfinite(values)]).tolist()

    def count_columns(self, is_full_rank: bool) -> int:
        """Return the number of columns. Unless `is_full_rank`, a categorical omits one level."""
        if self.levels is None:
            return count_columns(self.expression)
        return len(self.levels) - (not is_full_rank)

    def build_contrast(self, is_full_rank: bool) -> Contrast | None:
        """Return the coding of the levels, or None for a numeric factor."""
        from formulae.categorical import Sum, Treatment

        if self.levels is None:
            return None
        coding = Treatment()
        if call := self._coding:
            level = next(iter(call.options.values()), None)
            if level is not None and level not in self.levels and not is_full_rank:
                raise ValueError(
                    f"{format_expression(call)} names the level {level!r}, but the levels are "
                    f"{format_values(self.levels)}"
                )
            coding = (Sum if call.function == "S" else Treatment)(level)
        build = coding.code_with_intercept if is_full_rank else coding.code_without_intercept
        contrast = build(self.levels)
        return Contrast(contrast.matrix.astype(np.float64), contrast.labels)

    def build_columns(self, covariates: CovariateValues, contrast: Contrast | None) -> Floats:
        """Return the (rows, columns) values. A level that the reference lacks gives NaN."""
        if contrast is None:
            values = self._evaluate_numeric(self.expression, covariates)
            return values[:, None] if values.ndim == 1 else values
        labels = self._evaluate_node(self.expression, covariates)
        if isinstance(labels, pd.Categorical):  # a covariate, which has the reference's categories
            return contrast.matrix[labels.codes]
        codes = pd.Index(self.levels).get_indexer(labels)
        return np.where(codes[:, None] < 0, np.nan, contrast.matrix[codes])

    def _evaluate_numeric(self, node: Expression, covariates: CovariateValues) -> Floats:
        value = self._evaluate_node(node, covariates)
        if isinstance(value, pd.Categorical):
            raise ValueError(
                f"{format_expression(node)} is categorical, so it cannot be used as a number in "
                f"{format_expression(self.expression)}"
            )
        # In floats, True + True is 2 as in Python, and a power cannot grow without bound.
        return np.asarray(value, dtype=np.float64)

    def _evaluate_node(self, node: Expression, covariates: CovariateValues) -> _Value:
        match node:
            case Variable(name):
                return covariates[name] if name in covariates else DEFAULT_CONSTANTS[name]
            case Literal(value):
                return value
            case UnaryOperation(sign, operand):
                return self._evaluate_numeric(operand, covariates) * (-1 if sign == "-" else 1)
            case BinaryOperation(symbol, left, right):
                first, second = (self._evaluate_numeric(x, covariates).T for x in (left, right))
                return np.asarray(_ARITHMETIC[symbol](first, second)).T
            case Comparison(symbols, operands):
                pairs = pairwise(
                    _transpose_rows(self._evaluate_node(x, covariates)) for x in operands
                )
                results = (_COMPARISONS[s](*pair) for s, pair in zip(symbols, pairs, strict=True))
                return np.asarray(reduce(np.logical_and, results)).T
            case Call():
                return self._evaluate_call(node, covariates)

    def _evaluate_call(self, call: Call, covariates: CovariateValues) -> _Value:
        from formulae.transforms import TRANSFORMS

        if call.function in ("I", *CATEGORICAL_TRANSFORMS):
            return self._evaluate_node(call.argument, covariates)
        values = self._evaluate_numeric(call.argument, covariates)
        if call.function not in TRANSFORM_OPTIONS:
            return np.asarray(getattr(np, call.function.removeprefix("np."))(values))
        values = np.atleast_1d(values)
        if call not in self._transforms:
            self._transforms[call] = TRANSFORMS[call.function]()
        is_finite = np.isfinite(values).reshape(len(values), -1).all(axis=1)
        if is_finite.all() or not is_finite.any():
            return self._transforms[call](values, **call.options)
        # One NaN in the transform's state would make every row NaN, and hide the invalid one.
        finite_rows = self._transforms[call](values[is_finite], **call.options)
        result = np.full((len(values), *finite_rows.shape[1:]), np.nan)
        result[is_finite] = finite_rows
        return result


# Each factor of a product, and whether it has a column for every level.
type CodedTerm = tuple[tuple[Expression, bool], ...]
# The coded terms of each grouping. The key of the common terms is None.
type Coding = dict[str | None, list[CodedTerm]]
type FactorLookup = Callable[[Expression], Factor]

# The algorithm enumerates the subsets of a term's categorical factors.
_MAX_CATEGORICAL_FACTORS = 8


def count_coded_columns(coding: Coding, get_factor: FactorLookup) -> int:
    """Return the number of design columns, without building any."""
    return sum(
        math.prod(get_factor(factor).count_columns(is_full_rank) for factor, is_full_rank in term)
        for terms in coding.values()
        for term in terms
    )


def _check_column_count(column_count: int) -> None:
    if column_count > MAX_COLUMNS:
        raise ValueError(
            f"its design matrix has at least {column_count:,} columns, and over {MAX_COLUMNS} "
            "terms are not allowed; merge levels, or use a random effect such as (1 | group)"
        )


def _choose_grouping_coding(terms: list[Term], get_factor: FactorLookup) -> list[CodedTerm]:
    from formulae.contrasts import ExpandedTerm

    coded: dict[Term, list[CodedTerm]] = {}
    # For each set of numeric factors, the subspaces that earlier terms span.
    spanned: dict[frozenset[Expression], set[object]] = defaultdict(set)

    def encode_term(term: Term) -> None:
        if term in coded:
            return
        numeric = [factor for factor in term.factors if get_factor(factor).levels is None]
        categorical = [factor for factor in term.factors if factor not in numeric]
        # A marginal term keeps its columns even if it is written after its interaction.
        for other in terms:
            if set(numeric) <= other.factor_set < term.factor_set:
                encode_term(other)
        # The design spans every combination of the term's levels, so this is a lower bound.
        _check_column_count(math.prod(get_factor(x).count_columns(True) for x in term.factors))
        if len(categorical) > _MAX_CATEGORICAL_FACTORS:
            raise ValueError(f"a term has over {_MAX_CATEGORICAL_FACTORS} categorical factors")
        coded[term] = []
        for ranks in ExpandedTerm("", categorical).pick_contrast(spanned[frozenset(numeric)]):
            factors = [factor for factor in categorical if factor in ranks] + numeric
            order = term.factors if len(factors) == len(term.factors) else factors
            coded[term].append(tuple((factor, ranks.get(factor, False)) for factor in order))

    for term in terms:
        encode_term(term)
    intercept_first = sorted(terms, key=lambda term: bool(term.factors))
    return [coded_term for term in intercept_first for coded_term in coded[term]]


def choose_coding(terms: tuple[Term, ...], get_factor: FactorLookup) -> Coding:
    """Return the coding of `terms`, or raise a ValueError if it exceeds `MAX_COLUMNS` columns."""
    coding = {
        grouping: _choose_grouping_coding(
            [term for term in terms if term.grouping == grouping], get_factor
        )
        for grouping in dict.fromkeys([None, *(term.grouping for term in terms)])
    }
    _check_column_count(count_coded_columns(coding, get_factor))
    return coding
