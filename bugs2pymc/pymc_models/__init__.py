"""Sampling of models that are written in PyMC. PyMC is imported only once such a model is loaded."""
