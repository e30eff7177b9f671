"""Code generation from the IR to PyMC source: the sampled model, and the printer that `translation` extends."""

from bugs2pymc.codegen.sampled_model import GeneratedModel, generate_model

__all__ = ["GeneratedModel", "generate_model"]
