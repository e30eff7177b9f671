"""Readers for models, data and initial values, from files and Python objects."""

from bugs2pymc.data.documents import Document
from bugs2pymc.data.inputs import DialectInputs, Inputs, expand_inits, read_inputs, select_model
from bugs2pymc.data.r_text import parse_set_option

__all__ = ["DialectInputs", "Document", "Inputs", "expand_inits", "parse_set_option", "read_inputs", "select_model"]
