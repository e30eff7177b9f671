"""Lowers a `pm.Model` to IR from PyMC's log density, transform and Jacobian of each variable, in a shared scope.

`Model.logp` gives the same sum, but it copies the entire graph for each variable, which takes longer than the rest
of the compilation.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.logprob.abstract import MeasurableOp, _logprob
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.basic import MvNormalRV
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.type_other import NoneConst

from bugs2pymc.native import ir, tensor
from bugs2pymc.native.ir import Node
from bugs2pymc.native.layout import Shape, squeeze_shape
from bugs2pymc.native.lowering import elementwise, indexing, linalg, scan  # noqa: F401  (they register their rules)
from bugs2pymc.native.lowering.translator import Scope, Translator, register_rule
from bugs2pymc.native.tensor import Tensor


@dataclass(frozen=True)
class LoweredModel:
    inputs: dict[str, Node]  # each free variable's segment of the position
    terms: list[Node]  # the log density is the sum of all their elements
    checks: list[Node]
    expanded_outputs: dict[str, Node]  # flat values of the free variables and the outputs
    entry_outputs: dict[str, Node]  # flat values of the deterministics that extra entry points return
    position_segments: list[Node]  # the unconstrained segments, as functions of the free variables' values
    runtime_data_names: set[str]
    specialized_names: set[str]
    interpreted_ops: set[str]


@register_rule(RandomVariable, SymbolicRandomVariable)
def _lower_unvalued_rv(op: Any, translator: Translator, node: Apply, *args: Any) -> list[Tensor | None]:
    """Lower a random variable that has no value to NaN of its shape: only the shape may be used."""
    results: list[Tensor | None] = [None] * len(node.outputs)
    for output_index, output in enumerate(node.outputs):
        if hasattr(output.type, "dtype"):
            has_size_param = isinstance(op, RandomVariable) or op.extended_signature
            size = op.size_param(node) if has_size_param and op.ndim_supp == 0 else None
            size_tensor = args[node.inputs.index(size)] if size is not None else None
            shape = (
                tuple(translator.evaluate_integers(size_tensor))
                if size_tensor
                else translator.infer_shapes(node, args, [output_index])[0]
            )
            results[output_index] = tensor.make_constant(math.nan).broadcast_to(shape)
    return results


def _make_input(shape: Shape, offset: int, dependence: int) -> tuple[Node, Tensor]:
    size = math.prod(shape)
    flat_node = (
        ir.make_leaf("input", squeeze_shape((size,)), offset, dependence) if size else ir.make_constant(np.zeros(0))
    )
    return flat_node, tensor.from_flat(flat_node, shape)


class _FormulaTranslator:
    """Lowers PyMC's formulas for a variable. Univariate `RandomVariable` graphs are built once per op and type."""

    def __init__(self, translator: Translator, model: pm.Model) -> None:
        self.translator, self.model = translator, model
        self.templates: dict[Any, tuple[list[Variable], Variable]] = {}

    def lower_formula(self, formula_name: str, rv: Variable, value: Tensor, scope: Scope) -> Tensor:
        """Lower `formula_name` at `value`: `logp`, or the transform's `forward`, `backward` or `log_jac_det`."""
        op, params = rv.owner.op, rv.owner.inputs
        transform = None if formula_name == "logp" else self.model.rvs_to_transforms[rv]
        value_type = self.model.rvs_to_values[rv].type if formula_name in ("backward", "log_jac_det") else rv.type

        def build_formula(x: Variable, *inputs: Variable) -> Variable:
            return getattr(transform, formula_name)(x, *inputs) if transform else _logprob(op, (x,), *inputs)

        if formula_name == "logp" and type(op) is MvNormalRV:
            mean, covariance = self.translator.lower_variables(params[2:], scope)
            return linalg.lower_normal_log_density(self.translator, value, mean, covariance)
        if not (isinstance(op, RandomVariable) and op.ndim_supp == 0):
            placeholder = value_type()
            scope[placeholder] = value
            # PyMC rewrites and so copies the graph of a component distribution, which would detach it from `scope`.
            has_component = any(
                param.owner and isinstance(param.owner.op, MeasurableOp) and param not in self.model.basic_RVs
                for param in params
            )
            inputs = self._detach_parents(rv, scope).owner.inputs if has_component and not transform else params
            try:
                formula = build_formula(placeholder, *inputs)
            except NotImplementedError:
                formula = pm.logp(self._detach_parents(rv, scope), placeholder)
            return self.translator.lower_variables([formula], scope)[0]
        # `params[:2]` are the generator and the size. The value has the full shape, so neither is needed.
        types = [value_type, *(param.type for param in params[2:])]
        key = (formula_name, type(op), transform, *((t.dtype, t.broadcastable) for t in types))
        if key not in self.templates:
            x, *symbols = inputs = [t.clone(shape=[1 if n == 1 else None for n in t.shape])() for t in types]
            self.templates[key] = inputs, build_formula(x, params[0], NoneConst, *symbols)
        inputs, output = self.templates[key]
        return self.translator.inline_graph(
            inputs, [output], [value, *self.translator.lower_variables(params[2:], scope)]
        )[0]

    def _detach_parents(self, rv: Variable, scope: Scope) -> Variable:
        """Return `rv` with placeholders for the model's other RVs, as PyMC's graph rewriting requires."""
        other_rvs = set(self.model.basic_RVs) - {rv}
        placeholders = {parent: parent.type() for parent in ancestors([rv], blockers=other_rvs) if parent in other_rvs}
        scope.update({placeholder: scope[parent] for parent, placeholder in placeholders.items()})
        return graph_replace(rv, placeholders) if placeholders else rv


def lower_model(
    model: pm.Model,
    data: Mapping[str, np.ndarray],
    structure: Collection[str],
    outputs: Sequence[str],
    entry_outputs: Sequence[str],
) -> LoweredModel:
    runtime_data = {
        variable: name
        for name, variable in model.named_vars.items()
        if name in data and name not in structure and variable in model.data_vars
        if np.array_equal(variable.get_value(borrow=True), data[name], equal_nan=True)
    }
    translator = Translator(data, runtime_data, model.check_bounds)
    formulas = _FormulaTranslator(translator, model)
    observations = translator.lower_variables([model.rvs_to_values[rv] for rv in model.observed_RVs], {})

    # The first pass maps values to the position, which also determines every shape.
    scope: Scope = dict(zip(model.observed_RVs, observations, strict=True))
    position_segments, offset = [], 0
    for rv in model.free_RVs:
        shape = translator.lower_variables([rv], scope)[0].shape
        flat_node, scope[rv] = _make_input(shape, offset, ir.DIFFERENTIABLE)
        offset += flat_node.size
        position_segments.append(
            formulas.lower_formula("forward", rv, scope[rv], scope) if model.rvs_to_transforms[rv] else scope[rv]
        )

    translator.checks.clear()
    scope = dict(zip(model.observed_RVs, observations, strict=True))
    inputs, terms, offset = {}, [], 0
    for rv, segment in zip(model.free_RVs, position_segments, strict=True):
        inputs[rv.name], value = _make_input(
            segment.shape, offset, ir.DIFFERENTIABLE if rv.dtype.startswith("float") else ir.PIECEWISE_CONSTANT
        )
        offset += value.size
        if model.rvs_to_transforms[rv]:
            terms.append(formulas.lower_formula("log_jac_det", rv, value, scope))
            value = formulas.lower_formula("backward", rv, value, scope)
        scope[rv] = value
    terms += [formulas.lower_formula("logp", rv, scope[rv], scope) for rv in model.basic_RVs]
    terms += translator.lower_variables(model.potentials, scope)
    checks = list(translator.checks)

    def lower_named_variables(names: Sequence[str]) -> dict[str, Node]:
        values = translator.lower_variables([model[name] for name in names], scope)
        return {name: value.flat for name, value in zip(names, values, strict=True)}

    return LoweredModel(
        inputs=inputs,
        terms=[term.node for term in terms],
        checks=checks,
        expanded_outputs=lower_named_variables([*inputs, *outputs]),
        entry_outputs=lower_named_variables(entry_outputs),
        position_segments=[segment.flat for segment in position_segments],
        runtime_data_names=set(runtime_data.values()),
        specialized_names=translator.specialized_names,
        interpreted_ops=translator.interpreted_ops,
    )
