"""Compiles the log density of a PyMC model, and its gradient, to machine code."""

from bugs2pymc.native import markov_draws  # noqa: F401  (it registers its implementations)
from bugs2pymc.native.density import Density, Workspace, compile_density, compile_pymc_model
from bugs2pymc.native.program import EntryPoint

__all__ = ["Density", "EntryPoint", "Workspace", "compile_density", "compile_pymc_model"]
