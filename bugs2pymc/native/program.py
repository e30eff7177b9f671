"""A compiled model as serializable data: the cache entry, and all that is needed to run the model."""

import hashlib
import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

import numpy as np

from bugs2pymc.native import jit
from bugs2pymc.native.evaluate import SerializedGraph
from bugs2pymc.native.memory import TableDescriptor

GRAPH_FIELDS = ("table_graph", "unconstrain_graph")
IS_EXACT_KEY = "<is exact>"  # the data entry that selects the reading of a model with dequantized counts


def compute_fingerprint(value: Any) -> str:
    return hashlib.sha256(np.ascontiguousarray(value, dtype=float).data).hexdigest()


@dataclass(frozen=True)
class EntryPoint:
    """An extra C function `void(double* x, double* out, void* user_data)`, which computes only what it returns.

    It writes the flat values of the deterministics `outputs` to `out`. If there are `conditional_variables`, it appends
    their conditional log density up to a constant: the sum of the terms and Jacobians that depend on them.
    """

    outputs: tuple[str, ...] = ()
    conditional_variables: tuple[str, ...] = ()


def format_entry_symbol(entry_index: int) -> str:
    return f"entry_point_{entry_index}"


@dataclass(frozen=True, eq=False)
class Program:
    code: bytes
    imports: Sequence[str]
    workspace_size: int
    tables_size: int
    tables: Sequence[TableDescriptor]
    table_graph: SerializedGraph  # from the data to the tables' values
    unconstrain_graph: SerializedGraph  # from the concatenated values of the free variables to the position
    free_variables: Sequence[tuple[str, int, bool]]  # name, length in the position, and whether it is discrete
    expanded_variables: Sequence[tuple[str, int]]  # name and length: the free variables, then the outputs
    specialized_data: Mapping[str, str]  # fingerprints of the data whose values are built into the code
    interpreted: Sequence[str]  # operations that call back into PyTensor; a program with any is not stored on disk
    gradient_cost: float  # in nominal nanoseconds
    callbacks: Sequence[Any] = field(default=(), repr=False)

    @cached_property
    def library(self) -> jit.Library:
        return jit.Library(self.code, self.imports)

    @cached_property
    def has_surrogate(self) -> bool:
        return any(op == "data" and attr == IS_EXACT_KEY for op, _, _, attr in self.table_graph.instructions)

    def matches_data(self, data: Mapping[str, np.ndarray]) -> bool:
        return all(compute_fingerprint(data[name]) == expected for name, expected in self.specialized_data.items())

    def to_bytes(self) -> bytes:
        header = {item.name: getattr(self, item.name) for item in fields(self) if item.name != "code"}
        graphs: dict[str, SerializedGraph] = {name: header[name] for name in GRAPH_FIELDS}
        constants = {name: graph.constants for name, graph in graphs.items()}
        header |= {name: (graph.instructions, graph.result_indices) for name, graph in graphs.items()}
        stream = io.BytesIO()
        arrays: list[Any] = [json.dumps(header).encode(), self.code, *constants.values()]
        for array in arrays:
            np.save(stream, np.frombuffer(array, np.uint8) if isinstance(array, bytes) else array)
        return stream.getvalue()

    @staticmethod
    def from_bytes(content: bytes) -> "Program":
        stream = io.BytesIO(content)
        header, code = json.loads(np.load(stream).tobytes()), np.load(stream).tobytes()
        for name in GRAPH_FIELDS:
            instructions, result_indices = header[name]
            header[name] = SerializedGraph(instructions, result_indices, np.load(stream))
        return Program(code=code, **header)
