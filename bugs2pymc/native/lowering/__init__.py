"""Translates PyMC models and PyTensor graphs into the IR. Only this package imports them."""
