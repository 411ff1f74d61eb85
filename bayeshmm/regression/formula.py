"""Parsing the text of a formula into its terms and the columns that it reads.

The recursive-descent parser evaluates nothing, and rejects any syntax that it does not know.
Outside calls, operators combine terms. Inside calls, they have Python's precedence and meaning.
"""

import contextlib
import math
import re
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from bayeshmm.regression.syntax import (
    CATEGORICAL_TRANSFORMS,
    DEFAULT_CONSTANTS,
    FUNCTIONS,
    IDENTIFIER,
    MAX_COLUMNS,
    RESERVED,
    TRANSFORM_OPTIONS,
    BinaryOperation,
    Call,
    Comparison,
    Expression,
    Literal,
    Term,
    TermList,
    UnaryOperation,
    Variable,
    count_columns,
    format_expression,
    iterate_nodes,
)

_MAX_LENGTH = 20_000
_COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
_TOKEN_PATTERN = re.compile(
    r"(?P<number>(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)"
    rf"|(?P<name>{IDENTIFIER})"
    r"|(?P<quoted_name>`[^`]*`)"
    r"""|(?P<string>"[^"]*"|'[^']*')"""
    r"|(?P<operator>\*\*|[=!<>]=|\S)"
)


class _Token(NamedTuple):
    kind: str | None
    text: str


class _Parser:
    """Parses one `text`, once.

    Attributes
    ----------
    factors : list
        Every factor that was parsed, including those of terms that are then removed.
    groupings : list of str
        Every column after a bar.
    """

    def __init__(self, text: str) -> None:
        if len(text) > _MAX_LENGTH:
            raise ValueError(f"it is longer than {_MAX_LENGTH} characters")
        tokens = [_Token(match.lastgroup, match[0]) for match in _TOKEN_PATTERN.finditer(text)]
        # A stack, whose top is the next token.
        self._tokens = [_Token("end", ""), *reversed(tokens)]
        self.factors: list[Expression] = []
        self.groupings: list[str] = []

    def parse_formula(self) -> tuple[Term, ...]:
        """Return the distinct terms of the formula, with the intercept first."""
        self._accept_token("~")
        terms = self._parse_term_sum()
        self._expect_token("")
        return terms.add_intercept()

    # Tokens

    def _accept_token(self, *texts: str) -> str | None:
        return self._tokens.pop().text if self._tokens[-1].text in texts else None

    def _expect_token(self, text: str) -> None:
        if self._accept_token(text) is None:
            raise self._build_syntax_error()

    def _build_syntax_error(self) -> ValueError:
        text = self._tokens[-1].text
        messages = {
            "": "it ends unexpectedly",
            "~": "it must be a right-hand side only, with nothing before ~",
            "|": "a random effect goes in parentheses, as in x + (1 | group)",
            "^": "'^' is not an operator; a power is written I(x**2)",
        }
        if text in _COMPARISONS:
            return ValueError(f"a comparison with {text} goes inside I(...)")
        return ValueError(messages.get(text, f"{text!r} is unexpected there"))

    # Terms

    def _parse_term_sum(self) -> TermList:
        terms = self._parse_term_product()
        while operator := self._accept_token("+", "-"):
            other = self._parse_term_product()
            terms = terms + other if operator == "+" else terms - other
        return terms

    def _parse_term_product(self) -> TermList:
        terms = self._parse_interaction()
        while operator := self._accept_token("*", "/"):
            other = self._parse_interaction()
            terms = terms * other if operator == "*" else terms / other
        return terms

    def _parse_interaction(self) -> TermList:
        terms = self._parse_term_power()
        while self._accept_token(":"):
            terms @= self._parse_term_power()
        return terms

    def _parse_term_power(self) -> TermList:
        terms = self._parse_term_atom()
        while self._accept_token("**"):
            order = self._parse_option("the order after **").value
            if type(order) is not int or order < 1:
                raise ValueError(
                    f"the order after ** must be a positive integer, got {order!r}; "
                    "arithmetic goes inside I(...)"
                )
            terms **= order
        return terms

    def _parse_term_atom(self) -> TermList:
        if sign := self._accept_token("+", "-"):
            terms = self._parse_term_atom()
            if sign == "-" and terms.terms:
                raise ValueError("only 0 and 1 can be negated; arithmetic goes inside I(...)")
            return terms if sign == "+" else TermList() - terms
        if self._accept_token("("):
            terms = self._parse_term_sum()
            if self._accept_token("|"):
                return terms.group_by(self._parse_grouping())
            self._expect_token(")")
            return terms
        factor = self._parse_atom()
        if not isinstance(factor, Literal):
            self.factors.append(factor)
            return TermList((Term((factor,)),))
        if factor.value not in (0, 1):
            raise ValueError(f"{factor.text} is not a term; arithmetic goes inside I(...)")
        return TermList(intercept=bool(factor.value))

    def _parse_grouping(self) -> str:
        column = self._parse_atom()
        if not isinstance(column, Variable) or not self._accept_token(")"):
            raise ValueError("a random effect is written (1 | group), with one column as group")
        self.groupings.append(column.name)
        return column.name

    # Expressions

    def _parse_comparison(self) -> Expression:
        operators, operands = [], [self._parse_sum()]
        while operator := self._accept_token(*_COMPARISONS):
            operators.append(operator)
            operands.append(self._parse_sum())
        match operators, operands:
            case (["==" | "!="], [Variable(), Literal(str())] | [Literal(str()), Variable()]):
                pass
            case _:
                _check_numeric(*operands)
        return Comparison(tuple(operators), tuple(operands)) if operators else operands[0]

    def _parse_sum(self) -> Expression:
        result = self._parse_product()
        while operator := self._accept_token("+", "-"):
            result = _build_operation(operator, result, self._parse_product())
        return result

    def _parse_product(self) -> Expression:
        result = self._parse_unary()
        while operator := self._accept_token("*", "/"):
            result = _build_operation(operator, result, self._parse_unary())
        return result

    def _parse_unary(self) -> Expression:
        if sign := self._accept_token("+", "-"):
            _check_numeric(operand := self._parse_unary())
            return UnaryOperation(sign, operand)
        base = self._parse_atom()
        if self._accept_token("**"):
            return _build_operation("**", base, self._parse_unary())
        return base

    def _parse_atom(self) -> Expression:
        result: Expression
        if bracket := self._accept_token("(", "{"):
            result = self._parse_comparison()
            self._expect_token(")" if bracket == "(" else "}")
            result = result if bracket == "(" else Call("I", result)
        elif self._tokens[-1].kind in ("operator", "end"):
            raise self._build_syntax_error()
        elif self._tokens[-1].kind == "name" and self._tokens[-2].text == "(":
            result = self._parse_call()
        else:
            result = _build_leaf(self._tokens.pop())
        if self._tokens[-1].text == "(":
            raise ValueError("it calls an expression, but may call only a function by its name")
        return result

    def _parse_call(self) -> Call:
        function = self._tokens.pop().text
        if function not in ("I", *TRANSFORM_OPTIONS) and (
            function.removeprefix("np.") not in FUNCTIONS
        ):
            known = ", ".join(["I", *TRANSFORM_OPTIONS, *FUNCTIONS])
            raise ValueError(f"it calls {function}, but may call only {known}")
        self._expect_token("(")
        argument, names = self._parse_comparison(), TRANSFORM_OPTIONS.get(function, ())
        positional: list[Literal] = []
        keywords: dict[str, Literal] = {}
        while self._accept_token(","):
            if (option_count := len(positional) + len(keywords)) == len(names):
                raise ValueError(f"{function} cannot take {option_count + 2} arguments")
            if len(self._tokens) < 2 or self._tokens[-2].text != "=":
                name = names[len(positional)]
                positional.append(self._parse_option(f"{name} in {function}"))
                continue
            name = self._tokens.pop().text
            self._expect_token("=")
            if name not in names:
                raise ValueError(f"{function} has no argument {name}; it has {', '.join(names)}")
            keywords[name] = self._parse_option(f"{name} in {function}")
        self._expect_token(")")
        call = Call(function, argument, tuple(positional), tuple(keywords.items()))
        _check_options(call)
        return call

    def _parse_option(self, role: str) -> Literal:
        signs = ""
        while sign := self._accept_token("+", "-"):
            signs += sign
        if self._tokens[-1].kind not in ("operator", "end"):
            match _build_leaf(self._tokens.pop()):
                case Literal(int() | float() as value, text) if signs:
                    return Literal(value * (-1) ** signs.count("-"), signs + text)
                case Literal() as literal if not signs:
                    return literal
        raise ValueError(f"{role} must be a literal number or string")


def _build_leaf(token: _Token) -> Variable | Literal:
    if token.kind == "number":
        if not math.isfinite(float(token.text)):
            raise ValueError(f"{token.text:.20} is too large for a float")
        value = int(token.text) if token.text.isdigit() else float(token.text)
        return Literal(value, str(value))
    if token.kind == "string":
        return Literal(token.text[1:-1], token.text)
    if token.kind == "quoted_name":
        return Variable(token.text[1:-1], is_quoted=True)
    if token.text in RESERVED:
        return Literal(RESERVED[token.text], token.text)
    return Variable(token.text)


def _build_operation(operator: str, left: Expression, right: Expression) -> BinaryOperation:
    _check_numeric(left, right)
    return BinaryOperation(operator, left, right)


def _check_numeric(*operands: Expression) -> None:
    for operand in operands:
        if isinstance(operand, Literal) and not isinstance(operand.value, int | float):
            raise ValueError(
                f"only columns, numbers, arithmetic and calls are allowed in a term, got "
                f'{operand.text}; text can only be compared with a column, as in I(g == "a")'
            )


def _check_options(call: Call) -> None:
    options = call.options
    if len(options) < len(call.positional) + len(call.keywords):
        raise ValueError(f"{format_expression(call)} gives an argument twice")
    for name in ("df", "degree"):
        value = options.get(name, 0)
        if not isinstance(value, int) or not 0 <= value <= MAX_COLUMNS:
            raise ValueError(f"{name} must be an integer up to {MAX_COLUMNS}, got {value!r}")
    if count_columns(call) > MAX_COLUMNS:
        raise ValueError(f"{format_expression(call)} expands to over {MAX_COLUMNS} terms")


@dataclass(frozen=True)
class Formula:
    """The right-hand side of a model formula that is safe to evaluate."""

    text: str
    terms: tuple[Term, ...]
    covariates: tuple[str, ...]  # the columns that terms are computed from
    groupings: tuple[str, ...]  # the columns after a bar
    categories: frozenset[str]  # the covariates that are declared or compared as categories
    is_stateful: bool  # whether some transform takes its state from data
    # Names such as `pi`: covariates if the data has such columns, and otherwise constants.
    optional_covariates: tuple[str, ...]
    constants: tuple[str, ...] = ()  # those that `bind_names` has made constants

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.covariates + self.groupings))

    def bind_names(self, columns: Collection[Hashable]) -> Formula:
        """Return the formula with each optional covariate bound to a column or to its constant."""
        if not (names := self.optional_covariates):
            return self
        return replace(
            self,
            covariates=self.covariates + tuple(name for name in names if name in columns),
            optional_covariates=(),
            constants=tuple(name for name in names if name not in columns),
        )


def _find_categorical_column(node: Expression) -> str | None:
    match node:
        case Call(function, Variable(name)) if function in CATEGORICAL_TRANSFORMS:
            return name
        case Comparison(_, (Variable(name), Literal(str())) | (Literal(str()), Variable(name))):
            return name
    return None


def _find_required_columns(factor: Expression) -> list[str]:
    variables = [node for node in iterate_nodes(factor) if isinstance(node, Variable)]
    if not variables:
        raise ValueError(f"{format_expression(factor)} is constant: it contains no column")
    names = [
        node.name for node in variables if node.is_quoted or node.name not in DEFAULT_CONSTANTS
    ]
    # A factor cannot be constant, so in `log(pi)` the name must be a column.
    return names or [node.name for node in variables]


@lru_cache(maxsize=256)
def parse_formula(text: str) -> Formula:
    """Return the formula, or raise a ValueError that names its defect. Nothing is evaluated."""
    with add_error_context(text):
        parser = _Parser(text)
        terms = parser.parse_formula()
        if all(term.grouping is not None for term in terms):
            raise ValueError("it needs an intercept, or a term that is common to all groups")
        required = {name for factor in parser.factors for name in _find_required_columns(factor)}
        nodes = [node for factor in parser.factors for node in iterate_nodes(factor)]
    names = dict.fromkeys(node.name for node in nodes if isinstance(node, Variable))
    return Formula(
        text,
        terms,
        covariates=tuple(name for name in names if name in required),
        groupings=tuple(dict.fromkeys(parser.groupings)),
        categories=frozenset(filter(None, map(_find_categorical_column, nodes))),
        is_stateful=any(isinstance(n, Call) and n.function in TRANSFORM_OPTIONS for n in nodes),
        optional_covariates=tuple(name for name in names if name not in required),
    )


def parse_factor(text: str) -> Expression:
    """Return the factor that `format_expression` wrote as `text`."""
    (factor,) = parse_formula(text).terms[-1].factors
    return factor


@contextlib.contextmanager
def add_error_context(text: str) -> Iterator[None]:
    """Raise errors in parsing or evaluating the formula `text` as a ValueError that quotes it."""
    try:
        yield
    except (ValueError, TypeError, LookupError, ArithmeticError, RecursionError) as error:
        raise ValueError(f"the formula {text!r:.200} cannot be used: {error}") from error
