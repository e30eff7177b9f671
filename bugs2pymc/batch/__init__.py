"""Simulation of data sets, and batch fitting on local processes or a cluster."""
