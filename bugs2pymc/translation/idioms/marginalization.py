"""A mixture or a hidden Markov chain as a log joint density of its states, and an observed `pm.CustomDist`."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from string import ascii_lowercase
from typing import cast

import numpy as np

from bugs2pymc.codegen.axis_layout import CodeValue, align_axes, build_subscript, insert_axes, transpose_axes
from bugs2pymc.codegen.function_body import to_identifier
from bugs2pymc.codegen.source_tree import CodeLine, Docstring, Line, Return, Suite, find_read_names
from bugs2pymc.ir.expressions import Const, DistributionCall, Expr, LogDensity, LoopCounter, Ref, collect_accesses
from bugs2pymc.ir.graph import Graph, Role, Statement, Stochastic
from bugs2pymc.library.code import Code, make_binary, make_call, make_literal, make_name, make_runtime_name
from bugs2pymc.library.discrete import DCAT
from bugs2pymc.translation.idioms.base import Idiom, Match
from bugs2pymc.translation.idioms.mixture import MixtureEmitter, match_mixture
from bugs2pymc.translation.inputs import find_integer_arrays
from bugs2pymc.translation.local_scope import use_local_scope
from bugs2pymc.translation.marginal_form import MarginalizedTerm, resolve_last_state
from bugs2pymc.translation.row_merging import is_symbolic
from bugs2pymc.translation.sizes import add_offset
from bugs2pymc.translation.state_terms import CLIPPING_COMMENT, StateAccess, StateTerm
from bugs2pymc.translation.statement_printer import StatementPrinter


class MarginalizationIdiom(Idiom):
    def find_matches(self, graph: Graph) -> Iterator[Match]:
        groups: dict[tuple[str, Role], list[Statement]] = {}
        for statement in graph.statements:
            if isinstance(statement, MarginalizedTerm):
                groups.setdefault((statement.states.name, statement.role), []).append(statement)
        return (Match(tuple(statements)) for statements in groups.values())

    def emit_statements(self, match: Match, printer: StatementPrinter) -> None:
        term = match.statements[0]
        assert isinstance(term, MarginalizedTerm)
        mixture = match_mixture(term.states, term.formulas, term.source_graph)
        emitter = MixtureEmitter(term, mixture, printer) if mixture else _MarginalEmitter(term, printer)
        if term.role is Role.OBSERVED:
            printer.integer_arrays |= find_integer_arrays([*term.states.deterministics, *term.states.terms])
            emitter.emit_likelihood()
        else:
            printer.body.add_comment(f"{term.states.name}, drawn from its conditional distribution")
            printer.arrays[term.states.name] = emitter.emit_recovery()
            for _ in term.states.priors:
                printer.complete_segment(term.states.name)

    def emit_expression(self, expr: Expr, printer: StatementPrinter) -> CodeValue | None:
        if isinstance(expr, StateAccess):
            return CodeValue(printer.state_variables[expr.is_previous], is_integer=True)
        return None


class _MarginalEmitter:
    def __init__(self, term: MarginalizedTerm, printer: StatementPrinter) -> None:
        self.states, self.formulas, self.graph, self.printer = term.states, term.formulas, term.source_graph, printer
        self.name, self.shape = term.states.name, term.source_graph.arrays[term.states.name].shape
        self.variables = term.variables
        observations = [term for term in self.states.terms if term.role is Role.OBSERVED]
        self.observation = max(
            observations, key=lambda term: (term.target.name != self.name, term.iterations.row_count)
        )
        self.known_values = self.graph.arrays[self.name].known_values
        self.is_entire_array = self.states.element_count == self.known_values.size == np.isnan(self.known_values).sum()
        # An undefined element is 0.
        self.has_other_values = not self.is_entire_array and not (
            self.states.lower <= np.nan_to_num(self.known_values).min()
            and np.nan_to_num(self.known_values).max() <= self.states.upper
        )

    def _allocate_name(self, name_hint: str) -> str:
        return self.printer.body.name_allocator.allocate_name(to_identifier(name_hint))

    def _emit_assignment(self, name_hint: str, code: Code) -> Code:
        return self.printer.body.add_assignment(self._allocate_name(name_hint), code)

    def _emit_shape(self) -> Code:
        lengths = [axis.length for axis in self.printer.get_array_axes(self.name)]
        return lengths[0] if len(lengths) == 1 else make_literal(tuple(lengths))

    # The likelihood

    def emit_likelihood(self) -> None:
        printer, body = self.printer, self.printer.body
        body.add_comment()
        body.add_comment(f"The likelihood, with {self.name} marginalized")
        if not self.is_entire_array:
            self._emit_latent_mask()
        observation, layout = printer.choose_layout(self.observation)
        assert isinstance(observation, Stochastic)
        with printer.use_layout(layout):
            observed = body.share_code(printer.emit_observed_values(observation), f"{self._value_name}_values")
            is_entire_observation = printer.covers_entire_array(observation)
        value = make_name(self._allocate_name(f"{self._value_name} value"))
        lines = self._emit_log_joint(value)
        read_names = find_read_names(lines)
        parameters = {array: tensor.code for array, tensor in printer.arrays.items() if tensor.code.text in read_names}
        parameters.pop(self.name, None)
        log_joint = make_name(self._allocate_name(f"{self.name} log joint"))
        self.variables["log_joint"] = make_call(log_joint, observed, *parameters.values())
        definition = make_call(log_joint, value, *parameters.values())

        # PyMC infers the shape of a variable from its parameters, so the data may have to be one of them.
        dims = _SignatureDims(printer)
        input_dims = [dims.name_axes(array) for array in parameters]
        output_rank = len(layout.axes) + len(observation.target.shape)
        output_dims = dims.name_axes(observation.target.name) if is_entire_observation else dims.add_axes(output_rank)
        needs_shape = not set(output_dims) <= {dim for array_dims in input_dims for dim in array_dims}
        signature = ",".join(f"({','.join(d)})" for d in input_dims + [output_dims] * needs_shape)
        has_shape_argument = needs_shape or not parameters
        signature = signature or f"({','.join(output_dims)})"
        logp = make_name(self._allocate_name(f"{self._value_name} logp"))
        logp_definition = make_call(logp, value, *parameters.values(), *[make_name("_")] * has_shape_argument)
        log_weights: Code = definition
        logp_lines: list[Line] = []
        if self.states.time_axis is not None:
            log_alpha = self._allocate_name("log alpha")
            logp_lines.append(CodeLine((log_alpha,), make_call(make_runtime_name("filter_forward"), definition)))
            log_weights = make_name(log_alpha)[-1]
        logp_lines.append(Return(make_call("pt.logsumexp", log_weights, axis=0)))
        body.lines += [Suite("def", definition, lines), Suite("def", logp_definition, logp_lines)]
        body.add_side_effect(
            make_call(
                "pm.CustomDist",
                printer.allocate_observed_label(self.observation),
                *parameters.values(),
                *[observed] * has_shape_argument,
                logp=logp,
                signature=f"{signature}->({','.join(output_dims)})",
                observed=observed,
            )
        )

    @property
    def _value_name(self) -> str:
        return self.printer.names.python_names[self.observation.target.name].rstrip("_")

    def _emit_latent_mask(self) -> None:
        printer = self.printer
        printer.initialize_array(self.name)
        self.variables["known"] = self._emit_assignment(f"{self.name} known", printer.arrays[self.name].code)
        flat_indices = np.concatenate([prior.target.flat_indices for prior in self.states.priors])
        flat_indices = flat_indices[np.isnan(self.known_values.ravel()[flat_indices])]
        if data_mask := printer.emit_element_mask(self.name, flat_indices):
            self.variables["mask"] = data_mask
            return
        variable = self._allocate_name(f"{self.name} is latent")
        mask: Code = make_call("pt.zeros", self._emit_shape(), dtype=make_name("bool"))
        for prior in self.states.priors:
            statement, layout = printer.choose_layout(prior)
            with printer.use_layout(layout):
                subscripts = printer.build_access_selection(cast("Stochastic", statement).target).subscripts
                is_latent = (
                    make_name("np.True_")
                    if self.graph.compute_unknown_mask(prior.target).all()
                    else build_subscript(printer.get_missing_mask(self.name), subscripts)
                )
                code = build_subscript(mask, subscripts, keep_subscript=True).call_method("set", is_latent)
                mask = printer.body.add_assignment(variable, code)
        self.variables["mask"] = mask

    def _emit_log_joint(self, value: Code) -> list[Line]:
        """Return the body of a function that gives the log density of each element's terms, for each state."""
        printer, states, is_chain = self.printer, self.states, self.states.time_axis is not None
        lower, last_state = int(states.lower), resolve_last_state(states, printer)
        state, previous = make_name(self._allocate_name("state")), make_name(self._allocate_name("previous"))
        printer.state_variables = state, previous
        density_lines: list[Line] = []
        local_names = {statement.target.name for statement in self.formulas.deterministics}
        with use_local_scope(printer, density_lines, local_names):
            printer.arrays = {name: tensor for name, tensor in printer.arrays.items() if name not in local_names}
            printer.pending_segment_counts, printer.has_discrete_recurrence = printer.segment_counts.copy(), False
            if not self.is_entire_array:
                printer.arrays[self.name] = replace(printer.arrays[self.name], code=self.variables["known"])
            constants = (statement for statement in printer.constants if statement.target.name in local_names)
            for statement in (*constants, *self.formulas.deterministics):
                printer.emit_statement(statement)
            variable = self._allocate_name("logp")
            total = printer.body.add_assignment(variable, make_call("pt.zeros", self._emit_shape()))
            for term in self.formulas.terms:
                code = self._emit_term(term, total, value if term.source is self.observation else None)
                total = printer.body.add_assignment(variable, code)
            if not self.is_entire_array:
                printer.body.add_comment()
                printer.body.add_comment("A known element has one possible state.")
                known = self.variables["known"]
                known = known.call_method("clip", lower, last_state.code) if self.has_other_values else known
                is_possible = make_binary(self.variables["mask"], "|", make_call("pt.eq", state, known))
                total = make_call("pt.where", self._emit_assignment("is possible", is_possible), total, -np.inf)
            else:
                total = cast("CodeLine", density_lines.pop()).code
            density_lines.append(Return(total))
        function, stop = make_name(self._allocate_name("log density")), (last_state + 1).code
        axes_text = "time, previous state, state" if is_chain else "state"
        lines: list[Line] = [
            Docstring([f"Return the log density by {axes_text} and unit."]),
            Suite("def", make_call(function, *[previous] * is_chain, state), density_lines),
        ]
        vectorized = make_call("pt.vectorize", function)
        if states.time_axis is None:
            return [*lines, Return(make_call(vectorized, make_call("pt.arange", *[lower] * bool(lower), stop)))]
        # Both are full grids, since vectorization can lose the static shape that broadcasting needs.
        grids = make_call("map", make_name("pt.as_tensor"), make_name("np.mgrid")[lower:stop, lower:stop])
        table = make_call("pt.moveaxis", make_call(vectorized, previous, state), states.time_axis + 2, 0)
        return [*lines, CodeLine((previous.text, state.text), grids), Return(table)]

    def _emit_term(self, state_term: StateTerm, total: Code, value: Code | None) -> Code:
        """Return `total` with the log density of each row of the term added to the last element that the row reads."""
        printer, term, last_indices = self.printer, state_term.statement, self.states.terms[state_term.source]
        for index, commented in enumerate(state_term.source_statements):
            printer.emit_comment(commented, separates=not index)
        if state_term.is_clipped:
            printer.body.add_comment(CLIPPING_COMMENT)
        # `choose_layout` may reorder the rows, so the element travels with them as an extra argument.
        args = (*term.distribution.args, self._build_element_access(state_term.source, last_indices))
        statement, layout = printer.choose_layout(replace(term, distribution=replace(term.distribution, args=args)))
        assert isinstance(statement, Stochastic)
        *args_list, element = statement.distribution.args
        distribution, target = replace(statement.distribution, args=tuple(args_list)), statement.target
        assert isinstance(element, Ref)
        with printer.use_layout(layout):
            if value is None and term.role is Role.OBSERVED:
                value = printer.emit_observed_values(statement)
            printer.value_cache[target] = (
                CodeValue(value, layout.axes, target.shape)
                if value
                else CodeValue(printer.state_variables[0], is_integer=True)
            )
            if plain_form := self._emit_pymc_form(distribution, target) if state_term.is_plain else None:
                name_hint = f"{printer.names.python_names[target.name]} dist"
                density: Code = make_call("pm.logp", self._emit_shared_name(name_hint, plain_form[0]), plain_form[1])
            else:
                density = printer.broadcast_to_layout(printer.emit_log_density(LogDensity(distribution, target))).code
            selection = printer.build_access_selection(element)
        labels = tuple(label for label in layout.axes if label in selection.labels)
        if summed_axes := tuple(label for label in layout.axes if label not in labels):
            axis = summed_axes[0] if len(summed_axes) == 1 else summed_axes
            density = density.call_method("sum", **({"axis": axis} if labels else {}))
        ordered_labels = tuple(label for label in selection.labels if label in labels)
        density = insert_axes(transpose_axes(density, labels, ordered_labels), ordered_labels, selection.labels)
        if build_subscript(make_name("_"), selection.subscripts).is_name:
            return total + density
        return build_subscript(total, selection.subscripts).call_method("inc", density)

    def _emit_pymc_form(self, distribution: DistributionCall, target: Expr) -> tuple[Code, Code] | None:
        """Return the arguments of `pm.logp`, or None if PyMC lacks the family."""
        printer, axes = self.printer, self.printer.layout.axes
        point = printer.emit_expression(target)
        if distribution.family.is_categorical:
            point = printer.cast_to_integer(target, point)
        if distribution.family is DCAT:  # these draws are not nodes, so they can count from 0 as in PyMC
            log_weights = make_call("pt.log", align_axes(printer.emit_argument(distribution.args[0]), axes))
            return make_call("pm.Categorical.dist", logit_p=log_weights), align_axes(point, axes) - 1
        base = printer.emit_base_distribution(distribution, axes)
        return (base, align_axes(point, axes)) if base else None

    def _emit_shared_name(self, name_hint: str, code: Code) -> Code:
        """Assign `code` to one variable for all calls with this `name_hint`."""
        if name_hint not in self.variables:
            self.variables[name_hint] = make_name(self._allocate_name(name_hint))
        return self.printer.body.add_assignment(self.variables[name_hint].text, code)

    def _build_element_access(self, term: Stochastic, flat_indices: np.ndarray) -> Ref:
        """Return an access to `flat_indices` whose indices are formulas of the source where possible."""
        exprs = [term.log_density, *(statement.value for statement in self.states.deterministics)]
        refs = [access for access in collect_accesses(*exprs) if isinstance(access, Ref) and access.name == self.name]
        candidates = [
            *(Const(column.astype(float), LoopCounter(name)) for name, column in term.iterations.counters.items()),
            *(index for ref in refs for index in ref.indices if isinstance(index, Const) and not index.shape),
        ]
        indices = []
        for column in np.unravel_index(flat_indices, self.shape) if self.shape else ():
            matches = (c for c in candidates if len(c.value) in (1, len(column)) and (c.value == column + 1).all())
            indices.append(_rebind_index(next(matches, Const(column + 1.0)), term))
        return Ref(self.name, self.shape, tuple(indices))

    # The recovery

    def emit_recovery(self) -> CodeValue:
        printer, states, log_joint = self.printer, self.states, self.variables["log_joint"]
        label = printer.names.label_allocator.allocate_name
        if states.time_axis is None:
            logits = _move_first_axis(log_joint, len(self.shape), len(self.shape) + 1)
            draw: Code = make_call("pm.Categorical", label(f"{self.name}_state"), logit_p=logits)
        else:
            draw = make_call(make_runtime_name("sample_backward"), label(f"{self.name}_noise"), log_joint)
            draw = _move_first_axis(draw, states.time_axis, len(self.shape))
        variable = printer.names.python_names[self.name]
        code = printer.body.add_assignment(variable, add_offset(draw, int(states.lower)))
        if self.has_other_values:
            value = make_call("pt.where", self.variables["mask"], code, self.variables["known"])
            code = printer.body.add_assignment(variable, value)
        return CodeValue(code, is_integer=not self.has_other_values or printer.arrays[self.name].is_integer)


def _move_first_axis(code: Code, destination: int, rank: int) -> Code:
    if not destination:
        return code
    return code.get_attribute("T") if rank == 2 else make_call("pt.moveaxis", code, 0, destination)


def _rebind_index(index: Const, term: Stochastic) -> Expr:
    """Return `index` with its formula if that is valid in the loops of `term`, and otherwise as a table."""
    return index if is_symbolic(term.iterations, index) else Const(index.value)


class _SignatureDims:
    """Names the axes of a gufunc signature. Axes of equal extent by formula share a name."""

    def __init__(self, printer: StatementPrinter) -> None:
        self.printer = printer
        self.names: dict[str, str] = {}
        self.unused_names = (f"{letter}{number or ''}" for number in count() for letter in ascii_lowercase)

    def name_axes(self, array: str) -> list[str]:
        keys = [axis.key for axis in self.printer.get_array_axes(array)]
        self.names |= {key: next(self.unused_names) for key in dict.fromkeys(keys) if key not in self.names}
        return [self.names[key] for key in keys]

    def add_axes(self, axis_count: int) -> list[str]:
        return [next(self.unused_names) for _ in range(axis_count)]
