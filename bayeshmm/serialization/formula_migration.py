"""Migration of the formulas in version-1 files, which `formulae` 0.9 parsed and coded.

A formula is rewritten so that it has the values that it was fitted with, and the coding of its
terms is made explicit. `formulae` evaluates none of a file's expressions.
"""

import contextlib
import copy
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple, TypedDict

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bayeshmm.data import Sequences
from bayeshmm.inference import InferenceResult
from bayeshmm.model import DeclaredModel, get_sequence_key
from bayeshmm.parameters import Component, map_children
from bayeshmm.regression import (
    DEFAULT_CONSTANTS,
    FUNCTIONS,
    MAX_COLUMNS,
    CovariateValues,
    Expression,
    Factor,
    LinearPredictor,
    SerializedCoding,
    Variable,
    add_error_context,
    format_expression,
    parse_factor,
    parse_formula,
    read_covariates,
)
from bayeshmm.serialization import contents
from bayeshmm.serialization.prior_schema import PREDICTOR
from bayeshmm.serialization.values import Arrays, Codec, Description

if TYPE_CHECKING:
    from formulae import terms as legacy

# Version 1 allowed no higher order in `(a + b)**order`.
_MAX_ORDER = 10

type _LegacyTerms = dict[str | None, list[legacy.Term | legacy.Intercept]]


class _PredictorArguments(TypedDict):
    formula: str
    coding: SerializedCoding
    constants: tuple[str, ...]


class _Translation(NamedTuple):
    """The text of an expression, and what determined its dtype in version 1."""

    text: str
    is_boolean: bool = False  # whether version 1 computed it as a column of NumPy booleans
    # A Python constant, or the half-precision values where `condition` is false and true.
    values: float | NDArray[np.float16] | None = None
    condition: str | None = None


def _translate_half_precision(values: NDArray[np.float16], condition: str) -> _Translation:
    low, high = values.tolist()
    return _Translation(f"I({low} + {high - low} * {condition})", False, values, condition)


def _fold_operation(
    text: str, operation: Callable[..., object], *operands: _Translation
) -> _Translation:
    """Return the translation of arithmetic, rounded to half precision where version 1 did so.

    That applies if each of the `operands` is a constant or a function of the same condition.
    """
    conditions = {operand.condition for operand in operands if operand.condition is not None}
    if len(conditions) > 1 or any(operand.values is None for operand in operands):
        return _Translation(text)
    result = operation(*(operand.values for operand in operands))
    if isinstance(result, np.ndarray):
        return _translate_half_precision(result, conditions.pop())
    # pandas converts a NumPy scalar to a Python one, which does not promote an array's dtype.
    return _Translation(text, values=float(result) if isinstance(result, float) else None)


def _translate_expression(node: object) -> _Translation:
    """Return fully parenthesized text that has the value that `node` had in version 1."""
    from formulae.terms.call_resolver import LazyCall, LazyOperator, LazyValue

    match node:
        case LazyValue(value=str() as value, lexeme=lexeme):
            return _Translation(lexeme[0] + value + lexeme[0])
        case LazyValue(value=value):
            return _Translation(str(value), values=None if value is None else float(value))
        case LazyOperator(symbol=symbol, op=operation, args=[operand]):
            inner = _translate_expression(operand)
            if not inner.is_boolean:
                return _fold_operation(f"({symbol}{inner.text})", operation, inner)
            # pandas negates booleans logically.
            text = f"({inner.text} == 0)" if symbol == "-" else f"({symbol}{inner.text})"
            return _Translation(text, True)
        case LazyOperator(symbol=symbol, op=operation, args=operands):
            left, right = pair = [_translate_expression(operand) for operand in operands]
            text = f"({left.text} {symbol} {right.text})"
            if symbol not in ("+", "-", "*", "/", "**"):
                return _Translation(text, True)
            is_boolean = left.is_boolean or right.is_boolean
            is_boolean &= all(x.is_boolean or x.text in ("True", "False") for x in pair)
            if not is_boolean:
                return _fold_operation(text, operation, left, right)
            # NumPy adds booleans with a logical or.
            return _Translation(f"({text} > 0)" if symbol == "+" else text, True)
        case LazyCall(callee=callee, args=[argument, *positional], kwargs=keywords):
            inner, function = _translate_expression(argument), callee.removeprefix("np.")
            if inner.is_boolean and function in FUNCTIONS and function != "abs":
                # NumPy evaluates a function of booleans in half precision.
                values = getattr(np, function)(np.array([False, True]))
                return _translate_half_precision(values, inner.text)
            options = [*map(str, positional), *(f"{key}={x}" for key, x in keywords.items())]
            text = f"{callee}({', '.join([inner.text, *options])})"
            if function == "I" or (function == "abs" and inner.is_boolean):
                return inner._replace(text=text)
            if function in FUNCTIONS:
                return _fold_operation(text, getattr(np, function), inner)
            return _Translation(text)
    name = str(node)
    text = name if name == "np.pi" else format_expression(Variable(name))
    return _Translation(text, values=np.pi if name in ("pi", "np.pi") else None)


def _translate_factor(component: legacy.Call | legacy.Variable) -> Expression:
    from formulae.terms import Call

    if isinstance(component, Call):
        return parse_factor(_translate_expression(component.call).text)
    return Variable(component.name)


def _compute_max_term_count(node: object) -> int:
    """Return an upper bound on the terms of a `formulae` syntax tree, which version 1 limited."""
    from formulae.expr import Binary, Grouping, Literal, Unary

    match node:
        case Grouping(expression=inner) | Unary(right=inner):
            return _compute_max_term_count(inner)
        case Binary(operator=operator, left=left, right=right):
            left_count, right_count = _compute_max_term_count(left), _compute_max_term_count(right)
            while isinstance(right, Unary):
                right = right.right
            order = min(right.value, _MAX_ORDER) if isinstance(right, Literal) else _MAX_ORDER
            product = left_count * right_count
            counts = {"|": left_count, "**": left_count**order, ":": product}
            counts |= dict.fromkeys("*/", left_count + right_count + product)
            if (term_count := counts.get(operator.lexeme, left_count + right_count)) > MAX_COLUMNS:
                raise ValueError(f"it may expand to over {MAX_COLUMNS} terms")
            return int(term_count)
    return 1


def _parse_legacy_formula(text: str) -> tuple[_LegacyTerms, list[str]]:
    """Return the terms of each grouping, with the common ones under None, and the column names."""
    from formulae import model_description
    from formulae.parser import ParseError, Parser
    from formulae.resolver import ResolverError
    from formulae.scanner import ScanError, Scanner
    from formulae.terms.call_resolver import CallResolverError

    try:
        tokens = Scanner(text).scan(add_intercept=False)
        _compute_max_term_count(Parser(tokens).parse())
        model = model_description(text)
    except (ScanError, ParseError, ResolverError, CallResolverError, AttributeError) as error:
        raise ValueError(str(error)) from error
    terms: _LegacyTerms = {None: model.common_terms}
    for term in model.group_terms:
        terms.setdefault(term.factor.name, []).append(term.expr)
    for grouping, own in terms.items():
        # The copy keeps factors shared within a grouping, which affected their coding.
        terms[grouping] = sorted(deepcopy(own), key=lambda term: term.name != "Intercept")
    names = [
        token.lexeme.strip("`")
        for token, following in pairwise(tokens)
        if token.kind in ("IDENTIFIER", "BQNAME") and following.lexeme not in ("(", "=")
    ]
    return terms, [name for name in names if name not in (*DEFAULT_CONSTANTS, "np.pi")]


def _get_components(term: legacy.Term | legacy.Intercept) -> list[legacy.Call | legacy.Variable]:
    return list(getattr(term, "components", ()))


def _rewrite_formula(text: str, terms: _LegacyTerms, names: list[str]) -> str:
    """Return `text` if it still means `terms`, and otherwise their explicit sum."""
    products = {
        grouping: [tuple(map(_translate_factor, _get_components(term))) for term in own]
        for grouping, own in terms.items()
    }
    with contextlib.suppress(ValueError):  # a formula such as "x**2" is an error now
        current: dict[str | None, list[tuple[Expression, ...]]] = {}
        for term in parse_formula(text).terms:
            current.setdefault(term.grouping, []).append(term.factors)
        # In version 1, backticks did not make `pi` a column.
        if current == products and "`pi`" not in text:
            return text
    parts = []
    for grouping, own in products.items():
        summands = [":".join(map(format_expression, factors)) for factors in own if factors]
        total = " + ".join(["1" if () in own else "0", *summands])
        if grouping is not None:
            total = f"({total} | {format_expression(Variable(grouping))})"
        parts.append(total)
    rewritten = " + ".join(parts)
    # A column that is only in a removed term is still not a response.
    for name in sorted(set(names) - set(parse_formula(rewritten).columns)):
        effect = f"(1 | {format_expression(Variable(name))})"
        rewritten += f" + {effect} - {effect}"
    return rewritten


def _encode_legacy_terms(
    terms: list[legacy.Term | legacy.Intercept], reference: CovariateValues
) -> list[list[tuple[str, bool]]]:
    """Return the coding that `formulae` chooses, by running it on placeholders for the factors."""
    from formulae.environment import Environment
    from formulae.terms import Call, Model
    from formulae.terms.call_resolver import LazyCall, LazyVariable

    placeholders: dict[str, pd.Categorical | np.ndarray] = {}
    components = {id(component): component for term in terms for component in _get_components(term)}
    for component in components.values():
        factor = _translate_factor(component)
        column = component.name
        component.migrated_text = format_expression(factor)
        if isinstance(component, Call):
            # No column name has a backtick.
            column = f"`{component.migrated_text}`"
            component.call = LazyCall("I", [LazyVariable(column)], {})
        is_categorical = Factor(factor, reference).levels is not None
        placeholders[column] = pd.Categorical(["a", "b"]) if is_categorical else np.zeros(2)
    model = Model(*terms)
    model.eval(pd.DataFrame(placeholders, index=range(2)), Environment([]))
    return [
        [(x.migrated_text, bool(x.spans_intercept)) for x in _get_components(term)]
        for term in model.common_terms
    ]


def migrate_formula(text: str, reference: CovariateValues | None) -> _PredictorArguments:
    """Return the arguments of a `Predictor` with the design that `text` had in version 1."""
    with add_error_context(text), np.errstate(all="ignore"):
        terms, names = _parse_legacy_formula(text)
        formula = _rewrite_formula(text, terms, names)
        coding = {name: _encode_legacy_terms(own, reference or {}) for name, own in terms.items()}
    # In version 1, `pi` was the constant even beside a column of that name.
    return {
        "formula": formula,
        "coding": coding,
        "constants": parse_formula(formula).optional_covariates,
    }


def migrate_formulas(description: Description, arrays: Arrays) -> Description:
    """Return the description of a version-1 file with each of its formulas migrated."""
    codec = Codec(arrays)

    def migrate_value(stored: object) -> object:
        match stored:
            case {"type": "declaration", "of": {"name": "Predictor", "arguments": arguments}}:
                items = dict(arguments["of"]["items"])
                migrated = migrate_formula(items["formula"], codec.decode(items["reference"]))
                items |= {key: codec.encode(value) for key, value in migrated.items()}
                arguments = {"type": "dict", "of": {"items": [*map(list, items.items())]}}
                return {"type": "declaration", "of": {"name": "Predictor", "arguments": arguments}}
            case dict():
                return {key: migrate_value(value) for key, value in stored.items()}
            case list():
                return [migrate_value(value) for value in stored]
        return stored

    return description | {"model": migrate_value(description["model"])}


def _migrate_model(model: DeclaredModel, data: Sequences, keep_references: bool) -> DeclaredModel:
    """Return `model` with the designs that version 1 froze to `data`, from all of its rows.

    With `keep_references`, a design that is already frozen keeps its own reference data.
    """
    data = replace(data, key_name=get_sequence_key(model))
    step_mask = np.ones(data.n_steps, dtype=np.bool_)

    def migrate_predictor(predictor: LinearPredictor) -> LinearPredictor:
        formula = parse_formula(predictor.formula.text)
        stored = PREDICTOR.read_values(predictor)
        reference: CovariateValues
        if keep_references and stored["reference"] is not None:
            reference = {k: x for k, x in stored["reference"].items() if k in formula.columns}
        else:
            reference = read_covariates(formula, data, step_mask, None)
        stored |= {**migrate_formula(formula.text, reference), "reference": reference}
        return PREDICTOR.restore("Predictor", stored)

    def migrate_formulas(component: Component) -> Component:
        settings = {
            name: migrate_predictor(value) if isinstance(value, LinearPredictor) else value
            for name, value in component.settings.items()
        }
        return copy.replace(map_children(component, migrate_formulas), settings=settings)

    chain, emission = migrate_formulas(model.chain), migrate_formulas(model.emission)
    return copy.replace(model, chain=chain, emission=emission)


def select_formula_version(
    model: DeclaredModel, description: Description, result: InferenceResult, data: Sequences | None
) -> DeclaredModel:
    """Return the `model=` of `load`, migrated if only that reproduces the file's scores.

    The file's version cannot decide this: a version-1 fit whose model is not in the file may have
    been loaded and saved again.
    """

    def validate_candidate(candidate: DeclaredModel) -> DeclaredModel:
        fitted = contents.build_declared_fit(candidate, description, result, data)
        contents.check_scores(fitted, description["scores"])
        return candidate

    if data is not None and model.covariate_columns:
        with contextlib.suppress(ValueError):
            return validate_candidate(model)
        for keep_references in (False, True):
            with contextlib.suppress(ValueError):
                return validate_candidate(_migrate_model(model, data, keep_references))
    return model
