"""Helpers that draw valid parameters from an entry's domains and execute generated code without compilation."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from hypothesis import settings
from hypothesis import strategies as st
from pymc.logprob.utils import local_check_parameter_to_ninf_switch
from pytensor.graph.rewriting.basic import in2out

from bugs2pymc.library import build_runtime_source, domains
from bugs2pymc.library.code import make_name
from bugs2pymc.library.registry import DISTRIBUTIONS

CORE_AXIS_LENGTH = 3
FAST_SETTINGS = settings(max_examples=6, derandomize=True, deadline=None, database=None)
RNG_STRATEGY = st.integers(0, 2**32).map(np.random.default_rng)
OBSERVED_FUNCTIONS = {"dinterval", "dround", "dsum"}

PUBLIC_DISTRIBUTIONS = [d for d in DISTRIBUTIONS.list_entries() if not d.is_internal and not d.preprocessor]
SCALAR_DISTRIBUTIONS = [
    d for d in PUBLIC_DISTRIBUTIONS if d.is_proper and not d.out_dims and d.name not in OBSERVED_FUNCTIONS
]
MULTIVARIATE_DISTRIBUTIONS = [d for d in PUBLIC_DISTRIBUTIONS if d.is_proper and d.out_dims]


def format_test_id(entry):
    return f"{entry.name}-{entry.arity}" + (f"-{entry.dialect}" if entry.dialect else "")


def _draw_from_domain(domain, shape, rng):
    if domain is domains.POSITIVE_DEFINITE:
        factor = rng.normal(size=shape)
        return factor @ factor.mT + np.eye(CORE_AXIS_LENGTH)
    if domain is domains.RATE_MATRIX:
        rates = rng.exponential(size=shape)
        return rates - rates.sum(-1, keepdims=True) * np.eye(CORE_AXIS_LENGTH)
    if domain is domains.INCREASING:
        return np.sort(rng.normal(size=shape))
    if domain in (domains.COUNT, domains.INTEGER):
        return rng.integers(0, 14, shape).astype(float)
    if domain in (domains.PROBABILITY, domains.POSITIVE_PROBABILITY):
        return rng.uniform(0.02, 0.98, shape)
    if domain.description == domains.REAL.description:
        return rng.normal(size=shape)
    return np.exp(rng.uniform(-1, 2.5, shape)) + (domain.bounds[0] or 0)


def draw_valid_params(dist, rng, count):
    """Draw `count` valid parameter sets, stacked along a leading axis."""
    candidate_count = 300 * count if dist.constraints or dist.name.startswith("spatial") else count
    params = [
        _draw_from_domain(param.domain, (candidate_count, *(CORE_AXIS_LENGTH for _ in dims)), rng)
        for param, dims in zip(dist.params, dist.arg_dims, strict=True)
    ]
    valid_indices = np.flatnonzero(dist.has_valid_params(*params))[:count]
    assert len(valid_indices) == count
    return [param[valid_indices] for param in params]


def make_argument_names(count):
    return [make_name(f"arg{k}") for k in range(count)]


def execute_code(code, *args, **extra_bindings):
    """Evaluate `code` in the namespace of a generated file, with `args` bound to `arg0`, `arg1` and so on."""
    namespace = {"np": np, "pm": pm, "pt": pt}
    exec(build_runtime_source(code.dependencies), namespace)
    tensors = {f"arg{k}": pytensor.shared(np.asarray(a, dtype=float), shape=np.shape(a)) for k, a in enumerate(args)}
    return eval(code.text, namespace | tensors | extra_bindings)


def compile_graph(outputs, inputs=()):
    """Compile `outputs` to Python without optimization. As in PyMC, a failed parameter check gives -inf."""
    mode = pytensor.compile.Mode(linker="py", optimizer=None)
    graph = pytensor.graph.FunctionGraph(outputs=[pt.as_tensor(output) for output in outputs], copy_inputs=False)
    in2out(local_check_parameter_to_ninf_switch).rewrite(graph)
    return np.errstate(all="ignore")(
        pytensor.function(list(inputs), graph.outputs, mode=mode, on_unused_input="ignore")
    )


def evaluate_graph(outputs, point=None):
    point = point or {}
    return compile_graph(outputs, point)(*point.values())


def emit_variable(dist, name, *args, **keywords):
    return dist.emit_declaration(*args).add_arguments(name, **keywords)
