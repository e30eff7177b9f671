"""Compiles a `pm.Model`, or generated source that builds one, to a `Program`."""

import gc
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from bugs2pymc.native import algebra, cost, derivatives, emit, ir, jit, relaxation, summation
from bugs2pymc.native.program import EntryPoint, Program, compute_fingerprint, format_entry_symbol


@contextmanager
def _configure_compilation() -> Iterator[None]:
    """Compute in double precision, never call a C compiler, and pause GC (there is little garbage)."""
    gc_was_enabled = gc.isenabled()
    gc.disable()
    try:
        import pytensor

        # By default PyTensor would compute with a literal such as 3.0 in single precision.
        with pytensor.config.change_flags(cxx="", cast_policy="numpy+floatX", floatX="float64", traceback__limit=0):
            yield
    finally:
        if gc_was_enabled:
            gc.enable()


class _ReadTrackingData(dict[str, np.ndarray]):
    """A data mapping that records which keys were read."""

    def __init__(self, data: Mapping[str, np.ndarray]) -> None:
        super().__init__(data)
        self.accessed_names: set[str] = set()

    def __getitem__(self, name: str) -> np.ndarray:
        self.accessed_names.add(name)
        return super().__getitem__(name)


def compile_source(source: str, *arguments: Any) -> Program:
    """Compile the model that `build_model(data)` in `source` returns. `arguments` are those of `compile_program`."""

    def build_model(data: Mapping[str, np.ndarray]) -> Any:
        namespace: dict[str, Any] = {"__name__": "generated"}
        exec(compile(source, "<generated model>", "exec"), namespace)
        return namespace["build_model"](data)

    return compile_program(build_model, *arguments)


def compile_program(
    build_model: Callable[[Mapping[str, np.ndarray]], Any],
    data: Mapping[str, np.ndarray],
    structure: Collection[str],
    outputs: Sequence[str],
    entry_points: Sequence[EntryPoint],
) -> Program:
    with ir.open_graph(), _configure_compilation():
        from bugs2pymc.native.lowering.model import lower_model

        tracked_data = _ReadTrackingData(data)
        entry_outputs = [name for entry_point in entry_points for name in entry_point.outputs]
        pymc_model = build_model(tracked_data)
        with relaxation.use_reading(is_exact=True) as reading:
            model = lower_model(pymc_model, data, structure, outputs, entry_outputs)
        specialized_names = (model.specialized_names | (tracked_data.accessed_names - model.runtime_data_names)) - set(
            structure
        )

        total, is_valid = summation.build_log_density(model.terms, model.checks)
        inputs = list(model.inputs.values())
        if reading.offsets:
            assert not entry_points, "a conditional density would omit the density of the offsets"
            with relaxation.use_reading(is_exact=False):
                surrogate = lower_model(pymc_model, data, structure, (), ())
            density_outputs = relaxation.build_density_outputs(
                (total, is_valid),
                summation.build_log_density(surrogate.terms, surrogate.checks),
                reading.offsets,
                inputs,
            )
        else:
            density_outputs = [*derivatives.build_gradient(total, inputs), algebra.where(is_valid, total, -math.inf)]
        unit = emit.CompilationUnit()
        emit.emit_entry_points(
            unit, sum(x.size for x in inputs), density_outputs, list(model.expanded_outputs.values())
        )
        for entry_index, entry_point in enumerate(entry_points):
            results = [model.entry_outputs[name] for name in entry_point.outputs]
            if conditional_inputs := [model.inputs[name] for name in entry_point.conditional_variables]:
                results.append(summation.build_conditional_log_density(model.terms, model.checks, conditional_inputs))
            emit.emit_extra_entry_point(unit, format_entry_symbol(entry_index), results)
        return Program(
            code=jit.compile_module(unit.module),
            imports=sorted(unit.module.imports),
            workspace_size=unit.workspace.end,
            tables_size=unit.tables.arena.end,
            tables=[
                (offset, kind, padding_address) for (_, kind, padding_address), offset in unit.tables.offsets.items()
            ],
            table_graph=ir.serialize_graph([node for node, _, _ in unit.tables.offsets]),
            unconstrain_graph=ir.serialize_graph(model.position_segments),
            free_variables=[(name, x.size, x.dependence != ir.DIFFERENTIABLE) for name, x in model.inputs.items()],
            expanded_variables=[(name, node.size) for name, node in model.expanded_outputs.items()],
            specialized_data={name: compute_fingerprint(data[name]) for name in specialized_names},
            interpreted=sorted(model.interpreted_ops),
            gradient_cost=cost.estimate_cost(density_outputs),
            callbacks=unit.callbacks,
        )
