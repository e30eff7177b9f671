"""Every worked example of the courses against its exact values and the figures printed on the slides."""

import os
import tomllib
from decimal import Decimal
from pathlib import Path

import arviz as az
import numpy as np
import pytest

import bugs2pymc

COURSE_MODELS_DIRECTORY = Path(__file__).parents[2] / "course_models"
TARGET_ESS = 4000
# About 550 comparisons are made: at this tolerance, a correct sampler fails for one in 300 choices of seeds.
MAX_STANDARD_ERRORS = 4.5

RUNS = [
    pytest.param(path.parent, run, seed, id=f"{path.parent.name}-{number}-seed{seed}")
    for path in sorted(COURSE_MODELS_DIRECTORY.glob("*/figures.toml"))
    for number, run in enumerate(tomllib.loads(path.read_text(encoding="utf-8"))["run"], 1)
    for seed in run.get("seeds", [1])
]


def find_data_file(model_directory, name):
    path = model_directory / name
    if model_directory.name == "caterpillar" and not path.exists():
        if "BUGS2PYMC_CORPUS" not in os.environ:
            pytest.skip("the caterpillar data are not in the project: see course_models/caterpillar/README.md")
        return Path(os.environ["BUGS2PYMC_CORPUS"], "course", "caterpillar-full", name)
    return path


def get_node_draws(posterior, node):
    name, _, indices = node.rstrip("]").partition("[")
    array = posterior[name]
    return array.sel(dict(zip(array.dims[2:], map(int, indices.split(",")) if indices else (), strict=True))).values


def compute_rounding_tolerance(text):
    return 10.0 ** Decimal(text).as_tuple().exponent / 2 * (1 + 1e-6)


def compute_monte_carlo_tolerance(values, variance, slide_ess):
    """Return the tolerance for the combined Monte Carlo error of this run and the slide's."""
    ess = float(az.ess(values.astype(float), method="mean")) if values.min() < values.max() else values.size
    return MAX_STANDARD_ERRORS * np.sqrt(variance * (1 / ess + 1 / slide_ess))


def matches_figure(fit, figure, expected_text, slide_ess=np.inf):
    draws, statistic = get_node_draws(fit.idata["posterior"], figure["node"]), figure["statistic"]
    expected, rounding_tolerance = float(expected_text), compute_rounding_tolerance(expected_text)
    if statistic in ("pD", "DIC"):
        # A draw's contribution to the penalty is about chi-square on pD degrees of freedom, as the deviance is,
        # and has up to as much variance again from the replicate that estimates it.
        criterion_sd = draws.std() * (np.sqrt(2) + (statistic == "DIC"))
        return abs(
            fit.dic().loc["plummer", statistic] - expected
        ) <= rounding_tolerance + compute_monte_carlo_tolerance(draws, criterion_sd**2, slide_ess)
    if statistic == "mean":
        return abs(draws.mean() - expected) <= rounding_tolerance + compute_monte_carlo_tolerance(
            draws, draws.var(), slide_ess
        )
    if statistic == "sd":
        squares = (draws - draws.mean()) ** 2
        return abs(draws.std() - expected) <= rounding_tolerance + compute_monte_carlo_tolerance(
            squares, squares.var(), slide_ess
        ) / (2 * expected)
    if statistic.startswith("P(="):
        indicators = draws == float(statistic[3:-1])
        return abs(indicators.mean() - expected) <= rounding_tolerance + compute_monte_carlo_tolerance(
            indicators, expected * (1 - expected), slide_ess
        )
    # Compare a quantile by the fraction of draws on each side, which needs no density and also suits counts.
    probability = float(statistic.rstrip("%")) / 100
    tolerance = compute_monte_carlo_tolerance(draws <= expected, probability * (1 - probability), slide_ess)
    return (
        np.mean(draws < expected - rounding_tolerance) - tolerance
        <= probability
        <= np.mean(draws <= expected + rounding_tolerance) + tolerance
    )


def find_mismatches(fit, run):
    for figure in run["figures"]:
        is_match = matches_figure(fit, figure, figure["exact"])
        if "erratum" in figure:
            is_match &= abs(float(figure["printed"]) - float(figure["exact"])) > compute_rounding_tolerance(
                figure["printed"]
            )
        elif "printed" in figure:
            is_match &= matches_figure(fit, figure, figure["printed"], run.get("slide_ess", np.inf))
        if not is_match:
            draws = get_node_draws(fit.idata["posterior"], figure["node"])
            yield f"{figure}, but the draws have mean {draws.mean():.6g} and sd {draws.std():.6g}"


@pytest.mark.parametrize(("model_directory", "run", "seed"), RUNS)
def test_posterior_matches_exact_and_printed_figures(model_directory, run, seed):
    data = [*(find_data_file(model_directory, name) for name in run["data"]), run.get("set", {})]
    monitor = sorted({figure["node"].partition("[")[0] for figure in run["figures"]})
    fit = bugs2pymc.sample(model_directory / run["model"], data, monitor=monitor, seed=seed, ess=TARGET_ESS)
    assert list(find_mismatches(fit, run)) == []
