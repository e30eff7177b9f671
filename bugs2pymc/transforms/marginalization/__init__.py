"""Transforms that eliminate latent variables, which are recovered after sampling."""
