"""Translate a BUGS model to a standalone, readable PyMC file, or to the `pm.Model` that this file builds."""

from bugs2pymc.translation.output import Translation
from bugs2pymc.translation.translator import to_pymc, translate_model, translate_without_data

__all__ = ["Translation", "to_pymc", "translate_model", "translate_without_data"]
