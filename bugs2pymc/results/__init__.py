"""Posterior analysis: summaries, diagnostics, criteria, predictive checks, plots, the report and saved fits."""

from bugs2pymc.results.fit import Fit
from bugs2pymc.results.trust import TrustWarning

__all__ = ["Fit", "TrustWarning"]
