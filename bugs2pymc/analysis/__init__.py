"""Analyses of the IR that the checks, transforms, samplers and code generators share."""
