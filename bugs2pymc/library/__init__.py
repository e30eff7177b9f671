"""Built-in distributions and functions: one entry each, read by the checks, code generator, docs and tests."""

from bugs2pymc.library.code import Code
from bugs2pymc.library.derived import make_derived_name
from bugs2pymc.library.distribution import Distribution
from bugs2pymc.library.domains import Domain, Param, Support
from bugs2pymc.library.entry import Function
from bugs2pymc.library.formulas import build_runtime_source, get_runtime_names
from bugs2pymc.library.registration import register_distribution, register_function
from bugs2pymc.library.registry import (
    describe_dialect_difference,
    find_distribution,
    find_function,
    list_distribution_names,
    list_function_names,
)
from bugs2pymc.library.traits import ObservableFunction
from bugs2pymc.library.unsupported import FOREIGN_ALIASES, UNSUPPORTED_NAMES

__all__ = [
    "FOREIGN_ALIASES",
    "UNSUPPORTED_NAMES",
    "Code",
    "Distribution",
    "Domain",
    "Function",
    "ObservableFunction",
    "Param",
    "Support",
    "build_runtime_source",
    "describe_dialect_difference",
    "find_distribution",
    "find_function",
    "get_runtime_names",
    "list_distribution_names",
    "list_function_names",
    "make_derived_name",
    "register_distribution",
    "register_function",
]
