"""The functions derived from each distribution: its density, cdf and quantile."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from bugs2pymc.library.code import Code, make_call
from bugs2pymc.library.distribution import Distribution
from bugs2pymc.library.entry import Function


def make_derived_name(prefix: str, distribution_name: str) -> str:
    """Return the BUGS name of a derived function: `qnorm` for the `prefix` "q" and `dnorm`."""
    return prefix + distribution_name.removeprefix("d")


def derive_functions(dist: Distribution) -> Iterator[Function]:
    if dist.is_internal or dist.observable_function or dist.is_flat or dist.is_potential:
        return
    stem = make_derived_name("", dist.name)
    if stem == dist.name:  # BUGS derives functions only from names that start with "d"
        return
    input_signature = dist.signature.partition("->")[0]

    def build_entry(
        name: str, description: str, compute: Callable[..., Any], code: Callable[..., Code], **fields: Any
    ) -> Function:
        def compute_if_valid(x: np.ndarray, *params: np.ndarray) -> np.ndarray:
            is_missing = np.isnan(x).any(axis=tuple(range(-len(dist.out_dims), 0)))
            return np.where(dist.has_valid_params(*params) & ~is_missing, compute(x, *params), np.nan)

        return Function(
            name=name,
            description=f"{description} of {dist.name}" + (f" ({dist.description})" if dist.dialect else ""),
            arg_names=("x", *(param.name for param in dist.params)),
            signature=f"({','.join(dist.out_dims)}),{input_signature}->()",
            dialect=dist.dialect,
            source_distribution=dist.name,
            numpy_function=compute_if_valid,
            emitter=code,
            **fields,
        )

    def emit_logp(x: Code, *args: Code) -> Code:
        return dist.emit_log_density(x, args)

    build_density_entry = partial(
        build_entry,
        compute=lambda *args: np.exp(dist.log_density(*args)),
        code=lambda *args: make_call("pt.exp", emit_logp(*args)),
    )
    yield build_entry(f"logdensity.{stem}", "log density", dist.log_density, emit_logp)
    yield build_entry(
        f"dev.{stem}", "deviance", lambda *args: -2 * dist.log_density(*args), lambda *args: -2 * emit_logp(*args)
    )
    yield build_density_entry(f"pdf.{stem}", "density", aliases=(dist.name,) if dist.is_elementwise else ())
    if not dist.has_cdf:
        return
    yield build_entry(
        f"cdf.{stem}",
        "cdf",
        lambda x, *params: np.exp(dist.compute_log_mass(-np.inf, x, *params)),
        lambda x, *args: make_call("pt.exp", dist.emit_log_mass(None, x, args)),
        aliases=(f"p{stem}",) if dist.is_elementwise else (),
        is_discontinuous=dist.is_discrete,
        is_smooth_after_first_arg=True,
    )
    if dist.is_elementwise:
        integrality = "always" if dist.is_discrete else "never"
        yield build_entry(
            f"q{stem}",
            "quantile",
            dist.quantile,
            lambda q, *args: dist.emit_quantile(q, args),
            is_discontinuous=dist.is_discrete,
            integrality=integrality,
        )
