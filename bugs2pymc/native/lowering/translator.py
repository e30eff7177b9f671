"""Traverses a PyTensor graph and applies each operation's lowering rule, or else calls back into PyTensor."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import singledispatch
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.op import Op
from pytensor.tensor.exceptions import ShapeError

from bugs2pymc.errors import make_error
from bugs2pymc.native import ir, tensor
from bugs2pymc.native.ir import Node
from bugs2pymc.native.layout import squeeze_shape
from bugs2pymc.native.lowering.spd_algebra import SpdAlgebra
from bugs2pymc.native.tensor import Tensor

type Scope = dict[Variable, Any]  # tensors, or None for a non-array such as a random generator


class UnsupportedOpError(Exception):
    """Raised by a lowering rule that does not support this use of its operation."""


@dataclass
class Translator:
    data: Mapping[str, np.ndarray]
    data_names: Mapping[Variable, str]  # the data key of each shared variable whose value may change
    check_parameters: bool = True
    checks: list[Node] = field(default_factory=list)  # where any element is false, the density is zero
    specialized_names: set[str] = field(default_factory=set)  # data whose values are compiled into the code
    interpreted_ops: set[str] = field(default_factory=set)
    data_inputs: set[Node] = field(default_factory=set)  # the inputs of the current loop body that are data
    spd_algebra: SpdAlgebra = field(default_factory=SpdAlgebra)

    def lower_variables(self, outputs: Sequence[Variable], scope: Scope) -> list[Tensor]:
        worklist = list(outputs)
        while worklist:
            variable = worklist[-1]
            if variable in scope:
                worklist.pop()
            elif variable.owner is None:
                scope[variable] = self._lower_leaf(variable)
            elif missing_inputs := [x for x in variable.owner.inputs if x not in scope]:
                worklist += missing_inputs
            else:
                apply_node = variable.owner
                for output, result in zip(
                    apply_node.outputs, self.lower_node(apply_node, [scope[x] for x in apply_node.inputs]), strict=True
                ):
                    scope.setdefault(output, result)
        return [scope[variable] for variable in outputs]

    def lower_node(self, apply_node: Apply, args: Sequence[Any]) -> Sequence[Any]:
        try:
            results = lower_op(apply_node.op, self, apply_node, *args)
        except UnsupportedOpError:
            return self._interpret_node(apply_node, args)
        return [results] if isinstance(results, Tensor) else results

    def inline_graph(
        self, inputs: Sequence[Variable], outputs: Sequence[Variable], args: Sequence[Any]
    ) -> list[Tensor]:
        return self.lower_variables(outputs, dict(zip(inputs, args, strict=True)))

    def _lower_leaf(self, variable: Variable) -> Tensor | None:
        if not hasattr(variable.type, "dtype"):
            return None
        if isinstance(variable, Constant):
            return tensor.make_constant(variable.data)
        if not isinstance(variable, SharedVariable):
            raise ValueError(f"the model depends on {variable}, which has no value")
        value = np.asarray(variable.get_value(borrow=True))
        if not value.size or variable not in self.data_names:
            return tensor.make_constant(value)
        is_finite = bool(np.isfinite(value).all())
        return Tensor(
            ir.make_leaf("data", squeeze_shape(value.shape), self.data_names[variable], ir.DATA, is_finite), value.shape
        )

    def evaluate_static(self, x: Tensor) -> np.ndarray:
        """Return the compile-time value of `x`, such as a length. Add the data it depends on to `specialized_names`."""
        if x.node.dependence > ir.DATA:
            raise UnsupportedOpError
        if x.node.dependence == ir.CONSTANT:
            return ir.get_constant_value(x.node).reshape(x.shape)
        self.specialized_names.update(node.attr for node in ir.find_ancestors([x.node]) if node.op == "data")
        return ir.serialize_graph([x.node]).evaluate_results(self.data)[0].reshape(x.shape)

    def is_data(self, node: Node) -> bool:
        if node.dependence <= ir.DATA or not self.data_inputs:
            return node.dependence <= ir.DATA
        return all(leaf in self.data_inputs for leaf in ir.find_ancestors([node]) if leaf.op == "input")

    def evaluate_integers(self, x: Tensor) -> Any:
        return self.evaluate_static(x).astype(int).tolist()

    def _interpret_node(self, apply_node: Apply, args: Sequence[Any]) -> list[Tensor]:
        tensors = [arg for arg in args if arg is not None]
        shapes = [arg and arg.shape for arg in args]
        if all(x.node.dependence <= ir.DATA for x in tensors):
            return [
                tensor.make_constant(value)
                for value in _perform_op(apply_node, shapes, [self.evaluate_static(x) for x in tensors])
            ]

        self.interpreted_ops.add(str(apply_node.op))
        try:
            result_shapes = self.infer_shapes(apply_node, args, range(len(apply_node.outputs)))
        except (UnsupportedOpError, NotImplementedError, ShapeError, AttributeError):
            raise make_error(
                "unsupported",
                f"the model needs an array whose length depends on an unknown (in the operation {apply_node.op})",
                help="give that quantity as data, or write the model so that its arrays have fixed lengths",
            ) from None
        boundaries = np.cumsum([0, *(int(np.prod(shape)) for shape in result_shapes)])

        def run_op(*flat_values: np.ndarray) -> np.ndarray:
            try:
                return np.concatenate([np.ravel(result) for result in _perform_op(apply_node, shapes, flat_values)])
            except Exception:  # any failure of the operation means zero density at this position
                return np.full(boundaries[-1], np.nan)

        flat_values = tensor.apply_routine("callback", tensors, (int(boundaries[-1]),), run_op)
        return [
            flat_values[start:stop].reshape(*shape)
            for start, stop, shape in zip(boundaries, boundaries[1:], result_shapes, strict=False)
        ]

    def infer_shapes(
        self, apply_node: Apply, args: Sequence[Any], output_indices: Sequence[int]
    ) -> list[tuple[int, ...]]:
        """Return the shapes of the outputs at `output_indices` without computing their values."""
        static_shapes = [apply_node.outputs[k].type.shape for k in output_indices]
        if not any(None in shape for shape in static_shapes):
            return static_shapes
        input_shapes = [arg and tuple(pt.constant(n, dtype="int64") for n in arg.shape) for arg in args]
        inferred_shapes = apply_node.op.infer_shape(apply_node, input_shapes)
        scope = dict(zip(apply_node.inputs, args, strict=True))
        lengths = [self.lower_variables([pt.as_tensor(n) for n in inferred_shapes[k]], scope) for k in output_indices]
        return [tuple(map(self.evaluate_integers, shape)) for shape in lengths]


def _perform_op(apply_node: Apply, shapes: Sequence[Any], values: Sequence[np.ndarray]) -> list[np.ndarray]:
    value_iterator = iter(values)
    inputs = [
        getattr(variable, "data", None)
        if shape is None
        else np.array(next(value_iterator), variable.type.dtype).reshape(shape)
        for variable, shape in zip(apply_node.inputs, shapes, strict=True)
    ]
    storage: list[list[Any]] = [[None] for _ in apply_node.outputs]
    apply_node.op.perform(apply_node, inputs, storage)
    return [np.asarray(cell[0], dtype=float) for cell in storage]


@singledispatch
def lower_op(op: Op, translator: Translator, apply_node: Apply, *args: Any) -> Any:
    """Return the tensor, or the list of tensors, that `op` outputs."""
    raise UnsupportedOpError


def register_rule(*ops: type) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register_function(function: Callable[..., Any]) -> Callable[..., Any]:
        for op in ops:
            lower_op.register(op, function)
        return function

    return register_function
