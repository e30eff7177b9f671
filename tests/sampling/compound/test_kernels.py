"""The compiled steps on explicitly coded densities, against exact results."""

import itertools
import math
from types import SimpleNamespace

import numba
import numpy as np
import pytest
from scipy import integrate, sparse, stats

from bugs2pymc.errors import BugsError
from bugs2pymc.sampling.compound.bound_steps import BoundStage, BoundStep
from bugs2pymc.sampling.compound.chain import CompoundChain
from bugs2pymc.sampling.steps.context import build_domain_table
from bugs2pymc.sampling.steps.enumeration import Enumeration
from bugs2pymc.sampling.steps.interface import Assignment, KernelContext
from bugs2pymc.sampling.steps.multi_site import MultiSiteMoves
from bugs2pymc.sampling.steps.nuts import Nuts
from bugs2pymc.sampling.steps.principal_directions import PrincipalDirections
from bugs2pymc.sampling.steps.random_walk import RandomWalk
from bugs2pymc.sampling.steps.shared.batches import UpdateBatch
from bugs2pymc.sampling.steps.shared.independent_sets import find_independent_sets
from bugs2pymc.sampling.steps.slice_sampling import SliceSampling

DOUBLE_POINTER = numba.types.CPointer(numba.float64)


def build_density(compute_log_density, size):
    """Wrap `compute_log_density(x, gradient)`, which returns the log density and fills `gradient`, as a density."""
    compiled_function = numba.njit(compute_log_density)

    @numba.cfunc(numba.int64(numba.uint64, DOUBLE_POINTER, DOUBLE_POINTER, DOUBLE_POINTER, numba.types.voidptr))
    def logp_grad(dim, x, gradient, logp, user):
        logp[0] = compiled_function(x, gradient)
        return 0

    workspace = SimpleNamespace(logp_grad=logp_grad.address, user_data=0, keep=logp_grad)
    return SimpleNamespace(size=size, create_workspace=lambda: workspace)


def build_steps(
    size,
    differentiable_indices=(),
    integer_bounds=None,
    method="nuts",
    enumerated_indices=(),
    slice_indices=(),
    multi_site_indices=(),
):
    domains = build_domain_table(size)
    for index, (lower, upper) in (integer_bounds or {}).items():
        domains[index]["is_integer"], domains[index]["lower"], domains[index]["upper"] = True, lower, upper
    assignments = {
        Enumeration(): Assignment(np.array(enumerated_indices)),
        SliceSampling(): Assignment(np.array(slice_indices)),
    }
    if multi_site_indices:
        batch = UpdateBatch(sparse.csr_array(np.isin(np.arange(size), multi_site_indices)[None]))
        assignments[MultiSiteMoves()] = Assignment(shared_nodes=np.array(multi_site_indices), details=(batch, True))
    if slice_indices and size > 1:
        assignments[PrincipalDirections()] = Assignment(shared_nodes=np.arange(size), details=np.array(slice_indices))
    assignments[Nuts() if method == "nuts" else RandomWalk()] = Assignment(np.array(differentiable_indices))
    model = KernelContext(SimpleNamespace(size=size), np.arange(size), domains)
    steps = (BoundStep(*item, model) for item in assignments.items() if len(item[1].changed_nodes))
    return [BoundStage(tuple(steps))]


def run_chain(density, steps, start, draw_count=20_000, seed=1):
    chain = CompoundChain(density, steps, np.array(start, float), seed, 400)
    chain.request(draw_count)
    assert chain.wait(120)
    return chain.take(0, draw_count)


def assert_mean(values, expected, max_standard_error):
    """Assert agreement within 4 batch-means standard errors, and a standard error below `max_standard_error`."""
    batch_means = np.reshape(values, (40, -1)).mean(axis=1)
    standard_error = batch_means.std(ddof=1) / math.sqrt(40)
    assert standard_error < max_standard_error
    assert abs(batch_means.mean() - expected) < 4 * standard_error


@pytest.fixture(scope="module")
def correlated_normal():
    def compute_log_density(x, gradient):  # x[0] ~ N(5, 100^2), and x[1] ~ N(x[0] / 100, 0.05^2)
        a, b = (x[0] - 5) / 100, (x[1] - x[0] / 100) / 0.05
        gradient[0], gradient[1] = -a / 100 + b / 5, -b / 0.05
        return -(a * a + b * b) / 2

    return build_density(compute_log_density, 2)


@pytest.mark.parametrize(
    "plan",
    [
        {"differentiable_indices": [0, 1]},
        {"differentiable_indices": [0], "slice_indices": [1]},
        {"slice_indices": [0, 1]},
        {"differentiable_indices": [0, 1], "method": "metropolis"},
    ],
    ids=["nuts", "nuts-and-slice", "slice", "random-walk"],
)
def test_strong_correlation_does_not_stall_any_step(correlated_normal, plan):
    x, sampler_stats = run_chain(correlated_normal, build_steps(2, **plan), [300, -2])
    assert_mean(x[:, 0], 5, 2.5)
    assert_mean(((x[:, 0] - 5) / 100) ** 2, 1, 0.04)
    assert_mean(((x[:, 1] - x[:, 0] / 100) / 0.05) ** 2, 1, 0.04)
    assert not sampler_stats["diverging"].any()


def test_draws_depend_only_on_seed(correlated_normal):
    steps = build_steps(2, differentiable_indices=[0], slice_indices=[1])
    expected_positions, sampler_stats = run_chain(correlated_normal, steps, [0, 0], 3000)
    chain = CompoundChain(correlated_normal, steps, np.zeros(2), 1, 400)
    for draw_count in (7, 100_000, 0, 3000):
        chain.request(draw_count)
        chain.wait(0.002)
    assert chain.wait(60)
    assert np.array_equal(chain.take(0, 3000)[0], expected_positions)
    assert np.array_equal(chain.take(5, 2000)[1]["lp"], sampler_stats["lp"][5:2000])
    assert not np.array_equal(run_chain(correlated_normal, steps, [0, 0], 3000, seed=2)[0], expected_positions)


def test_close_cancels_pending_request(correlated_normal):
    chain = CompoundChain(
        correlated_normal, build_steps(2, differentiable_indices=[0, 1]), np.zeros(2), 1, 10, thin=10**9
    )
    chain.request(10)
    assert not chain.wait(0.05)
    chain.close()
    assert chain.draw_count == 0


def test_nuts_is_exact_when_scale_depends_on_discrete_node():
    def compute_log_density(x, gradient):
        sd = 0.03 if x[0] else 1.0
        gradient[0], gradient[1] = 0.0, -x[1] / sd**2
        return math.log(0.05 if x[0] else 0.95) - math.log(sd) - (x[1] / sd) ** 2 / 2

    x, sampler_stats = run_chain(
        build_density(compute_log_density, 2),
        build_steps(2, [1], {0: (0, 1)}, enumerated_indices=[0]),
        [0, 0.3],
        200_000,
    )
    assert_mean(x[:, 0], 0.05, 0.002)
    assert_mean((x[:, 1] / np.where(x[:, 0], 0.03, 1)) ** 2, 1, 0.01)
    assert not sampler_stats["diverging"].any()


def test_nuts_is_exact_in_a_funnel():
    def compute_log_density(x, gradient):
        precision = math.exp(-x[0])
        gradient[0], gradient[1] = -x[0] / 4 - 0.5 + precision * x[1] ** 2 / 2, -precision * x[1]
        return -(x[0] ** 2) / 8 - x[0] / 2 - precision * x[1] ** 2 / 2

    x, _ = run_chain(build_density(compute_log_density, 2), build_steps(2, [0, 1]), [0, 0.3], 200_000)
    assert_mean(x[:, 0], 0, 0.03)
    assert_mean(x[:, 0] < -4, stats.norm.cdf(-2), 0.002)


@pytest.fixture(scope="module")
def half_normal():
    def compute_log_density(x, gradient):
        gradient[0] = -x[0]
        return -(x[0] ** 2) / 2 if x[0] > 0 else -math.inf

    return build_density(compute_log_density, 1)


def test_support_boundary_is_not_reported_as_divergence(half_normal):
    x, sampler_stats = run_chain(half_normal, build_steps(1, [0]), [1], 40_000)
    assert_mean(x, math.sqrt(2 / math.pi), 0.012)
    assert sampler_stats["hit_wall"].any()
    assert not sampler_stats["diverging"].any()


def test_zero_density_initial_point_raises(half_normal):
    with pytest.raises(BugsError, match="probability 0"):
        run_chain(half_normal, build_steps(1, [0]), [-1])


def test_slice_steps_mix_between_separate_modes():
    def compute_log_density(x, gradient):
        return x[0] / 3 if 0 < x[0] < 0.2 or 3 < x[0] < 3.3 else -math.inf

    x, _ = run_chain(build_density(compute_log_density, 1), build_steps(1, slice_indices=[0]), [0.1], 100_000)
    first_mass, second_mass = (integrate.quad(lambda t: math.exp(t / 3), *bounds)[0] for bounds in ((0, 0.2), (3, 3.3)))
    assert_mean(x > 1, second_mass / (first_mass + second_mass), 0.01)


def test_count_mixes_with_strongly_correlated_rate():
    def compute_log_density(x, gradient):  # exp(x[1]) ~ Gamma(20, 0.01), and x[0] ~ Poisson(exp(x[1]))
        gradient[1] = 20 + x[0] - 1.01 * math.exp(x[1])
        return (20 + x[0]) * x[1] - 1.01 * math.exp(x[1]) - math.lgamma(x[0] + 1)

    x, _ = run_chain(
        build_density(compute_log_density, 2), build_steps(2, [1], {0: (0, np.inf)}, slice_indices=[0]), [10, 2], 60_000
    )
    expected = stats.nbinom(20, 0.01 / 1.01)
    assert np.array_equal(x[:, 0], np.round(x[:, 0]))
    assert_mean(x[:, 0], expected.mean(), 8)
    assert_mean(x[:, 0] <= 1500, expected.cdf(1500), 0.006)


def test_multi_site_moves_sample_table_with_fixed_margins():
    def compute_log_density(x, gradient):
        if x[0] + x[1] != 7 or x[2] + x[3] != 5 or x[0] + x[2] != 6:
            return -math.inf
        return x[0] - math.lgamma(x[0] + 1) - math.lgamma(x[1] + 1) - math.lgamma(x[2] + 1) - math.lgamma(x[3] + 1)

    steps = build_steps(
        4, integer_bounds=dict.fromkeys(range(4), (0, np.inf)), slice_indices=range(4), multi_site_indices=range(4)
    )
    x, _ = run_chain(build_density(compute_log_density, 4), steps, [1, 6, 5, 0], 200_000)
    assert_mean(x[:, 0], stats.nchypergeom_fisher(12, 7, 6, math.e).mean(), 0.025)


def test_blocks_of_independent_set_share_no_term():
    side = 30
    cells = np.arange(side * side).reshape(side, side)
    pairs = np.array([*itertools.chain(*map(itertools.pairwise, [*cells, *cells.T]))])
    terms = sparse.csr_array((np.ones(pairs.size, bool), (pairs.ravel(), np.arange(pairs.size) // 2)))
    independent_sets = find_independent_sets(terms)
    assert all(terms[independent_set].sum(axis=0).max() == 1 for independent_set in independent_sets)
    assigned_rows = np.concatenate(independent_sets)
    assert len(independent_sets) <= 5
    assert len(set(assigned_rows)) == len(assigned_rows) > side * side - 5
