"""The syntax tree of a formula: expressions such as `exp(-x**2)`, and terms made of them.

The operators on terms are those of Wilkinson and Rogers (1973).
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np

type LiteralValue = bool | int | float | str | None

IDENTIFIER = r"[^\W\d][\w.]*"
# Identifiers that are never column names, unless they are in backticks.
RESERVED: dict[str, LiteralValue] = {"True": True, "False": False, "None": None, "np.pi": np.pi}
# The values of identifiers that are column names whenever the data has such a column.
DEFAULT_CONSTANTS = {"pi": np.pi}
FUNCTIONS = ("abs", "cos", "exp", "log", "log10", "log1p", "log2", "sin", "sqrt", "tanh")
# The transforms that take state from data, and the names of their arguments after the first.
TRANSFORM_OPTIONS = {
    "C": (),
    "S": ("omit",),
    "T": ("ref",),
    "bs": ("df", "knots", "degree", "intercept", "lower_bound", "upper_bound", "center"),
    "cc": ("period", "df", "knots", "lower_bound", "center"),
    "center": (),
    "cr": ("df", "knots", "lower_bound", "upper_bound", "center"),
    "poly": ("degree", "raw"),
    "scale": (),
}
CATEGORICAL_TRANSFORMS = ("C", "S", "T")
_DEFAULT_SPLINE_DF = 10

# Python's operator precedence, from lowest to highest.
_COMPARISON, _SUM, _PRODUCT, _UNARY, _POWER, _ATOM = range(6)
_BINARY_PRECEDENCE = {"+": _SUM, "-": _SUM, "*": _PRODUCT, "/": _PRODUCT, "**": _POWER}


@dataclass(frozen=True)
class Variable:
    name: str
    is_quoted: bool = field(default=False, compare=False)


@dataclass(frozen=True)
class Literal:
    value: LiteralValue
    text: str = field(compare=False)


@dataclass(frozen=True)
class UnaryOperation:
    operator: str
    operand: Expression


@dataclass(frozen=True)
class BinaryOperation:
    operator: str
    left: Expression
    right: Expression


@dataclass(frozen=True)
class Comparison:
    """A chain such as `0 < x <= 1`, with one more operand than operators."""

    operators: tuple[str, ...]
    operands: tuple[Expression, ...]


@dataclass(frozen=True)
class Call:
    function: str
    argument: Expression
    positional: tuple[Literal, ...] = ()
    keywords: tuple[tuple[str, Literal], ...] = ()

    @property
    def options(self) -> dict[str, LiteralValue]:
        """The arguments after the first, by name."""
        positional = zip(TRANSFORM_OPTIONS.get(self.function, ()), self.positional, strict=False)
        return {name: literal.value for name, literal in (*positional, *self.keywords)}


type Expression = Variable | Literal | UnaryOperation | BinaryOperation | Comparison | Call


def _get_children(expression: Expression) -> tuple[Expression, ...]:
    match expression:
        case UnaryOperation(_, child) | Call(_, child):
            return (child,)
        case BinaryOperation(_, left, right):
            return left, right
        case Comparison(_, operands):
            return operands
    return ()


def iterate_nodes(expression: Expression) -> Iterator[Expression]:
    """Yield `expression` and its subexpressions, from left to right."""
    yield expression
    for child in _get_children(expression):
        yield from iterate_nodes(child)


def count_columns(expression: Expression) -> int:
    """Return the number of columns of a numeric `expression`, without evaluating it."""
    column_count = max(map(count_columns, _get_children(expression)), default=1)
    match expression:
        case Call("poly"):
            return column_count * int(expression.options.get("degree", 1) or 0)
        case Call("bs" | "cc" | "cr"):
            return int(expression.options.get("df") or _DEFAULT_SPLINE_DF)
    return column_count


def _get_precedence(expression: Expression) -> int:
    match expression:
        case Comparison():
            return _COMPARISON
        case UnaryOperation():
            return _UNARY
        case BinaryOperation(operator):
            return _BINARY_PRECEDENCE[operator]
    return _ATOM


def format_expression(expression: Expression, quote_names: bool = True) -> str:
    """Return the text of `expression`, with only the parentheses that its structure needs.

    With `quote_names`, column names get backticks where the parser needs them.
    """

    def format_operand(operand: Expression, min_precedence: int = _COMPARISON) -> str:
        text = format_expression(operand, quote_names)
        return text if _get_precedence(operand) >= min_precedence else f"({text})"

    match expression:
        case Variable(name):
            is_identifier = re.fullmatch(IDENTIFIER, name) and name not in (*RESERVED, "Intercept")
            return f"`{name}`" if quote_names and not is_identifier else name
        case Literal(_, text):
            return text
        case UnaryOperation(operator, operand):
            return operator + format_operand(operand, _UNARY)
        case BinaryOperation("**", left, right):
            return f"{format_operand(left, _ATOM)} ** {format_operand(right, _UNARY)}"
        case BinaryOperation(operator, left, right):
            level = _BINARY_PRECEDENCE[operator]
            return f"{format_operand(left, level)} {operator} {format_operand(right, level + 1)}"
        case Comparison(operators, operands):
            first, *others = (format_operand(operand, _SUM) for operand in operands)
            return " ".join([first, *map(" ".join, zip(operators, others, strict=True))])
        case Call(function, argument, positional, keywords):
            options = [literal.text for literal in positional]
            options += [f"{name}={literal.text}" for name, literal in keywords]
            return f"{function}({', '.join([format_operand(argument), *options])})"


MAX_COLUMNS = 500


@dataclass(frozen=True)
class Term:
    """A product of `factors`, whose order is ignored in comparisons. An intercept has none."""

    factors: tuple[Expression, ...] = field(compare=False)
    grouping: str | None = None  # the column after the bar, for a random effect
    factor_set: frozenset[Expression] = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "factor_set", frozenset(self.factors))


def _drop_duplicate_terms(terms: Iterable[Term]) -> tuple[Term, ...]:
    distinct: dict[Term, None] = {}
    for term in terms:
        distinct[term] = None
        if len(distinct) > MAX_COLUMNS:
            raise ValueError(f"it expands to over {MAX_COLUMNS} terms")
    return tuple(distinct)


def _merge_factors(terms: Iterable[Term]) -> Term:
    return Term(tuple(dict.fromkeys(factor for term in terms for factor in term.factors)))


@dataclass(frozen=True)
class TermList:
    """The value of a part of a formula. `intercept` is None unless it adds or removes one."""

    terms: tuple[Term, ...] = ()
    intercept: bool | None = None

    def __add__(self, other: TermList) -> TermList:
        intercept = self.intercept if other.intercept is None else other.intercept
        return TermList(_drop_duplicate_terms(chain(self.terms, other.terms)), intercept)

    def __sub__(self, other: TermList) -> TermList:
        intercept = self.intercept if other.intercept is None else not other.intercept
        return TermList(tuple(term for term in self.terms if term not in other.terms), intercept)

    def __matmul__(self, other: TermList) -> TermList:
        """Return the interactions, which a formula writes with a colon."""
        self._check_operand()
        other._check_operand()
        pairs = ((left, right) for left in self.terms for right in other.terms)
        return TermList(_drop_duplicate_terms(map(_merge_factors, pairs)))

    def __mul__(self, other: TermList) -> TermList:
        return self + other + self @ other

    def __truediv__(self, other: TermList) -> TermList:
        replace(self, intercept=None)._check_operand()
        return self + TermList((_merge_factors(self.terms),)) @ other

    def __pow__(self, order: int) -> TermList:
        if len(self.terms) < 2:
            raise ValueError(
                "outside a call, ** expands a sum into its interactions, as in (a + b + c)**2; "
                "the power of a column is written I(x**2)"
            )
        result = self
        for _ in range(min(order, len(self.terms)) - 1):
            result += result @ self
        return result

    def _check_operand(self) -> None:
        if self.intercept is not None:
            raise ValueError("0 and 1 cannot be part of an interaction; use I(...) for arithmetic")
        if any(term.grouping is not None for term in self.terms):
            raise ValueError("a random effect cannot be part of an interaction; write (x:z | id)")

    def add_intercept(self) -> tuple[Term, ...]:
        """Return the terms, preceded by an intercept unless it was removed."""
        return self.terms if self.intercept is False else (Term(()), *self.terms)

    def group_by(self, grouping: str) -> TermList:
        """Return these terms as random effects of the column `grouping`."""
        if any(term.grouping is not None for term in self.terms):
            raise ValueError("a random effect cannot contain another one")
        if not (terms := self.add_intercept()):
            raise ValueError(f"the random effect of {grouping!r} has no terms")
        return TermList(tuple(Term(term.factors, grouping) for term in terms))
