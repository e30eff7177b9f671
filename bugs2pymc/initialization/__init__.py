"""Feasible points, mode search and the initial positions of chains."""
