"""Transforms that give every latent variable a density that PyMC can represent."""
