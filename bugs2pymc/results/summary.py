"""Per-element posterior summaries: the BUGS table, point estimates, intervals and probability tables."""

from collections.abc import Callable, Sequence

import numpy as np

from bugs2pymc.diagnostics.estimators import compute_diagnostics
from bugs2pymc.errors import make_error
from bugs2pymc.results.scaling import compute_scale, normalize_elements
from bugs2pymc.results.table import Table
from bugs2pymc.results.variable_draws import VariableDraws, collect_labels, iterate_batches

QUANTILES = {"2.5%": 0.025, "25%": 0.25, "50%": 0.5, "75%": 0.75, "97.5%": 0.975}
# Columns of a probability table (a tenth for non-integers); heuristic to reject continuous nodes.
MAX_DISTINCT_VALUES = 1000
MIN_DIAGNOSTIC_DRAWS = 4  # per chain: each half of a split chain needs two draws for a variance
OUTLIER_MARGIN_FACTOR = 3  # times the width of the 90% interval; heuristic that trades tail coverage for resolution
ATOM_FREQUENCY_DIVISOR = 10  # heuristic: a value in more than 1 / 10 of the draws is a point mass
MAX_INTEGER_MAGNITUDE = 2**52  # every float64 from here on is an integer, even for a continuous node
MIN_RELATIVE_BINNED_RANGE = 1e-12  # a few float64 steps for each of the 512 bins of a density estimate
MIN_BINNED_RANGE = 1e-280  # Matplotlib treats an axis below 1e-287 as a point, and the density would overflow


def tabulate_elements(
    variables: Sequence[VariableDraws], compute_columns: Callable[[np.ndarray], dict[str, np.ndarray]]
) -> Table:
    """Return one row per defined element. `compute_columns` receives batches of draws (chain, draw, element)."""
    defined_variables = [variable.drop_undefined() for variable in variables]
    variables = defined_variables if any(len(variable.flat_indices) for variable in defined_variables) else variables
    with np.errstate(all="ignore"):
        column_batches = [compute_columns(draws) for draws in iterate_batches(variables)]
    columns = {name: np.concatenate([batch[name] for batch in column_batches]) for name in column_batches[0]}
    if not any(variable.axis_labels for variable in variables):
        return Table("node", collect_labels(variables), columns)
    categories = np.array([label for variable in variables for label in variable.category_labels], object)
    return Table("node", collect_labels(variables), columns, {"label": categories})


def sort_pooled_draws(draws: np.ndarray) -> np.ndarray:
    """Pool the chains and sort each element's draws. The result has shape (element, draw)."""
    sorted_draws = draws.reshape(-1, draws.shape[-1]).T.copy()
    sorted_draws.sort()
    return sorted_draws


def compute_sorted_quantile(sorted_draws: np.ndarray, p: float) -> np.ndarray:
    """Return the `p` quantile of each sorted row, by the default method of R and NumPy. Draws may be infinite."""
    rank = p * (sorted_draws.shape[1] - 1)
    lower_value, upper_value = sorted_draws[:, int(np.floor(rank))], sorted_draws[:, int(np.ceil(rank))]
    interpolated_value = np.where(
        lower_value == upper_value, lower_value, (1 - rank % 1) * lower_value + rank % 1 * upper_value
    )
    return np.where(np.isnan(sorted_draws[:, -1]), np.nan, interpolated_value)


def compute_hpd_interval(draws: np.ndarray, prob: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the bounds of ArviZ's shortest interval with probability `prob`, for each row of `draws`."""
    from arviz_stats.base import array_stats

    lower, upper = array_stats.hdi(draws, prob, method="nearest").T
    return lower, upper


def is_integer_valued(draws: np.ndarray) -> bool:
    return bool((abs(draws) < MAX_INTEGER_MAGNITUDE).all() and (draws == np.round(draws)).all())


def can_bin_draws(draws: np.ndarray) -> bool:
    """Return whether the range of the finite `draws` is wide enough for float64 to divide it into bins."""
    return bool(np.ptp(draws) > max(MIN_BINNED_RANGE, MIN_RELATIVE_BINNED_RANGE * abs(draws).max()))


def tabulate_summary(variables: Sequence[VariableDraws]) -> Table:
    def compute_columns(draws: np.ndarray) -> dict[str, np.ndarray]:
        sorted_draws = sort_pooled_draws(draws)
        is_constant = sorted_draws[:, 0] == sorted_draws[:, -1]
        is_varying = ~is_constant & np.isfinite(sorted_draws[:, 0]) & np.isfinite(sorted_draws[:, -1])
        mcse, ess, r_hat = np.full((3, len(sorted_draws)), np.nan)
        if is_varying.any() and draws.shape[1] >= MIN_DIAGNOSTIC_DRAWS:
            scaled_draws, scales = normalize_elements(draws if is_varying.all() else draws[..., is_varying])
            diagnostics = compute_diagnostics(scaled_draws)
            mcse[is_varying], ess[is_varying], r_hat[is_varying] = (
                diagnostics.mcse * scales,
                diagnostics.bulk_ess,
                diagnostics.rhat,
            )
        columns = _describe_sorted_draws(sorted_draws)
        return {
            "mean": columns.pop("mean"),
            "sd": columns.pop("sd"),
            "mcse": mcse,
            **columns,
            "ess": ess,
            "r_hat": r_hat,
        }

    return tabulate_elements(variables, compute_columns)


def tabulate_distributions(variables: Sequence[VariableDraws]) -> Table:
    """Return the summary without its convergence diagnostics, which take most of its time."""
    return tabulate_elements(variables, lambda draws: _describe_sorted_draws(sort_pooled_draws(draws)))


def _describe_sorted_draws(sorted_draws: np.ndarray) -> dict[str, np.ndarray]:
    is_constant = sorted_draws[:, 0] == sorted_draws[:, -1]
    scales = compute_scale(sorted_draws[:, [0, -1]], axis=1)
    deviations = sorted_draws / scales[:, None]
    scaled_mean = deviations.mean(axis=1)
    deviations -= scaled_mean[:, None]
    mean = np.where(is_constant, sorted_draws[:, 0], scales * scaled_mean)
    sd = np.where(is_constant, 0, scales * np.sqrt(np.square(deviations).sum(axis=1) / (sorted_draws.shape[1] - 1)))
    return {"mean": mean, "sd": sd} | {name: compute_sorted_quantile(sorted_draws, p) for name, p in QUANTILES.items()}


def tabulate_estimates(variables: Sequence[VariableDraws]) -> Table:
    def compute_columns(draws: np.ndarray) -> dict[str, np.ndarray]:
        sorted_draws = sort_pooled_draws(draws)
        columns = _describe_sorted_draws(sorted_draws)
        return {
            "mean": columns["mean"],
            "median": columns["50%"],
            "mode": np.array(list(map(_estimate_mode, sorted_draws))),
        }

    return tabulate_elements(variables, compute_columns)


def drop_outliers(element_draws: np.ndarray) -> np.ndarray:
    """Drop extreme draws of a heavy tail, which would otherwise put all other draws in one bin."""
    lower_quantile, upper_quantile = np.quantile(element_draws, [0.05, 0.95])
    margin = OUTLIER_MARGIN_FACTOR * (upper_quantile - lower_quantile) or np.inf
    return element_draws[(element_draws >= lower_quantile - margin) & (element_draws <= upper_quantile + margin)]


def estimate_density(element_draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a grid and the kernel density estimate on it. `can_bin_draws` must hold for the inliers."""
    from arviz_stats.base import array_stats

    inliers = drop_outliers(element_draws)
    scale = compute_scale(inliers)
    grid, densities, _ = array_stats.kde(inliers / scale, bw="scott", bound_correction=True)
    return grid * scale, densities / scale * len(inliers) / len(element_draws)


def _estimate_mode(element_draws: np.ndarray) -> float:
    if not np.isfinite(element_draws).all():
        return np.nan
    values, counts = np.unique(element_draws, return_counts=True)
    if (
        is_integer_valued(element_draws) or counts.max() > len(element_draws) / ATOM_FREQUENCY_DIVISOR
    ):  # discrete, or with an atom
        return values[counts.argmax()]
    scale = compute_scale(element_draws)
    if not can_bin_draws(drop_outliers(element_draws / scale)):
        return np.median(element_draws)
    grid, densities = estimate_density(element_draws / scale)
    return grid[densities.argmax()] * scale


def check_probability(prob: float) -> None:
    if not 0 < prob < 1:
        raise make_error("bad-option", f"an interval's probability must be between 0 and 1, not {prob}")


def tabulate_intervals(variables: Sequence[VariableDraws], prob: float) -> Table:
    check_probability(prob)

    def compute_columns(draws: np.ndarray) -> dict[str, np.ndarray]:
        sorted_draws = sort_pooled_draws(draws)
        lower, upper = (
            compute_sorted_quantile(sorted_draws, (1 - prob) / 2),
            compute_sorted_quantile(sorted_draws, (1 + prob) / 2),
        )
        return dict(
            zip(
                ("lower", "upper", "hpd_lower", "hpd_upper"),
                (lower, upper, *compute_hpd_interval(sorted_draws, prob)),
                strict=True,
            )
        )

    return tabulate_elements(variables, compute_columns)


def compute_value_frequencies(variables: Sequence[VariableDraws]) -> tuple[list[str], np.ndarray, np.ndarray]:
    """Return the element labels, the distinct values, and the relative frequencies with shape (element, value)."""
    variables = [variable.drop_undefined() for variable in variables]
    values = np.unique(np.concatenate([np.unique(variable.values) for variable in variables]))
    is_integer = is_integer_valued(values)
    if len(values) > (MAX_DISTINCT_VALUES if is_integer else MAX_DISTINCT_VALUES // 10):
        names = ", ".join(variable.name for variable in variables)
        raise make_error(
            "not-discrete",
            f"{names} takes {len(values)} different values, too many for a probability table",
            help="use summary(), or prob() with a condition",
        )
    frequencies = [(variable.values == value).mean(axis=(0, 1)) for value in values for variable in variables]
    return (
        collect_labels(variables),
        values.astype(int) if is_integer else values,
        np.concatenate(frequencies).reshape(len(values), -1).T,
    )
