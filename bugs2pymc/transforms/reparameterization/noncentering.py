"""Partial non-centering: reparameterize random effects to remove the funnel with their precision.

For `u ~ dnorm(m, tau)`, approximate the likelihood of `u` by one pseudo-observation `w` with precision `h`. Then

    u = (tau * m + h * w) / (tau + h) + z / sqrt(tau + h)

makes `z` close to a standard normal for any `tau`: non-centered where `tau` is large, centered where it is small.
The change of variables is exact for any fixed `h` and `w`. They are data, so updating them needs no recompilation.
"""

from dataclasses import dataclass, replace

import numpy as np

from bugs2pymc.analysis.evaluation_plan import compute_variables
from bugs2pymc.analysis.reachability import find_descendants, is_deterministic
from bugs2pymc.analysis.scheduling import schedule_statements
from bugs2pymc.errors import format_name_list
from bugs2pymc.ir.editing import build_distribution_call, build_potential
from bugs2pymc.ir.expressions import (
    Const,
    DistributionCall,
    Expr,
    FlatAccess,
    LogDensity,
    LogMass,
    collect_accesses,
    make_scalar,
)
from bugs2pymc.ir.graph import Array, Deterministic, Graph, Role, Statement, Stochastic
from bugs2pymc.ir.interpreter import ValueStore, build_call, evaluate_expr
from bugs2pymc.transforms.rewrite import Rewrite, StatementProgram
from bugs2pymc.transforms.tuning import PilotDraws, Tuner

# Heuristic: a longer autoregression stays centered, as non-centering makes it a sequential deterministic recurrence.
MAX_RECURRENCE_DEPTH = 1000
# The inverse bound map diverges at a bound, so the scaled distance from it is clamped to this small positive value.
MIN_SCALED_BOUND_DISTANCE = 1e-12


@dataclass(frozen=True, eq=False)
class NoncenteredEffect:
    """One partially non-centered statement. `pseudo_precision` is `h`, and `pseudo_information` is `h * w`."""

    statement: Stochastic
    standardized: FlatAccess
    pseudo_precision: FlatAccess
    pseudo_information: FlatAccess
    center: Expr
    scale: Expr

    @property
    def is_log_scale(self) -> bool:
        return self.statement.distribution.family.is_log_scale

    @property
    def location(self) -> Expr:
        """The effect on the scale where it is approximately normal: its log for `dlnorm`."""
        return build_call("log", self.statement.target) if self.is_log_scale else self.statement.target

    def build_forward_statement(self) -> Deterministic:
        """Return the statement that computes `standardized` from the effect."""
        value, distribution = self.location, self.statement.distribution
        for bound, inward_sign, operator in ((distribution.lower, 1, "+"), (distribution.upper, -1, "-")):
            if bound is not None:  # the inverse of `_shift_into_bounds`
                distance = build_call("/", build_call("-", *(self.location, bound)[::inward_sign]), self.scale)
                exponent = build_call("neg", build_call("pmax", distance, make_scalar(MIN_SCALED_BOUND_DISTANCE)))
                shift = build_call("log", build_call("neg", build_call("expm1", exponent)))
                value = build_call(operator, value, build_call("*", self.scale, shift))
        value = build_call("/", build_call("-", value, self.center), self.scale)
        return Deterministic(iterations=self.statement.iterations, target=self.standardized, value=value)

    def compute_prior_derivatives(self, values: ValueStore) -> tuple[np.ndarray, np.ndarray]:
        """Return the gradient and negative second derivative of the log prior with respect to the location."""
        center, precision, *extra_args = (evaluate_expr(arg, values) for arg in self.statement.distribution.args)
        residual = evaluate_expr(self.location, values) - center
        if not extra_args:
            return -precision * residual, precision + 0 * residual
        denominator = extra_args[0] + precision * residual**2
        weight = (extra_args[0] + 1) * precision / denominator
        return -weight * residual, weight * (2 * extra_args[0] - denominator) / denominator


@dataclass(frozen=True, eq=False)
class NoncenteringTuner(Tuner):
    """Fits each pseudo-observation to the gradient and Hessian of the likelihood."""

    graph: Graph
    effects: tuple[NoncenteredEffect, ...]

    @property
    def tuned_variables(self) -> tuple[str, ...]:
        return tuple(effect.standardized.name for effect in self.effects)

    def update_parameters(self, pilot_draws: PilotDraws) -> list[Array]:
        values = pilot_draws.values
        exprs = (expr for effect in self.effects for expr in (effect.statement.target, *effect.statement.inputs))
        compute_variables(self.graph, values, {access.name for access in collect_accesses(*exprs)})
        arrays = []
        for effect, (gradient, negative_hessian) in zip(
            self.effects, pilot_draws.compute_derivatives(self.tuned_variables), strict=True
        ):
            scale = evaluate_expr(effect.scale, values)
            prior_gradient, prior_negative_hessian = effect.compute_prior_derivatives(values)
            precision = np.mean(negative_hessian / scale**2 - prior_negative_hessian, axis=0)
            information = precision * evaluate_expr(effect.location, values).mean(axis=0) + np.mean(
                gradient / scale - prior_gradient, axis=0
            )
            is_informative = (precision > 0) & np.isfinite(precision + information)
            for access, value in ((effect.pseudo_precision, precision), (effect.pseudo_information, information)):
                shape = self.graph.arrays[access.name].shape
                arrays.append(Array(access.name, np.where(is_informative, value, 0).reshape(shape)))
        return arrays


def noncenter_random_effects(graph: Graph) -> Rewrite | None:
    statements = find_random_effects(graph)
    if not statements:
        return None
    effects, new_graph = [], graph
    for statement in statements:
        effect, new_graph = _noncenter_statement(statement, new_graph)
        effects.append(effect)
    recovery = StatementProgram(new_graph, (), tuple(statement.target for statement in statements))
    names = format_name_list(statement.source_name for statement in statements)
    description = f"partially non-centered to remove the funnel with their precision: {names}"
    forward_map = StatementProgram(
        replace(graph, arrays=new_graph.arrays), tuple(effect.build_forward_statement() for effect in effects)
    )
    return Rewrite(new_graph, (description,), recovery, forward_map, NoncenteringTuner(new_graph, tuple(effects)))


def find_random_effects(graph: Graph) -> list[Stochastic]:
    latent_statements = graph.get_stochastic(Role.LATENT)
    # A non-centered effect would change with its discrete parent, whose updates would then seldom be accepted.
    discrete_dependent_rows = find_descendants(
        graph,
        [statement.target for statement in latent_statements if statement.distribution.family.is_discrete],
        is_deterministic,
    ).row_masks
    return [
        statement
        for component in schedule_statements(graph)
        if component.levels is None
        or (not component.has_bound_cycle and max(map(np.max, component.levels)) < MAX_RECURRENCE_DEPTH)
        for statement in component.statements
        if isinstance(statement, Stochastic)
        and statement.role is Role.LATENT
        and statement.distribution.family.has_precision
        and not statement.target.shape
        and not isinstance(statement.distribution.args[1], Const)
        and not (statement.distribution.is_bounded and statement.distribution.family.is_log_scale)
        and all(
            isinstance(bound, Const) and np.isfinite(bound.value).all()
            for bound in statement.distribution.operands[len(statement.distribution.args) :]
        )
        and not discrete_dependent_rows[statement].any()
    ]


def _noncenter_statement(statement: Stochastic, graph: Graph) -> tuple[NoncenteredEffect, Graph]:
    shape = statement.iterations.grid_shape or (statement.iterations.row_count,)
    shape = shape if statement.iterations.row_count > 1 else ()
    new_arrays: list[Array] = []
    for suffix, initial_value in (("z", np.nan), ("h", 1.0), ("hw", 0.0)):
        new_arrays.append(
            Array(graph.make_unique_name(f"{statement.target.name}.{suffix}"), np.full(shape, initial_value))
        )
        graph = graph.replace_statements({}, new_arrays[-1])
    standardized, pseudo_precision, pseudo_information = (
        FlatAccess(array.name, np.arange(statement.iterations.row_count)) for array in new_arrays
    )
    location, tau = statement.distribution.args[:2]
    total_precision = build_call("+", tau, pseudo_precision)
    scale = build_call("/", make_scalar(1), build_call("sqrt", total_precision))
    center = build_call(
        "/",
        pseudo_information
        if _is_zero(location)
        else build_call("+", build_call("*", tau, location), pseudo_information),
        total_precision,
    )
    noise = build_call("*", scale, standardized)
    value = deviation = build_call("+", center, noise)
    if not _is_zero(location):
        # Not `value - location`: that rounds to 0 at a tiny scale, where the density would then have a false plateau.
        residual_information = build_call("-", pseudo_information, build_call("*", pseudo_precision, location))
        deviation = build_call("+", build_call("/", residual_information, total_precision), noise)
    log_jacobian = build_call("*", make_scalar(-0.5), build_call("log", total_precision))
    distribution, target = statement.distribution, statement.target
    if distribution.is_bounded:
        shift, bound_log_jacobian = _shift_into_bounds(deviation, scale, distribution)
        value, deviation = build_call("+", value, shift), build_call("+", deviation, shift)
        log_jacobian = build_call("+", log_jacobian, bound_log_jacobian)
    if distribution.family.is_log_scale:
        value, distribution = build_call("exp", value), build_distribution_call("dnorm", location, tau)
    density: Expr = LogDensity(
        DistributionCall(distribution.family, (make_scalar(0), *distribution.args[1:])), deviation
    )
    if distribution.is_bounded and distribution.is_normalized:
        density = build_call("-", density, LogMass(distribution))
    statements: list[Statement] = [
        replace(
            statement,
            target=standardized,
            distribution=build_distribution_call("dflat"),
            note="sampled on a standardized scale",
        ),
        Deterministic(
            iterations=statement.iterations,
            syntax_node=statement.syntax_node,
            target=target,
            value=value,
            note="partially non-centered, as fitted to the data",
        ),
        build_potential(
            statement,
            build_call("+", density, log_jacobian),
            "prior",
            "its density, with the Jacobian of the reparameterization",
        ),
    ]
    return NoncenteredEffect(
        statement, standardized, pseudo_precision, pseudo_information, center, scale
    ), graph.replace_statements({statement: statements})


def _is_zero(expr: Expr) -> bool:
    return isinstance(expr, Const) and expr.source_expr is None and not expr.value.any()


def _shift_into_bounds(deviation: Expr, scale: Expr, distribution: DistributionCall) -> tuple[Expr, Expr]:
    """Return the shift that maps the location plus `deviation` smoothly into the bounds, and the map's log derivative.

    The shift is close to 0 at more than a few multiples of `scale` from the bounds.
    """
    shift: Expr = make_scalar(0)
    log_derivative: Expr = make_scalar(0)
    for bound, inward_sign, operator in ((distribution.lower, 1, "-"), (distribution.upper, -1, "+")):
        if bound is not None:
            operands = (deviation, build_call("-", bound, distribution.args[0]))[::inward_sign]
            log_sigmoid = build_call("log", build_call("ilogit", build_call("/", build_call("-", *operands), scale)))
            shift = build_call(operator, shift, build_call("*", scale, log_sigmoid))
            log_derivative = build_call("+", log_derivative, log_sigmoid)
    if distribution.lower is not None and distribution.upper is not None:
        # ilogit(a) - ilogit(b) = ilogit(a) * ilogit(-b) * (1 - exp(b - a))
        overlap = build_call("exp", build_call("/", build_call("-", distribution.lower, distribution.upper), scale))
        log_derivative = build_call("+", log_derivative, build_call("log1p", build_call("neg", overlap)))
    return shift, log_derivative
