"""A mixture with one observation for each indicator as `pm.Mixture`, or as a zero-inflated distribution."""

from dataclasses import dataclass, replace

import numpy as np

from bugs2pymc.codegen.axis_layout import AxisLayout, CodeValue, align_axes
from bugs2pymc.codegen.function_body import to_identifier
from bugs2pymc.ir.expressions import (
    Call,
    Const,
    Expr,
    LoopCounter,
    Ref,
    collect_accesses,
    make_scalar,
    map_children,
)
from bugs2pymc.ir.graph import Graph, IterationSpace, Stochastic
from bugs2pymc.ir.interpreter import build_call, fold_node
from bugs2pymc.library.code import CallCode, Code, make_call, make_name, make_runtime_name
from bugs2pymc.library.discrete import DBIN, DCAT, DPOIS
from bugs2pymc.library.multivariate import DDIRCH
from bugs2pymc.patterns.latent_states import LatentStates
from bugs2pymc.translation.inputs import find_single_definition
from bugs2pymc.translation.loops import LoopAxis
from bugs2pymc.translation.marginal_form import MarginalizedTerm, resolve_last_state
from bugs2pymc.translation.sizes import SymbolicSize, add_offset
from bugs2pymc.translation.state_terms import CLIPPING_COMMENT, StateAccess, StateFormulas, StateTerm
from bugs2pymc.translation.statement_printer import StatementPrinter

COMPONENT_COUNTER = "component "  # the space keeps it distinct from every BUGS name
ZERO_INFLATED_CLASSES = {DPOIS.name: "pm.ZeroInflatedPoisson", DBIN.name: "pm.ZeroInflatedBinomial"}


@dataclass(frozen=True, eq=False)
class Mixture:
    """Row r of `likelihood` depends on the indicator of row r of `prior`."""

    prior: Stochastic
    likelihood: StateTerm


def match_mixture(states: LatentStates, formulas: StateFormulas, graph: Graph) -> Mixture | None:
    if states.time_axis is not None or formulas.deterministics or len(formulas.terms) != 2 or len(states.priors) != 1:
        return None
    prior, likelihood = formulas.terms[0].source, formulas.terms[1]
    observation, family = likelihood.statement, likelihood.statement.distribution.family
    counters, array = observation.iterations.counters, graph.arrays[states.name]
    is_match = (
        (prior.distribution.family.is_bernoulli or prior.distribution.family is DCAT)
        and not prior.distribution.is_bounded
        and states.upper > states.lower
        and likelihood.is_plain
        and family.emit_declaration([make_name(param.name) for param in family.params]).is_pymc_call
        and not observation.target.shape
        and np.isnan(array.known_values).all()
        and np.array_equal(states.terms[likelihood.source], prior.target.flat_indices)
        and counters.keys() == prior.iterations.counters.keys()
        and all(np.array_equal(counters[name], column) for name, column in prior.iterations.counters.items())
        and all(np.ptp(column) + 1 == len(np.unique(column)) for column in counters.values())
        and np.array_equal(
            AxisLayout.from_statement(observation).reshape_rows(prior.target.flat_indices),
            np.arange(array.size).reshape(array.shape),
        )
        and observation.iterations.grid_shape is not None
    )
    return Mixture(prior, likelihood) if is_match else None


class MixtureEmitter:
    def __init__(self, term: MarginalizedTerm, mixture: Mixture, printer: StatementPrinter) -> None:
        self.states, self.graph, self.variables = term.states, term.source_graph, term.variables
        self.prior, self.likelihood, self.printer = mixture.prior, mixture.likelihood, printer
        self.observation = mixture.likelihood.statement
        self.layout = AxisLayout.from_statement(self.observation)

    def emit_likelihood(self) -> None:
        """Emit the observed variable, and store the code that draws the indicators."""
        printer = self.printer
        printer.emit_comment(self.prior)
        for statement in self.likelihood.source_statements:
            printer.emit_comment(statement, separates=False)
        printer.body.add_comment(f"(with {self.states.name} marginalized)")
        with printer.use_grid(self.observation, self.layout):
            observed = printer.emit_observed_values(self.observation)
            keywords = printer.build_shape_keywords(self.observation)
            keywords.pop("shape", None)
            declaration = self._emit_zero_inflated(observed) or self._emit_mixture(observed)
        label = printer.allocate_observed_label(self.observation)
        printer.body.add_side_effect(declaration.add_arguments(label, observed=observed, **keywords))

    def emit_recovery(self) -> CodeValue:
        printer, name = self.printer, self.states.name
        family, key = ("pm.Bernoulli", "log_odds") if "log_odds" in self.variables else ("pm.Categorical", "logits")
        logits = self._emit_assignment(f"{name} {key}", self.variables[key])
        draw = make_call(family, printer.names.label_allocator.allocate_name(f"{name}_state"), logit_p=logits)
        code = add_offset(draw, int(self.states.lower))
        return CodeValue(printer.body.add_assignment(printer.names.python_names[name], code), is_integer=True)

    def _emit_assignment(self, name_hint: str, code: Code) -> Code:
        body = self.printer.body
        return body.add_assignment(body.name_allocator.allocate_name(to_identifier(name_hint)), code)

    def _emit_zero_inflated(self, observed: Code) -> CallCode | None:
        """Emit a count whose rate or probability has the indicator, or 1 minus it, as a factor."""
        printer, distribution, axes = self.printer, self.observation.distribution, self.layout.axes
        first_arg, *other_args = self.likelihood.unclipped_args
        pymc_class = ZERO_INFLATED_CLASSES.get(distribution.family.name)
        if not pymc_class or not self.prior.distribution.family.is_bernoulli:
            return None
        if not (factors := _split_indicator(first_arg)) or _reads_state(factors[1], *other_args):
            return None
        is_complement, count_distribution = factors[0], replace(distribution, args=(factors[1], *other_args))
        base = distribution.family.emit_declaration(printer.emit_arguments_and_bounds(count_distribution, axes)[0])
        keywords = {**base.keywords, **printer.build_trial_count_keyword(count_distribution, axes)}
        probability = self.prior.distribution.args[0]
        probability = build_call("-", make_scalar(1), probability) if is_complement else probability
        psi = align_axes(printer.to_tensor(printer.emit_argument(probability)), axes)
        log_odds = make_call("pm.math.logit", psi) + make_call(
            "pm.logp", base.callee.call_method("dist", **keywords), 0
        )
        logits = make_call("pt.where", make_call("pt.gt", observed, 0), np.inf, log_odds)
        self.variables["log_odds"] = -logits if is_complement else logits
        return make_call(pymc_class, psi=psi, **keywords)

    def _emit_mixture(self, observed: Code) -> CallCode:
        printer, name = self.printer, self.printer.names.python_names[self.observation.target.name]
        weights = self._emit_weights()
        if self.likelihood.is_clipped:
            printer.body.add_comment(CLIPPING_COMMENT)
        components = self._emit_components()
        is_normal = components.callee.text == "pm.Normal.dist"
        weights = printer.body.share_code(weights, to_identifier(f"{self.states.name} weights"))
        variable = components if is_normal else self._emit_assignment(f"{name} components", components)
        column = align_axes(CodeValue(observed, self.layout.axes), (*self.layout.axes, len(self.layout.axes)))
        self.variables["logits"] = make_call("pt.log", weights) + make_call("pm.logp", variable, column)
        if is_normal:
            return make_call("pm.NormalMixture", w=weights, **components.keywords)
        return make_call("pm.Mixture", w=weights, comp_dists=variable)

    def _emit_weights(self) -> Code:
        """Emit the prior probabilities, with the component on the last axis."""
        printer, (arg,) = self.printer, self.prior.distribution.args
        printer.set_statement(self.prior)
        printer.current_statement = self.observation  # the two have the same rows
        code = align_axes(printer.emit_argument(arg), self.layout.axes)
        if self.prior.distribution.family.is_bernoulli:
            return make_call("pt.stack", [1 - code, code], axis=-1)
        return code if _is_dirichlet(arg, self.graph) else make_call(make_runtime_name("normalize_weights"), code)

    def _emit_components(self) -> CallCode:
        """Emit the distribution of the observation, with a last batch axis for the state."""
        printer, layout, states = self.printer, self.layout, self.states
        values = np.arange(int(states.lower), int(states.upper) + 1)
        space = self.observation.iterations
        statement = self.observation.select_rows(np.repeat(np.arange(space.row_count), len(values)))
        column = np.tile(values, space.row_count)
        space = IterationSpace(len(column), {**statement.iterations.counters, COMPONENT_COUNTER: column}, space.loops)

        def substitute_state(expr: Expr) -> Expr:
            if isinstance(expr, StateAccess):
                return Const(column.astype(float), LoopCounter(COMPONENT_COUNTER))
            return fold_node(map_children(expr, substitute_state)) if _reads_state(expr) else expr

        statement = replace(statement.map_inputs(substitute_state), iterations=space)
        assert layout.grid_counters is not None
        assert printer.loop_axes is not None
        state_layout = AxisLayout(
            space,
            (*layout.grid_shape, len(values)),
            (*layout.axis_order, len(layout.axes)),
            (*layout.grid_counters, COMPONENT_COUNTER),
        )
        axis = LoopAxis("component", SymbolicSize(None, int(states.lower)), resolve_last_state(states, printer))
        printer.set_statement(statement)
        printer.loop_axes = [*printer.loop_axes, axis]
        with printer.use_layout(state_layout):
            components = printer.emit_base_distribution(statement.distribution, state_layout.axes)
        assert components is not None
        return components


def _reads_state(*exprs: Expr) -> bool:
    return any(isinstance(access, StateAccess) for access in collect_accesses(*exprs))


def _split_indicator(expr: Expr) -> tuple[bool, Expr] | None:
    """If `expr` is a product with the factor `z` or `1 - z`, return whether it is the latter, and the other factors."""
    if not isinstance(expr, Call) or expr.function.name != "*":
        return None
    for factor, rest in (expr.args, expr.args[::-1]):
        match factor:
            case StateAccess():
                return False, rest
            case Call(function, (Const(value, None), StateAccess())) if function.name == "-" and (value == 1).all():
                return True, rest
        if factors := _split_indicator(factor):
            return factors[0], build_call("*", factors[1], rest)
    return None


def _is_dirichlet(weights: Expr, graph: Graph) -> bool:
    """Return whether each row of `weights` is one entire Dirichlet vector, which needs no normalization."""
    if not isinstance(weights, Ref) or weights.random_axes:
        return False
    source, _ = find_single_definition(graph, weights.name, weights.flat_indices) or (None, None)
    return isinstance(source, Stochastic) and source.distribution.family is DDIRCH
