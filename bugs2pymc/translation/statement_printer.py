"""Print one vectorized statement per BUGS statement, and one PyMC variable per BUGS node."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from bugs2pymc import library
from bugs2pymc.codegen.axis_layout import (
    FULL_SLICE,
    AxisLabels,
    CodeValue,
    ValueKind,
    align_axes,
    build_subscript,
    insert_axes,
    transpose_axes,
)
from bugs2pymc.codegen.function_body import to_identifier
from bugs2pymc.codegen.source_tree import CodeLine
from bugs2pymc.ir.expressions import DistributionCall, FlatAccess
from bugs2pymc.ir.graph import Deterministic, Graph, Potential, Role, Statement, Stochastic
from bugs2pymc.library.code import CallCode, Code, make_binary, make_call, make_literal, make_name, parse_code
from bugs2pymc.library.traits import ObservableFunction
from bugs2pymc.semantics.loops import iterate_relations
from bugs2pymc.syntax import tree
from bugs2pymc.translation.comments import CommentMap
from bugs2pymc.translation.expression_printer import ExpressionPrinter
from bugs2pymc.translation.inputs import list_fill_values
from bugs2pymc.translation.loops import DimensionRegistry, LoopAxis, collect_symbolic_loops
from bugs2pymc.translation.sizes import SymbolicSize, build_data_lookup

# In characters. A heuristic that keeps variable names short when a target's indices are long expressions.
MAX_LABEL_SUFFIX_LENGTH = 30
INITVALS_KEYWORD = "use_initvals"  # the parameter of `build_model` that enables every `initval`


class StatementPrinter(ExpressionPrinter):
    """An array that one statement defines is that statement's variable. Other arrays are assigned by segment."""

    def __init__(
        self,
        graph: Graph,
        program: tree.Program,
        user_arrays: Collection[str],
        initial_values: Mapping[Statement, np.ndarray],
    ) -> None:
        """`user_arrays` names the arrays of the BUGS model, as opposed to those that transforms introduced."""
        super().__init__(graph, program)
        self.user_arrays, self.initial_values = user_arrays, initial_values
        statements = [*self.constants, *graph.statements]
        self.comments = CommentMap(
            program, [statement.syntax_node for statement in statements if statement.syntax_node]
        )
        self.previous_statement: Statement | None = None
        self.dims = DimensionRegistry(self.names.label_allocator, collect_symbolic_loops(program, self.sizes))
        definitions = [statement for statement in statements if not isinstance(statement, Potential)]
        self.observation_counts = Counter(statement.target.name for statement in definitions if _is_observed(statement))
        self.segment_counts = Counter(statement.target.name for statement in definitions if not _is_observed(statement))
        self.pending_segment_counts = self.segment_counts.copy()
        self.data_tensors: dict[str, CodeValue] = {}
        self.missing_masks: dict[str, Code] = {}
        self.censoring_indicators = [
            (relation.dist.args[0].name, relation.target.name)
            for relation, _ in iterate_relations(program.model)
            if isinstance(relation, tree.Stochastic)
            and (family := library.find_distribution(relation.dist.name, len(relation.dist.args)))
            and family.observable_function is ObservableFunction.INTERVAL
            and isinstance(relation.dist.args[0], tree.Ref)
        ]
        self.free_variables: dict[str, FlatAccess] = {}  # by label, with one row in the shape of the variable
        self.has_potentials = False
        # Without data, these are observed if `data` has their key. `optional_observations` records those emitted so.
        self.observable_statements: Collection[Statement] = ()
        self.optional_observations: set[str] = set()
        self.initval_labels: list[str] = []  # the label of each variable that has an initval
        self.hardcoded_state_counts: list[str] = []  # marginalized arrays whose number of states has no formula
        self.state_variables: tuple[Code, ...] = ()  # in a marginal likelihood: the state, and the one before it
        self.declared_labels: list[str] = []  # labels of the unobserved and deterministic variables, in order

    def emit_comment(self, statement: Statement, *, separates: bool = True) -> None:
        """Emit the comments for `statement`. With `separates`, a blank line may precede them."""
        previous_statement, self.previous_statement = self.previous_statement, statement
        relation, follows_multiple_lines = (
            statement.syntax_node,
            all(isinstance(line, CodeLine) for line in self.body.lines[-2:]),
        )
        is_same_relation = previous_statement is not None and previous_statement.syntax_node is relation
        comment_texts = self.comments.take_comments(relation) if relation else []
        if (
            separates
            and previous_statement is not None
            and not is_same_relation
            and (
                comment_texts
                or follows_multiple_lines
                or previous_statement.iterations.loops != statement.iterations.loops
            )
        ):
            self.body.add_comment()
        for line in comment_texts:
            self.body.add_comment(line)
        if relation and not is_same_relation:
            self.body.add_comment(self.comments.format_statement(relation))
        if statement.note and not (
            is_same_relation and previous_statement and previous_statement.note == statement.note
        ):
            self.body.add_comment(f"({statement.note})" if relation else statement.note)

    # Data

    def get_data_tensor(self, array: str) -> CodeValue:
        if array not in self.data_tensors:
            variable = self.names.python_names[array]
            if self.segment_counts[array] or self.observation_counts[array] == 1:
                variable = self.body.name_allocator.allocate_name(f"{variable.rstrip('_')}_data")
            is_integer = (
                array in self.integer_arrays
                and not self.segment_counts[array]
                and (np.nan_to_num(self.input_data[array]) % 1 == 0).all()
            )
            self.data_tensors[array] = CodeValue(
                make_name(variable), is_integer=bool(is_integer) or self.is_integer_array(array)
            )
        return self.data_tensors[array]

    def get_array(self, array: str) -> CodeValue:
        return self.arrays[array] if array in self.arrays else self.get_data_tensor(array)

    def emit_element_mask(self, array: str, flat_indices: np.ndarray) -> Code | None:
        mask = np.zeros(self.graph.arrays[array].shape, bool)
        mask.reshape(-1)[flat_indices] = True
        is_missing = np.isnan(self.input_data[array]) if array in self.input_data else np.ones_like(mask)
        if array in self.input_data and is_missing.any():
            if np.array_equal(mask, is_missing):
                return self.get_missing_mask(array)
            if np.array_equal(mask, ~is_missing):
                return ~self.get_missing_mask(array)
        for censored_array, indicator in self.censoring_indicators:
            categories = self.input_data.get(indicator)
            if censored_array != array or categories is None or categories.shape != mask.shape:
                continue
            if np.array_equal(mask, is_missing & (categories == (category := categories[mask][0]))):
                condition = make_call("pt.eq", self.get_data_tensor(indicator).code, int(category))
                return (
                    make_binary(self.get_missing_mask(array), "&", condition) if array in self.input_data else condition
                )
        return None

    def get_missing_mask(self, array: str) -> Code:
        if array not in self.missing_masks:
            name_hint = f"{self.names.python_names[array].rstrip('_')}_is_missing"
            self.missing_masks[array] = make_name(self.body.name_allocator.allocate_name(name_hint))
        return self.missing_masks[array]

    def emit_data_declarations(self) -> list[CodeLine]:
        """Return a `pm.Data` line for each array that was read. Call this last, when the dimensions are known."""
        lines = []
        for array, tensor in self.data_tensors.items():
            values = build_data_lookup(array)
            if np.isnan(self.input_data[array]).any():
                values = (
                    make_call("np.where", make_call("np.isnan", values), 0, values)
                    if np.isinf(self.input_data[array]).any()
                    else make_call("np.nan_to_num", values)
                )
            if tensor.is_integer:
                values = values.call_method("astype", make_name("int"))
            label = self.names.pymc_names[array]
            if tensor.code.text != self.names.python_names[array]:
                label = self.names.label_allocator.allocate_name(f"{label.rstrip('_')}_data")
            lines.append(self.build_data_declaration(array, tensor.code, label, values))
        for array, variable in self.missing_masks.items():
            label = self.names.label_allocator.allocate_name(f"{self.names.pymc_names[array].rstrip('_')}_is_missing")
            lines.append(
                self.build_data_declaration(array, variable, label, make_call("np.isnan", build_data_lookup(array)))
            )
        return lines

    def build_data_declaration(self, array: str, variable: Code, label: str, values: Code) -> CodeLine:
        has_loop_axis = any((array, axis) in self.axis_loops for axis in range(self.input_data[array].ndim))
        dims = self.build_dims_keyword(self.get_array_axes(array)) if has_loop_axis else {}
        return CodeLine((variable.text,), make_call("pm.Data", label, values, **dims))

    # Dimensions

    def get_array_axes(self, array: str) -> list[LoopAxis]:
        rank = len(self.graph.arrays[array].shape)
        return [self.axis_loops.get((array, axis)) or self.create_default_axis(array, axis) for axis in range(rank)]

    def create_default_axis(self, array: str, axis: int) -> LoopAxis:
        """Create an axis that no loop covers entirely, named after a counter that covers part of it or `array`."""
        rank = len(self.graph.arrays[array].shape)
        name_hint = f"{to_identifier(array)}_{'index' if rank == 1 else f'axis{axis + 1}'}"
        full_axis = LoopAxis(name_hint, SymbolicSize(None, 1), self.sizes.get_extent(array, axis))
        for statement in self.sizes.definitions.get(array, ()) if rank > 1 else ():
            target = statement.syntax_node and statement.syntax_node.target
            index = target.indices[axis] if target and target.name == array and target.indices else None
            if isinstance(index, tree.Ref) and index.name in statement.iterations.counters:
                loop = replace(full_axis, name_hint=to_identifier(index.name))
                return loop if loop.key in self.dims.candidate_names else replace(loop, name_hint=loop.long_name)
        return full_axis

    def build_dims_keyword(self, axes: list[LoopAxis]) -> dict[str, Code]:
        dims = [make_literal(dim) for dim in self.dims.assign_dimensions(axes)]
        return {"dims": dims[0] if len(dims) == 1 else make_literal(tuple(dims))} if dims else {}

    def covers_entire_array(self, statement: Deterministic | Stochastic) -> bool:
        """Return whether the value of `statement` is its entire array, in the same shape and order."""
        array, flat_indices = (
            self.graph.arrays[statement.target.name],
            self.layout.reshape_rows(statement.target.flat_indices),
        )
        return flat_indices.shape == array.shape and bool((flat_indices.ravel() == np.arange(array.size)).all())

    def build_shape_keywords(self, statement: Deterministic | Stochastic) -> dict[str, Code]:
        """Return the `dims` keyword for the variable of `statement` if possible, otherwise `shape`."""
        loop_axes = self.loop_axes if self.loop_axes is not None and self.is_statement_layout() else None
        if self.covers_entire_array(statement):
            axes = self.get_array_axes(statement.target.name)
            for axis, loop in enumerate(loop_axes or ()):
                if loop.first == SymbolicSize(None, 1):
                    axes[axis] = self.axis_loops[statement.target.name, axis] = loop
            return self.build_dims_keyword(axes)
        if loop_axes is not None and not statement.target.shape:
            return self.build_dims_keyword(loop_axes)
        shape = [*self.emit_extents(), *map(make_literal, statement.target.shape)]
        return {"shape": make_literal(shape[0] if len(shape) == 1 else tuple(shape))} if shape else {}

    # Definitions

    def emit_deterministic(self, statement: Deterministic, value: CodeValue) -> None:
        array = statement.target.name
        if not self.covers_entire_array(statement) or self.segment_counts[array] > 1:
            self.emit_segment(statement, value)
            return
        value = self.to_tensor(self.broadcast_to_layout(value))
        self.finalize_array(array, value, self.build_shape_keywords(statement) if array in self.user_arrays else {})

    def finalize_array(self, array: str, value: CodeValue, dims: dict[str, Code]) -> None:
        code, label = value.code, self.names.pymc_names[array]
        if array in self.user_arrays:
            # A node that is both deterministic and observed keeps its name for the observed variable.
            label = (
                self.names.label_allocator.allocate_name(f"{label.rstrip('_')}_value")
                if self.is_single_observation(array)
                else label
            )
            code = make_call("pm.Deterministic", make_literal(label), code, **dims)
            self.declared_labels.append(label)
        if code.text != self.names.python_names[array]:
            self.body.add_assignment(self.names.python_names[array], code, has_side_effect=array in self.user_arrays)
        self.arrays[array] = CodeValue(make_name(self.names.python_names[array]), is_integer=value.is_integer)

    def is_single_observation(self, array: str) -> bool:
        """Return whether exactly one statement observes `array` and none of its elements is unobserved."""
        has_unobserved_part = any(
            isinstance(definition, Deterministic | Stochastic) and not _is_observed(definition)
            for definition in self.sizes.definitions[array]
            if definition not in self.constants
        )
        return self.observation_counts[array] == 1 and not has_unobserved_part

    def emit_segment(self, statement: Deterministic | Stochastic, value: CodeValue) -> None:
        self.initialize_array(statement.target.name)
        is_initial_value = value.code.value == 0 and statement.target.name in self.user_arrays
        if not is_initial_value:
            self.assign_segment(statement, value)
        self.complete_segment(statement.target.name)

    def is_integer_array(self, array: str) -> bool:
        """Return whether all unknown elements of `array` are discrete variables and all known ones are integers."""
        unknown_definitions = [
            statement
            for statement in self.sizes.definitions.get(array, ())
            if self.graph.compute_unknown_mask(statement.target).any()
        ]
        is_discrete = unknown_definitions and all(
            isinstance(statement, Stochastic) and statement.distribution.family.is_discrete
            for statement in unknown_definitions
        )
        return bool(is_discrete and (np.nan_to_num(self.graph.arrays[array].known_values) % 1 == 0).all())

    def initialize_array(self, array: str, *, in_loop: bool = False) -> None:
        """Initialize `array`. With `in_loop`, assign it to its variable, as the first iteration requires."""
        if array in self.arrays:
            return
        fill_function = self.choose_fill_function(array)
        if fill_function is None:
            initial_value = self.get_data_tensor(array)
        else:
            shape, is_integer = [axis.length for axis in self.get_array_axes(array)], self.is_integer_array(array)
            if array in self.input_data:
                shape = [make_literal(extent) for extent in self.input_data[array].shape]
            dtype = {"dtype": make_name("int")} if is_integer else {}
            initial_value = CodeValue(
                make_call(fill_function, shape[0] if len(shape) == 1 else tuple(shape), **dtype), is_integer=is_integer
            )
        if fill_function or in_loop:
            initial_value = replace(
                initial_value, code=self.body.add_assignment(self.names.python_names[array], initial_value.code)
            )
        self.arrays[array] = initial_value

    def choose_fill_function(self, array: str) -> str | None:
        """Return the function that creates the known elements of `array`, or None if they must come from `data`."""
        if array not in self.input_data:
            return "pt.zeros"
        known_values = self.input_data[array][~np.isnan(self.input_data[array])]
        if array in self.user_arrays or known_values.min() != known_values.max():
            return None
        return {0: "pt.zeros", 1: "pt.ones"}.get(known_values[0])

    def complete_segment(self, array: str) -> None:
        self.pending_segment_counts[array] -= 1
        if not self.pending_segment_counts[array]:
            dims = self.build_dims_keyword(self.get_array_axes(array)) if array in self.user_arrays else {}
            self.finalize_array(array, self.arrays[array], dims)

    def assign_segment(self, statement: Deterministic | Stochastic, value: CodeValue) -> None:
        array = statement.target.name
        is_integer = self.arrays[array].is_integer
        if is_integer and not value.is_integer and value.kind is not ValueKind.NUMBER:
            value = replace(value, code=value.code.call_method("astype", make_name("int")))
        selection = self.build_access_selection(statement.target)
        rank = len(self.layout.axes)
        core_labels = tuple(range(rank, rank + len(value.shape)))
        target_labels = tuple(sorted(selection.labels))
        code, source_labels = value.code, value.axes + core_labels
        if singleton_labels := [label for label in source_labels if label not in target_labels]:  # axes of length one
            code = build_subscript(code, [0 if label in singleton_labels else FULL_SLICE for label in source_labels])
            source_labels = tuple(label for label in source_labels if label not in singleton_labels)
        ordered_labels = tuple(label for label in selection.labels if label in source_labels)
        code = insert_axes(transpose_axes(code, source_labels, ordered_labels), ordered_labels, selection.labels)
        if self.graph.arrays[array].shape:
            code = build_subscript(self.get_array(array).code, selection.subscripts, keep_subscript=True).call_method(
                "set", code
            )
        self.arrays[array] = CodeValue(
            self.body.add_assignment(self.names.python_names[array], code), is_integer=is_integer
        )

    def allocate_segment_label(self, statement: Stochastic) -> str:
        """Allocate a name such as `mu_1`, `d_k` or `y_missing` for the segment that `statement` defines."""
        array = statement.target.name
        imputes_missing_data = (
            statement.role is Role.GENERATED and array in self.input_data and array in self.user_arrays
        )
        if _is_observed(statement) and self.observation_counts[array] == 1:
            suffix = "observed"
        elif statement.role is Role.GENERATED and any(
            definition.role is Role.LATENT and definition.syntax_node is statement.syntax_node
            for definition in self.graph.get_stochastic(Role.LATENT)
        ):
            suffix = "predicted"
        elif (self.observation_counts[array] and not _is_observed(statement)) or imputes_missing_data:
            suffix = "missing"
        elif statement.syntax_node and array in self.user_arrays:
            index_texts = [index.span.text for index in statement.syntax_node.target.indices if index]
            index_text = " ".join(["x", *index_texts])[:MAX_LABEL_SUFFIX_LENGTH]
            suffix = to_identifier(index_text).removeprefix("x").strip("_") or "part"
        else:
            suffix = "part"
        return self.names.label_allocator.allocate_name(f"{self.names.pymc_names[array].rstrip('_')}_{suffix}")

    def emit_stochastic(self, statement: Stochastic) -> None:
        if not _is_observed(statement):
            self.declare_variable(statement, self.emit_declaration(statement.distribution, self.layout.axes))
            return
        keywords, label = self.build_shape_keywords(statement), self.allocate_observed_label(statement)
        keywords.pop("shape", None)
        self.body.add_side_effect(
            self.emit_random_variable(statement, label, observed=self.emit_observed_values(statement), **keywords)
        )

    def allocate_observed_label(self, statement: Stochastic) -> str:
        array = statement.target.name
        is_entire_node = self.is_single_observation(array)
        return self.names.pymc_names[array] if is_entire_node else self.allocate_segment_label(statement)

    def declare_variable(self, statement: Stochastic, declaration: CallCode) -> tuple[str, Code]:
        """Emit the unobserved `statement` as the unnamed `declaration`. Return its label and its Python variable."""
        array, keywords = statement.target.name, self.build_shape_keywords(statement)
        flat_indices = self.layout.reshape_rows(statement.target.flat_indices)
        is_entire_array = self.covers_entire_array(statement) and self.segment_counts[array] == 1
        if self.previous_statement and (initial_values := self.initial_values.get(self.previous_statement)) is not None:
            initval = self.emit_initial_value(initial_values[flat_indices], statement)
            keywords["initval"] = parse_code(f"({initval}) if {INITVALS_KEYWORD} else None")
        if is_entire_array and self.previous_statement in self.observable_statements:
            keywords = {"observed": make_name("data").call_method("get", array), **keywords}
            self.optional_observations.add(array)
        label = self.names.pymc_names[array] if is_entire_array else self.allocate_segment_label(statement)
        variable = (
            self.names.python_names[array]
            if is_entire_array
            else self.body.name_allocator.allocate_name(to_identifier(label))
        )
        code = self.body.add_assignment(variable, declaration.add_arguments(label, **keywords), has_side_effect=True)
        self.declared_labels.append(label)
        self.free_variables[label] = FlatAccess(array, np.asarray(flat_indices)[None])
        self.initval_labels += [label] * ("initval" in keywords)
        if is_entire_array:
            self.arrays[array] = CodeValue(code, is_integer=statement.distribution.family.is_discrete)
        else:
            self.emit_segment(
                statement,
                CodeValue(
                    code, self.layout.axes, statement.target.shape, is_integer=statement.distribution.family.is_discrete
                ),
            )
        return label, code

    def emit_initial_value(self, values: np.ndarray, statement: Stochastic) -> Code:
        """Emit `values` as a formula if possible. A table is optional, so that the user's own data suffice."""
        is_discrete = statement.distribution.family.is_discrete
        values = np.asarray(values, int if is_discrete else float)
        fill_values = list_fill_values(self.graph, self.input_data, is_discrete)
        fill_code = next((code for value, code in fill_values if (values == value).all()), None)
        if not fill_code and not np.ptp(values):
            fill_code = make_literal(values.flat[0].item())
        if fill_code and not values.ndim:
            return fill_code
        if fill_code:
            extents = [*self.emit_extents(), *map(make_literal, statement.target.shape)]
            is_symbolic = self.has_counter_arrays() and any(
                self.tensor_counters & code.names for code in self.emit_extents()
            )
            return make_call(
                "pt.full" if is_symbolic else "np.full", extents[0] if len(extents) == 1 else tuple(extents), fill_code
            )
        key = self.table_names.allocate_name(to_identifier(f"{statement.target.name} start"))
        self.tables[key] = values
        if is_discrete:  # `build_model` converts all data to float
            return parse_code(f"data[{key!r}].astype(int) if {key!r} in data else None")
        return make_name("data").call_method("get", key)

    def emit_observed_values(self, statement: Stochastic) -> Code:
        array, target = statement.target.name, statement.target
        if array in self.input_data and not np.isnan(self.input_data[array].ravel()[target.flat_indices]).any():
            source = self.get_data_tensor(array)
        elif array in self.arrays and self.is_single_observation(array):
            source = self.arrays[array]
        else:
            return self.store_table(
                self.graph.arrays[array].known_values.ravel()[self.layout.reshape_rows(target.flat_indices)], "values"
            )
        return align_axes(
            self.broadcast_to_layout(self.apply_selection(source, self.build_access_selection(target), target.shape)),
            self.layout.axes,
        )

    def emit_declaration(self, distribution: DistributionCall, axes: AxisLabels) -> CallCode:
        declaration = super().emit_declaration(distribution, axes)
        if "n" in declaration.keywords:
            return declaration.add_arguments(**self.build_trial_count_keyword(distribution, axes))
        return declaration

    def emit_base_distribution(self, distribution: DistributionCall, axes: AxisLabels) -> CallCode | None:
        """Emit `distribution` without its bounds, such as `pm.Normal.dist(...)`, or return None if PyMC lacks it."""
        declaration = self.emit_declaration(replace(distribution, lower=None, upper=None), axes)
        if not declaration.is_pymc_call:
            return None
        return declaration.callee.call_method("dist", *declaration.args, **declaration.keywords)

    def build_trial_count_keyword(self, distribution: DistributionCall, axes: AxisLabels) -> dict[str, Code]:
        """Return the `n` keyword of a binomial or multinomial `distribution`, cast to integers."""
        if not distribution.family.has_trial_count:
            return {}
        return {
            "n": align_axes(
                self.cast_to_integer(distribution.args[1], self.emit_expression(distribution.args[1])), axes
            )
        }

    def emit_potential(self, statement: Potential, value: CodeValue) -> None:
        self.add_potential(statement.name, self.to_tensor(self.broadcast_to_layout(value)).code)

    def add_potential(self, name: str, code: Code, comment: str = "") -> None:
        self.has_potentials = True
        label = self.names.label_allocator.allocate_name(name.rstrip("_"))
        if comment:
            self.body.add_comment(f"({comment})")
        self.body.add_side_effect(make_call("pm.Potential", label, code))


def _is_observed(statement: Statement) -> bool:
    return isinstance(statement, Stochastic) and statement.role is Role.OBSERVED
