"""The support of a stochastic statement: its family's support, intersected with its bounds."""

import numpy as np

from bugs2pymc.ir.expressions import Const, DistributionCall, Expr
from bugs2pymc.ir.graph import Stochastic
from bugs2pymc.ir.interpreter import ValueStore, evaluate_expr

type Bounds = tuple[np.ndarray, np.ndarray]


def get_support_arguments(distribution: DistributionCall) -> tuple[Expr | None, Expr | None]:
    """Return the arguments that are the lower and upper bound of the family's support; None for a fixed bound."""
    family = distribution.family
    args_by_name: dict[float | str, Expr] = {
        param.name: arg for param, arg in zip(family.params, distribution.args, strict=True)
    }
    return args_by_name.get(family.support.lower), args_by_name.get(family.support.upper)


def get_bound_expressions(distribution: DistributionCall) -> tuple[Expr, ...]:
    """Return the arguments that bound the support of `distribution`, and its truncation or censoring bounds."""
    bounds = (*get_support_arguments(distribution), distribution.lower, distribution.upper)
    return tuple(bound for bound in bounds if bound is not None)


def has_random_support(distribution: DistributionCall) -> bool:
    return not all(isinstance(bound, Const) for bound in get_bound_expressions(distribution))


def get_constant_value(expr: Expr) -> np.ndarray:
    """Return the rows of a constant, or one row of NaN if `expr` is random."""
    return expr.value if isinstance(expr, Const) else np.full((1, *expr.shape), np.nan)


def compute_support(distribution: DistributionCall, operand_values: list[np.ndarray]) -> Bounds:
    """Return inclusive bounds on each element, given the value of each of `distribution.operands`.

    The values share their leading batch axes. A NaN value is unknown, and restricts nothing.
    """
    arg_count = len(distribution.args)
    bound_values = iter(operand_values[arg_count:])
    core_axes = (..., *(None,) * len(distribution.family.out_dims))
    with np.errstate(all="ignore"):
        lower, upper = distribution.family.compute_support(*operand_values[:arg_count])
    lower, upper = np.fmax(lower[core_axes], -np.inf), np.fmin(upper[core_axes], np.inf)
    if distribution.lower is not None:
        lower = np.fmax(lower, next(bound_values))
    if distribution.upper is not None:
        upper = np.fmin(upper, next(bound_values))
    return lower, upper


def compute_row_support(statement: Stochastic, values: ValueStore) -> Bounds:
    """Return the bounds at the first draw of `values`, each shaped `(rows, *shape)`."""
    return _compute_element_bounds(statement, [evaluate_expr(operand, values)[0] for operand in statement.inputs])


def compute_constant_bounds(statement: Stochastic) -> Bounds:
    """Return the bounds that the constant operands imply, each shaped `(rows, *shape)`."""
    return _compute_element_bounds(statement, list(map(get_constant_value, statement.inputs)))


def _compute_element_bounds(statement: Stochastic, operand_values: list[np.ndarray]) -> Bounds:
    shape = (statement.iterations.row_count, *statement.target.shape)
    lower, upper = compute_support(statement.distribution, operand_values)
    return np.broadcast_to(lower, shape), np.broadcast_to(upper, shape)
