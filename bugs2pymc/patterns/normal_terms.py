"""Terms of the log density that are normal in a residual: scalar, multivariate, or a Markov random field."""

from dataclasses import dataclass
from functools import cache, reduce
from typing import Any

import numpy as np

from bugs2pymc.analysis.dependencies import get_log_density_term
from bugs2pymc.ir.expressions import Call, Const, DistributionCall, Expr, LogDensity
from bugs2pymc.ir.graph import Potential, Stochastic
from bugs2pymc.ir.interpreter import build_call
from bugs2pymc.library import Distribution, Function
from bugs2pymc.library.traits import FieldStructure, SparseMatrix

_UNIT_MATRIX = SparseMatrix(1, np.zeros(1, np.intp), np.zeros(1, np.intp), np.ones(1))


@dataclass(frozen=True, eq=False)
class NormalTerm:
    """Each row adds `-multiplicity * r' P r / 2` and a function of `P`, where `r` is `value - mean`, flattened.

    `P` is the sum over `precisions` of the Kronecker product of a scalar or matrix expression and a constant matrix.
    """

    value: Expr
    mean: Expr | None
    precisions: tuple[tuple[Expr, SparseMatrix], ...]
    multiplicities: np.ndarray  # one for each row


def is_gaussian(distribution: DistributionCall) -> bool:
    family = distribution.family
    return not distribution.is_bounded and (
        family.is_normal or _is_derived_normal_vector(family) or get_field_structure(distribution) is not None
    )


def _is_derived_normal_vector(family: Distribution) -> bool:
    """Return whether `family` is a multivariate normal whose matrix is a function of the arguments after its mean."""
    return family.base is not None and family.base.is_normal and family.has_mean_parameter


def get_field_structure(distribution: DistributionCall) -> FieldStructure | None:
    """Return the structure of a Markov random field, if the arguments that determine it are equal in all rows."""
    if distribution.family.field_structure is None or distribution.is_bounded:
        return None
    return distribution.family.field_structure(
        *(
            arg.value[0] if isinstance(arg, Const) and (arg.value == arg.value[0]).all() else None
            for arg in distribution.args
        )
    )


def match_normal_term(statement: Stochastic | Potential) -> NormalTerm | None:
    term, multiplicities = get_log_density_term(statement), np.ones(statement.iterations.row_count)
    if isinstance(term, Call) and term.function.name == "*" and isinstance(term.args[0], Const):
        multiplicities, term = multiplicities * term.args[0].value, term.args[1]
    if not isinstance(term, LogDensity) or term.distribution.is_bounded:
        return None
    family, args, value = term.distribution.family, term.distribution.args, term.value
    if field := get_field_structure(term.distribution):
        precisions = tuple(
            (reduce(lambda left, right: build_call("*", left, right), (args[index] for index in indices)), matrix)
            for indices, matrix in field.precision_terms
        )
        return NormalTerm(
            value, None if field.mean_index is None else args[field.mean_index], precisions, multiplicities
        )
    if family.location_scale is None and family.base is not None and _is_derived_normal_vector(family):
        args, family = (args[0], Call(_build_matrix_function(family), args[1:], value.shape * 2)), family.base
    if family.location_scale is None or not family.location_scale.is_normal:
        return None
    precision = args[1] if family.has_precision else build_call("inverse", args[1])
    value = build_call("log", value) if family.is_log_scale else value
    return NormalTerm(value, args[0], ((precision, _UNIT_MATRIX),), multiplicities)


@cache
def _build_matrix_function(family: Distribution) -> Function:
    def compute_matrix(*args: Any) -> Any:
        return family.param_converter(None, *args)[1]

    input_dims = ",".join(f"({','.join(dims)})" for dims in family.arg_dims[1:])
    return Function(
        name=f"{family.name}.matrix",
        signature=f"{input_dims}->({','.join(family.out_dims * 2)})",
        is_internal=True,
        numpy_function=compute_matrix,
        emitter=compute_matrix,
    )
