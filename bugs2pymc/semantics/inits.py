"""Validation of initial values against the graph."""

from collections.abc import Mapping

import numpy as np

from bugs2pymc.errors import Span, make_error, suggest_name
from bugs2pymc.ir.graph import Graph, Role
from bugs2pymc.semantics.symbol_table import describe_shape


def check_inits(
    inits: Mapping[str, np.ndarray], spans: Mapping[str, Span], graph: Graph, notes: list[str], is_lenient: bool
) -> dict[str, np.ndarray]:
    """Return one chain's `inits` in the shapes of their arrays, with NaN where a value is absent or not needed.

    If `is_lenient`, a value for a node that is computed or observed adds to `notes` and is not an error.
    """
    validated_inits = {}
    for name, initial_value in inits.items():
        if name not in graph.arrays:
            help_text = suggest_name(name, graph.definitions)
            notes.append(
                f"the initial value for {name} is ignored: the model has no such node"
                + f" ({help_text})" * bool(help_text)
            )
            continue
        array = graph.arrays[name]
        if initial_value.squeeze().shape != array.known_values.squeeze().shape:
            raise make_error(
                "bad-initial-value",
                f"the initial value of {name} is {describe_shape(initial_value.shape)}, "
                f"but {name} is {describe_shape(array.shape)}",
                spans.get(name),
                help="give a value for every element, with NA for those that are observed or computed",
            )
        value = initial_value.ravel().copy()
        free_mask = np.zeros(array.size, bool)
        for statement in graph.get_stochastic(Role.LATENT, Role.GENERATED):
            if statement.target.name == name:
                free_mask[statement.target.flat_indices] = True
        free_mask &= np.isnan(array.known_values.ravel())
        # An initial value that equals the element's known value is accepted.
        conflict_mask = ~np.isnan(value) & ~free_mask & (value != array.known_values.ravel())
        if conflict_mask.any():
            flat_index = int(np.argmax(conflict_mask))
            element, is_known = array.format_element(flat_index), not np.isnan(array.known_values.ravel()[flat_index])
            reason = "is fixed by the data or a constant" if is_known else "is not a node defined with ~"
            if not is_lenient:
                raise make_error(
                    "bad-initial-value",
                    f"{element} is given an initial value, but it {reason}",
                    spans.get(name),
                    help="only unobserved nodes with a distribution take initial values: remove this one, or write NA",
                )
            notes.append(f"the initial value for {element} is ignored: it {reason}")
        validated_inits[name] = np.where(free_mask, value, np.nan).reshape(array.shape)
    return validated_inits
