"""The proposers of candidate plans. Each module has a function `propose_candidates`."""

from collections.abc import Callable, Iterable
from pkgutil import resolve_name

from bugs2pymc.sampling.plan import Candidate
from bugs2pymc.sampling.planning.context import CandidateContext

MODULE_NAMES: list[str] = [
    # One line each.
    "blocked_gibbs",
    "collapsed_gibbs",
    "gaussian_block",
    "factor_scores",
    "relaxed_counts",
    "unit_quadrature",
]
PROPOSERS: list[Callable[[CandidateContext], Iterable[Candidate]]] = [
    resolve_name(f"{__package__}.{module_name}:propose_candidates") for module_name in MODULE_NAMES
]
