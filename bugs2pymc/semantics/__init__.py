"""Semantic analysis: lowers a syntax tree and its data to the IR, and reports every semantic error in a model."""

from bugs2pymc.semantics.description import describe_model
from bugs2pymc.semantics.model import Model, add_derived_node, load_model

__all__ = ["Model", "add_derived_node", "describe_model", "load_model"]
