"""The functions of a graph with relaxed counts. NumPy evaluates their exact reading: see `runtime/relaxation.py`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bugs2pymc.library.discrete import DBIN, DNEGBIN, DPOIS
from bugs2pymc.library.entry import Function, make_scalar_signature
from bugs2pymc.library.formulas import make_call_emitter


def _build_entry(runtime_name: str, arity: int, numpy_function: Callable[..., Any]) -> Function:
    return Function(
        name=runtime_name,
        signature=make_scalar_signature(arity),
        numpy_function=numpy_function,
        emitter=make_call_emitter(runtime_name),
        is_internal=True,
    )


SELECT_EXACT = _build_entry("select_exact", 2, lambda exact, surrogate: np.broadcast_arrays(exact, surrogate)[0])
DEQUANTIZE = _build_entry("dequantize", 1, lambda x: np.floor(x + 0.5))
RELAXED_ROUND = _build_entry("relaxed_round", 1, DEQUANTIZE.numpy_function)
KEEP_POSITIVE = _build_entry("keep_positive", 1, lambda count: count)
# For each family of counts, its log density as a function of the value and the parameters.
RELAXED_DENSITIES = {
    family: _build_entry(f"relaxed_{family.formulas.logp}", 1 + family.arity, family.log_density)
    for family in (DPOIS, DBIN, DNEGBIN)
}
