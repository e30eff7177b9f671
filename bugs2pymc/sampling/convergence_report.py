"""The convergence report: whether the draws meet the targets, and problem messages in the model's node names."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from bugs2pymc.diagnostics.estimators import compute_diagnostics
from bugs2pymc.errors import format_name_list
from bugs2pymc.ir.graph import Graph
from bugs2pymc.sampling.draws import Draws

MAX_RHAT = 1.01  # recommended by Vehtari and others (2021)
# Heuristic limit for a run of fixed length, and for the log density, which the user did not monitor.
MAX_RELAXED_RHAT = 1.05
SEVERE_RHAT_THRESHOLD = 1.1  # heuristic: below this, more draws are the likely remedy
# A divergence away from a support boundary marks a region that may be undersampled. The fraction is a heuristic.
MAX_DIVERGENT_FRACTION = 0.001
LOG_DENSITY_LABEL = "the log density"


@dataclass(frozen=True, eq=False)
class ConvergenceReport:
    graph: Graph
    draws: Draws
    labels: list[tuple[str, int]]  # array name and flat index of each monitored element
    ess: np.ndarray  # the minimum of bulk and tail ESS; infinite for a constant element
    rhat: np.ndarray
    log_density_rhat: float
    has_nan: np.ndarray
    bulk_ess: np.ndarray  # as in the summary table

    @property
    def min_ess(self) -> float:
        return float(self.ess.min(initial=np.inf))

    @property
    def max_rhat(self) -> float:
        return float(self.rhat.max(initial=1))

    @property
    def rhat_converged(self) -> bool:
        return self.max_rhat <= MAX_RHAT and self.log_density_rhat <= MAX_RELAXED_RHAT

    @property
    def divergence_count(self) -> int:
        stats = self.draws.get_group("stats")
        return int((stats["diverging"] & ~stats["hit_wall"]).sum()) if "diverging" in stats else 0

    @property
    def total_draw_count(self) -> int:
        return int(self.draws.get_group("stats")["lp"].size)

    @property
    def has_excess_divergences(self) -> bool:
        return self.divergence_count > 1 + MAX_DIVERGENT_FRACTION * self.total_draw_count

    def format_elements(self, mask: np.ndarray, severity: np.ndarray) -> str:
        """Format the names of the elements in `mask`, in order of decreasing `severity`."""
        order = [k for k in np.argsort(-severity, kind="stable") if mask[k]]
        arrays = self.graph.arrays
        return format_name_list(
            arrays[name].format_element(flat_index) if name in arrays else name
            for name, flat_index in (self.labels[k] for k in order)
        )

    def list_problems(self, ess: float | None) -> list[str]:
        """Return a message for each failed check. If `ess` is None the run length is fixed, and limits are relaxed."""
        problems = []
        rhat_limit = MAX_RHAT if ess else MAX_RELAXED_RHAT
        if self.max_rhat > rhat_limit:
            problems.append(
                f"the chains disagree about {self.format_elements(self.rhat > rhat_limit, self.rhat)} "
                f"(R-hat up to {self.max_rhat:.2f}){self.describe_likely_cause()}"
            )
        elif self.log_density_rhat > 2 * rhat_limit - 1 + (MAX_RELAXED_RHAT - MAX_RHAT):
            problems.append(
                f"the chains disagree about {LOG_DENSITY_LABEL} (R-hat "
                f"{self.log_density_rhat:.2f}){self.describe_likely_cause()}"
            )
        if ess and self.min_ess < ess:
            problems.append(self.describe_low_ess(ess))
        if self.has_excess_divergences:
            problems.append(
                f"{self.divergence_count} of {self.total_draw_count} transitions diverged, "
                "so part of the posterior may be missing; "
                "look for a vague prior on a scale that the data say little about"
            )
        if self.has_nan.any():
            problems.append(
                f"some draws of {self.format_elements(self.has_nan, self.has_nan.astype(float))} are not numbers: "
                "a function or a distribution was given an invalid argument"
            )
        return problems

    def describe_low_ess(self, target: float) -> str:
        is_bulk = self.bulk_ess.min(initial=np.inf) < target
        values = self.bulk_ess if is_bulk else self.ess
        names = self.format_elements(values < target, -values)
        return (
            f"the {'' if is_bulk else 'tail '}effective sample size of {names} "
            f"is below {target:g} (down to {values.min():.0f}){'' if is_bulk else '; the table shows that of the bulk'}"
        )

    def describe_likely_cause(self) -> str:
        if self.max_rhat < SEVERE_RHAT_THRESHOLD and self.log_density_rhat < SEVERE_RHAT_THRESHOLD:
            return ": more draws are needed"
        if switched_name := self.find_label_switching():
            return (
                f": this is label switching, as they agree once {switched_name} is sorted; "
                "order the components in the model, or monitor nodes that do not depend on their labels"
            )
        return ": the posterior may have separate modes, or the data may not identify these nodes"

    def find_label_switching(self) -> str:
        for name, values in self.draws.get_group("monitored").items():
            element_mask = np.array([label[0] == name for label in self.labels])
            if (
                values.shape[2] > 1
                and self.rhat[element_mask].max() > SEVERE_RHAT_THRESHOLD
                and not (compute_diagnostics(np.sort(values)).rhat > MAX_RELAXED_RHAT).any()
            ):
                return name
        return ""


def assess_convergence(graph: Graph, monitors: Mapping[str, np.ndarray], draws: Draws) -> ConvergenceReport:
    monitored_draws = draws.get_group("monitored")
    labels = [(name, int(flat_index)) for name in monitored_draws for flat_index in monitors[name]]
    values = np.concatenate([*monitored_draws.values(), draws.get_group("stats")["lp"][:, :, None]], axis=2)
    is_nan = np.isnan(values)
    # NaN is expected in elements that no statement defines.
    is_defined = [
        name not in graph.definitions or graph.definitions[name].statement_index[flat_index] >= 0
        for name, flat_index in labels
    ]
    has_nan = is_nan.any(axis=(0, 1))[:-1] & is_defined & np.array([name in graph.definitions for name, _ in labels])
    diagnostics = compute_diagnostics(values)
    ess = np.nan_to_num(np.fmin(diagnostics.bulk_ess, diagnostics.tail_ess), nan=np.inf, posinf=np.inf)
    bulk_ess = np.nan_to_num(diagnostics.bulk_ess, nan=np.inf, posinf=np.inf)
    rhat = np.nan_to_num(diagnostics.rhat, nan=1, posinf=np.inf)
    return ConvergenceReport(graph, draws, labels, ess[:-1], rhat[:-1], float(rhat[-1]), has_nan, bulk_ess[:-1])
