"""Formulas, their design matrices, and the linear predictor of emissions and transitions.

`formula` parses text into `syntax` nodes. With `covariates` from data, `factors` evaluates the
terms into a `design`. The `predictor` adds `coefficients`, which `m_step` optimizes.
"""

from bayeshmm.regression.covariates import (
    TYPICAL_GROUP,
    StepMask,
    encode_group_labels,
    generate_group_uniforms,
    read_covariates,
)
from bayeshmm.regression.design import DesignMatrices, SerializedCoding
from bayeshmm.regression.factors import CovariateValues, Factor
from bayeshmm.regression.formula import add_error_context, parse_factor, parse_formula
from bayeshmm.regression.m_step import PredictorDerivatives, update_coefficients
from bayeshmm.regression.predictor import LINKS, LinearPredictor, Link, PriorScales
from bayeshmm.regression.syntax import (
    DEFAULT_CONSTANTS,
    FUNCTIONS,
    MAX_COLUMNS,
    Expression,
    Variable,
    format_expression,
)

__all__ = [
    "DEFAULT_CONSTANTS",
    "FUNCTIONS",
    "LINKS",
    "MAX_COLUMNS",
    "TYPICAL_GROUP",
    "CovariateValues",
    "DesignMatrices",
    "Expression",
    "Factor",
    "LinearPredictor",
    "Link",
    "PredictorDerivatives",
    "PriorScales",
    "SerializedCoding",
    "StepMask",
    "Variable",
    "add_error_context",
    "encode_group_labels",
    "format_expression",
    "generate_group_uniforms",
    "parse_factor",
    "parse_formula",
    "read_covariates",
    "update_coefficients",
]
