"""The marginal likelihood of a model, and Bayes factors."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit, logit, logsumexp

from bugs2pymc import sampling
from bugs2pymc.analysis.evaluation_plan import collect_likelihood_terms
from bugs2pymc.errors import make_error
from bugs2pymc.ir.expressions import LogMass
from bugs2pymc.ir.graph import Graph, Role
from bugs2pymc.results import bridge, symmetry
from bugs2pymc.results.observations import Observations, check_same_data, get_source_distribution_name
from bugs2pymc.results.posterior import Posterior
from bugs2pymc.results.recompute import evaluate_broadcast, recompute_variables
from bugs2pymc.results.trust import emit_trust_warnings
from bugs2pymc.sampling.blas import limit_blas_threads
from bugs2pymc.sampling.cut import has_cut

MIN_DRAWS_PER_CHAIN = 50  # heuristic: each half of a chain must support a proposal fit or an ESS estimate
MAX_STANDARD_ERROR = 0.3  # heuristic: above this, the estimate of the standard error is itself unreliable
MAX_FLOAT_LOG = 709  # exp overflows float64 above 709.78
# Kass and Raftery (1995): the minimum 2 log B of each category.
KASS_RAFTERY_SCALE = {10: "very strong", 6: "strong", 2: "positive", 0: "not worth more than a bare mention"}


@dataclass(frozen=True)
class Evidence:
    """The log marginal likelihood, with its Monte Carlo standard error."""

    value: float
    error: float
    method: str
    stable: bool

    def __float__(self) -> float:
        return self.value

    def __repr__(self) -> str:
        return (
            f"log evidence {self.value:.4f} +/- {self.error:.2g} ({self.method}{'' if self.stable else ', UNSTABLE'})"
        )


@dataclass(frozen=True)
class BayesFactor:
    """The first model against the second. `error` refers to `log_value`; `prior` is the first model's probability."""

    names: tuple[str, str]
    log_value: float
    error: float
    prior: float = 0.5

    @property
    def value(self) -> float:
        return math.exp(self.log_value) if self.log_value < MAX_FLOAT_LOG else math.inf

    @property
    def two_log(self) -> float:
        return 2 * self.log_value

    @property
    def probabilities(self) -> tuple[float, float]:
        log_odds = self.log_value + logit(self.prior)
        return float(expit(log_odds)), float(expit(-log_odds))

    @property
    def favoured_model(self) -> str:
        return self.names[self.log_value < 0]

    @property
    def reading(self) -> str:
        return next(
            description for threshold, description in KASS_RAFTERY_SCALE.items() if abs(self.two_log) >= threshold
        )

    def __float__(self) -> float:
        return self.value

    def __repr__(self) -> str:
        probability_text = ", ".join(f"{name} {p:.3g}" for name, p in zip(self.names, self.probabilities, strict=True))
        return (
            f"Bayes factor for {self.names[0]} against {self.names[1]}: {self.value:.4g}"
            f" (2 log B = {self.two_log:.2f} +/- {2 * self.error:.2g})\n"
            f"The evidence for {self.favoured_model} is {self.reading}.\nPosterior probabilities: {probability_text}"
        )


def estimate_log_evidence(fit: Posterior, method: str) -> Evidence:
    if method not in ("bridge", "harmonic"):
        raise make_error("bad-option", f"the method must be bridge or harmonic, not {method!r}")
    _check_evidence_defined(fit.model.graph)
    return _estimate_by_bridge_sampling(fit) if method == "bridge" else _estimate_by_harmonic_mean(fit)


def _check_evidence_defined(graph: Graph) -> None:
    censored_targets = [
        statement.target for statement, term in collect_likelihood_terms(graph) if isinstance(term, LogMass)
    ]
    if has_cut(graph):
        raise make_error("no-evidence", "a model with cut() has no joint density, and so no marginal likelihood")
    for statement in graph.get_stochastic(Role.LATENT):
        name, distribution, span = (
            statement.target.name,
            statement.distribution,
            statement.syntax_node.span if statement.syntax_node else None,
        )
        if not distribution.family.is_proper:
            raise make_error(
                "improper-prior",
                "the marginal likelihood is not defined: "
                f"{name} has the improper prior {get_source_distribution_name(statement)}",
                span,
                help="give it a proper prior that you believe, since a Bayes factor depends on its width",
            )
        censored_indices = [target.flat_indices.ravel() for target in censored_targets if target.name == name]
        if (
            distribution.is_bounded
            and not distribution.is_normalized
            and not (
                censored_indices and np.isin(statement.target.flat_indices, np.concatenate(censored_indices)).all()
            )
        ):
            raise make_error(
                "improper-prior",
                f"the marginal likelihood is not defined: within its bounds, the prior of {name} does not sum to 1",
                span,
                help="write T(,) for a truncated prior",
            )


def _estimate_by_bridge_sampling(fit: Posterior) -> Evidence:
    sampler, problems = fit.sampler, fit.problems
    model, order_count = symmetry.constrain_labels(fit)
    has_default_positions = fit.settings.method == "auto" and fit.sampler_has_all_draws and order_count == 1
    if sampler is None or not (has_default_positions and sampler.compiled_model.plan.candidate.is_default):
        # Bridge sampling needs unconstrained positions of the default plan, which are not saved.
        draw_count = None if order_count > 1 else fit.settings.draws
        sampler = sampling.Sampler(
            model, replace(fit.settings, method="auto", draws=draw_count), uses_default_plan=True
        )
        with closing(sampler):
            problems = sampler.sample_posterior().problems
    density = sampler.density
    if not density.size:
        return Evidence(float(density.logp_grad(np.zeros(0))[0]), 0.0, "exact", stable=True)
    positions = sampler.get_positions()
    if positions.shape[1] < MIN_DRAWS_PER_CHAIN:
        raise make_error("too-few-draws", f"bridge sampling needs at least {MIN_DRAWS_PER_CHAIN} draws per chain")
    log_evidence, standard_error = math.nan, math.inf
    if np.ptp(positions[:, : positions.shape[1] // 2, ~density.discrete_mask], axis=(0, 1)).all():
        with limit_blas_threads():  # the rows of a batch already use the cores
            log_evidence, standard_error = bridge.estimate_log_normalizer(
                lambda x: density.logp_grad(x)[0], positions, density.discrete_mask, fit.create_rng("bridge")
            )
    if math.isnan(log_evidence):
        raise make_error(
            "no-evidence", "bridge sampling failed: the draws are too few, or too unlike a normal distribution"
        )
    if problems:
        emit_trust_warnings("The evidence is estimated from draws that cannot be trusted: " + "; ".join(problems))
    if standard_error > MAX_STANDARD_ERROR:
        emit_trust_warnings(
            f"The log evidence has a standard error of {standard_error:.2g}, or more. More draws would help."
        )
    return Evidence(
        log_evidence + math.log(order_count),
        standard_error,
        "bridge sampling",
        stable=not problems and standard_error <= MAX_STANDARD_ERROR,
    )


def _estimate_by_harmonic_mean(fit: Posterior) -> Evidence:
    terms = Observations(fit.model.graph).terms
    chunks = [
        sum(evaluate_broadcast(term.log_likelihood, values, term.row_count).sum(axis=1) for term in terms)
        for values in recompute_variables(fit, [term.log_likelihood for term in terms])
    ]
    log_likelihoods = np.concatenate(chunks)
    emit_trust_warnings(
        "The harmonic mean is unstable: its variance is usually infinite, and it overstates the evidence."
    )
    return Evidence(
        -float(logsumexp(-log_likelihoods, b=1 / len(log_likelihoods))), math.inf, "harmonic mean", stable=False
    )


def compute_bayes_factor(fits: Mapping[str, Posterior], prior: float) -> BayesFactor:
    if not 0 < prior < 1:
        raise make_error("bad-option", f"a model's prior probability must be between 0 and 1, not {prior}")
    if len(fits) != 2:
        raise make_error("bad-option", f"a Bayes factor is for two fits, not {len(fits)}")
    (first_name, first_fit), (second_name, second_fit) = fits.items()
    names = (first_name, second_name)
    check_same_data([first_fit.model.graph, second_fit.model.graph], names)
    first_evidence, second_evidence = (estimate_log_evidence(fit, "bridge") for fit in (first_fit, second_fit))
    return BayesFactor(
        names,
        first_evidence.value - second_evidence.value,
        math.hypot(first_evidence.error, second_evidence.error),
        prior,
    )
