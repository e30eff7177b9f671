"""Convergence estimators, chain diagnostics and the convergence report."""
