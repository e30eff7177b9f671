"""The deviance information criterion, conditional on every latent node as in BUGS, with four penalties."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import pandas as pd

from bugs2pymc.analysis.evaluation_plan import EvaluationPlan
from bugs2pymc.analysis.reachability import find_ancestors, is_deterministic
from bugs2pymc.errors import format_name_list
from bugs2pymc.ir.editing import collect_accessed_indices
from bugs2pymc.ir.expressions import FlatAccess, LogDensity, collect_accesses
from bugs2pymc.ir.graph import Role, Stochastic
from bugs2pymc.ir.interpreter import ValueStore, draw_values, evaluate_expr
from bugs2pymc.results.observations import Observations
from bugs2pymc.results.posterior import Posterior
from bugs2pymc.results.recompute import evaluate_broadcast, recompute_variables
from bugs2pymc.results.trust import emit_trust_warnings

PENALTIES = ("plummer", "plugin", "variance", "popt")
REPLICATE_ARRAY_NAME = " replicate"  # the space prevents a collision with any BUGS name
# Heuristic: the pairs of draws for Plummer's penalties are thinned to a few seconds of replicates, but not below a
# count that leaves an error of a few percent.
MAX_REPLICATE_COUNT = 20_000_000
MIN_PAIR_COUNT = 200
# Heuristic: likewise for the deviance, but not below the default effective sample size.
MAX_DEVIANCE_COUNT = 50_000_000
MIN_DEVIANCE_DRAW_COUNT = 1000


class PointwiseDic:
    """Each observation's mean `deviance` and penalties. An undefined penalty is NaN, and `reasons` says why."""

    def __init__(self, fit: Posterior) -> None:
        self.fit, self.observations = fit, Observations(fit.model.graph)
        emit_trust_warnings(*self.observations.notes)
        self.reasons: list[str] = []
        self._exprs = [term.log_likelihood for term in self.observations.terms]
        self._undefined = np.full(len(self.observations.sort_order), np.nan)
        # The covariances of the observations' deviances with their total add up to its variance within chains.
        all_indices = fit.select_draw_indices(max(MIN_DEVIANCE_DRAW_COUNT, MAX_DEVIANCE_COUNT // len(self._undefined)))
        chain_count, draw_count = all_indices.shape
        means, covariances = np.zeros((2, chain_count, len(self._undefined)))
        for chain, draw_indices in enumerate(all_indices):
            chunks = map(self._evaluate_deviance, self._recompute_inputs(draw_indices))
            shift, total_sum = None, 0.0
            for deviance in chunks:
                shift = deviance.sum(axis=1).mean() if shift is None else shift  # prevents cancellation
                totals = deviance.sum(axis=1) - shift
                means[chain] += deviance.sum(axis=0) / draw_count
                with np.errstate(over="ignore", invalid="ignore"):
                    covariances[chain] += totals @ deviance
                total_sum += totals.sum()
            with np.errstate(over="ignore", invalid="ignore"):
                covariances[chain] -= total_sum * means[chain]
        self.deviance = means.mean(axis=0)
        self._variance_penalty = (
            covariances.mean(axis=0) / (2 * (draw_count - 1)) if draw_count > 1 else self._undefined
        )

    def compute_penalty(self, name: str) -> np.ndarray:
        if name in ("plummer", "popt"):
            return self._divergence_penalties[name == "popt"]
        if name == "plugin":
            return self._compute_plugin_penalty()
        if not np.isfinite(self._variance_penalty).all():
            return self._reject_penalty("The variance pD is not defined here: the deviance has no finite variance.")
        return self._variance_penalty

    def _recompute_inputs(self, draw_indices: np.ndarray) -> Iterator[ValueStore]:
        return recompute_variables(self.fit, self._exprs, None, draw_indices, 4 * len(self._undefined))

    def _evaluate_deviance(self, values: ValueStore) -> np.ndarray:
        return -2 * self.observations.concatenate_terms(
            [evaluate_broadcast(term.log_likelihood, values, term.row_count) for term in self.observations.terms]
        )

    def _reject_penalty(self, reason: str) -> np.ndarray:
        self.reasons.append(reason)
        return self._undefined

    @cached_property
    def _divergence_penalties(self) -> tuple[np.ndarray, np.ndarray]:
        """Plummer's (2008) pD and popt, from the Kullback-Leibler divergences between pairs of independent draws.

        One replicate from each distribution of a pair gives an unbiased estimate of the divergence, for any family. For
        popt, each pair has the importance weight that removes the observation from both posteriors.
        """
        terms = self.observations.terms
        if unsupported_terms := [term for term in terms if term.censoring_interval or not term.is_replicable]:
            names = format_name_list(term.statement.target.name for term in unsupported_terms)
            reason = f"Plummer's pD and popt are not defined here: {names} is censored or cannot be replicated."
            return self._reject_penalty(reason), self._undefined
        draw_indices = self.fit.select_draw_indices(
            max(MIN_PAIR_COUNT, MAX_REPLICATE_COUNT // (2 * len(self.deviance)))
        )
        paired_indices = np.roll(
            draw_indices, draw_indices.shape[1] if len(draw_indices) > 1 else draw_indices.size // 2
        )
        rng, log_scale = self.fit.create_rng("plummer"), np.full(len(self.deviance), -np.inf)
        divergence_sum, weighted_sum, weight_sum = np.zeros((3, len(self.deviance)))
        for first, second in zip(
            *(self._recompute_inputs(item.ravel()) for item in (draw_indices, paired_indices)), strict=True
        ):
            divergences = self.observations.concatenate_terms(
                [
                    _sample_log_ratio(term.statement, first, second, rng)
                    + _sample_log_ratio(term.statement, second, first, rng)
                    for term in terms
                ]
            )
            if not (is_finite := np.isfinite(divergences).all(axis=0)).all():
                label = self.observations.format_labels()[int(is_finite.argmin())]
                cause = f"the values that {label} can take depend on the parameters"
                reason = f"Plummer's pD and popt are infinite here: {cause}."
                return self._reject_penalty(reason), self._undefined
            log_weights = (self._evaluate_deviance(first) + self._evaluate_deviance(second)) / 2
            new_log_scale = np.maximum(log_scale, log_weights.max(axis=0))
            weights, rescaling = np.exp(log_weights - new_log_scale), np.exp(log_scale - new_log_scale)
            divergence_sum += divergences.sum(axis=0)
            weighted_sum = rescaling * weighted_sum + (weights * divergences).sum(axis=0)
            weight_sum, log_scale = rescaling * weight_sum + weights.sum(axis=0), new_log_scale
        return divergence_sum / (2 * draw_indices.size), weighted_sum / weight_sum

    def _compute_plugin_penalty(self) -> np.ndarray:
        """Return the mean deviance less that with the stochastic parents at their posterior means."""
        graph = self.fit.model.graph
        parent_rows = find_ancestors(graph, self._exprs, is_deterministic).row_masks
        if discrete_names := [
            statement.target.name
            for statement in graph.get_stochastic(Role.LATENT)
            if statement.distribution.family.is_discrete and parent_rows[statement].any()
        ]:
            names = format_name_list(discrete_names)
            return self._reject_penalty(f"The plug-in pD is not defined here: the data depend on the discrete {names}.")
        values = ValueStore(graph)
        for name, draws in self.fit.run.latent.items():
            values[name][:, draws.flat_indices] = draws.values.mean(axis=(0, 1), dtype=float)
        EvaluationPlan(graph, collect_accessed_indices(collect_accesses(*self._exprs))).evaluate_steps(values)
        penalty = self.deviance - self._evaluate_deviance(values)[0]
        if np.isfinite(penalty).all():
            return penalty
        return self._reject_penalty(
            "The plug-in pD is not defined here: the data are impossible at the posterior means."
        )


def _sample_log_ratio(
    statement: Stochastic, source_values: ValueStore, other_values: ValueStore, rng: np.random.Generator
) -> np.ndarray:
    """Draw a replicate under `source_values`, and return its log density ratio to `other_values`: (draws, rows)."""
    replicate = draw_values(statement.distribution, statement.iterations.row_count, source_values, rng)
    source_values.arrays[REPLICATE_ARRAY_NAME] = other_values.arrays[REPLICATE_ARRAY_NAME] = replicate.reshape(
        source_values.draw_count, -1
    )
    density = LogDensity(
        statement.distribution,
        FlatAccess(REPLICATE_ARRAY_NAME, np.arange(replicate[0].size).reshape(replicate.shape[1:])),
    )
    source_log_density = evaluate_expr(density, source_values)
    with np.errstate(invalid="ignore"):
        # A replicate that underflows to the support boundary is uninformative and contributes 0.
        return np.where(np.isfinite(source_log_density), source_log_density - evaluate_expr(density, other_values), 0)


def compute_dic(fit: Posterior) -> pd.DataFrame:
    dic = PointwiseDic(fit)
    penalties = pd.Series({name: dic.compute_penalty(name).sum() for name in PENALTIES})
    emit_trust_warnings(*dic.reasons)
    table = pd.DataFrame({"deviance": dic.deviance.sum(), "pD": penalties}).rename_axis("penalty")
    return table.assign(DIC=table["deviance"] + table["pD"])


def compute_pointwise_dic(fit: Posterior) -> pd.DataFrame:
    """Return each observation's mean deviance, pD and popt, as JAGS monitors them."""
    dic = PointwiseDic(fit)
    columns = {"deviance": dic.deviance, "pD": dic.compute_penalty("plummer"), "popt": dic.compute_penalty("popt")}
    emit_trust_warnings(*dic.reasons)
    return pd.DataFrame(columns, index=pd.Index(dic.observations.format_labels(), name="observation"))
