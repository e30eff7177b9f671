"""Conditional autoregressions, random walks and kriging, against dense matrices."""

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, stats

from bugs2pymc.library import find_distribution, find_function
from tests.library.oracles import compute_distances
from tests.library.support import emit_variable, evaluate_graph, execute_code, make_argument_names

# Components: the path 1-3-5, the edge 2-6 and the isolated area 4.
W = np.zeros((6, 6))
W[[0, 2, 1], [2, 4, 5]] = 1.0, 2.0, 0.5
W += W.T
AREA, NEIGHBOUR = np.nonzero(W)
ADJ, WEIGHTS, NUM = NEIGHBOUR + 1.0, W[AREA, NEIGHBOUR], (W > 0).sum(1).astype(float)
STRUCTURE = np.diag(W.sum(1)) - W
OMEGA = np.array([[2.0, 0.5], [0.5, 1.0]])
M = np.array([1.0, 2.0, 0.5, 1.5, 3.0, 0.7])
C = W * M[:, None]


def preprocess_call(name, *args, unknown_indices=()):
    dist, new_args = find_distribution(name).preprocessor(
        *(None if k in unknown_indices else np.asarray(a) for k, a in enumerate(args))
    )
    return dist, [np.asarray(args[arg] if isinstance(arg, int) else arg, dtype=float) for arg in new_args]


def evaluate_in_pymc(dist, args, x):
    """Return the declared variable's log density at `x`, the transform's round trip of `x`, and its forward value."""
    with pm.Model() as model:
        variable = execute_code(emit_variable(dist, "x", make_argument_names(dist.arity), shape=x.shape), *args)
    [value], transform, inputs = model.value_vars, model.rvs_to_transforms[variable], variable.owner.inputs
    unconstrained_value = evaluate_graph([transform.forward(pm.math.constant(x), *inputs)])[0] if transform else x
    logp, round_trip_value = evaluate_graph(
        [model.logp(), transform.backward(value, *inputs) if transform else value], {value: unconstrained_value}
    )
    assert np.isfinite(pm.draw(variable, random_seed=1)).all() if dist.is_drawable else True
    return logp, round_trip_value, unconstrained_value


def draw_centred_field(rng, *batch):
    return rng.normal(size=(*batch, 6)) @ STRUCTURE


@pytest.mark.parametrize("batch", [(), (2,)], ids=["unbatched", "batched"])
@pytest.mark.parametrize("name", ["car.normal", "car.l1", "mv.car"])
def test_intrinsic_car_matches_dense_formula(name, batch):
    x = draw_centred_field(np.random.default_rng(1), *batch, *(2,) * (name == "mv.car"))
    dist, args = preprocess_call(name, ADJ, WEIGHTS, NUM, OMEGA if name == "mv.car" else 1.7, unknown_indices=[3])
    if name == "mv.car":
        penalty = np.einsum("...pi,ij,...qj,pq->...", x, STRUCTURE, x, OMEGA)
        expected = 1.5 * np.log(linalg.det(OMEGA / (2 * np.pi))) - penalty / 2
    elif name == "car.normal":
        expected = 1.5 * np.log(1.7 / (2 * np.pi)) - 1.7 / 2 * np.vecdot(x @ STRUCTURE, x)
    else:
        expected = 3 * np.log(1.7 / 2) - 1.7 * (np.triu(W) * np.abs(x[..., None] - x[..., None, :])).sum((-2, -1))
    assert_allclose(dist.log_density(x, *args), expected)
    logp, round_trip_value, unconstrained_value = evaluate_in_pymc(dist, args, x)
    assert_allclose(logp, expected.sum())
    assert_allclose(round_trip_value, x, atol=1e-12)
    assert unconstrained_value.shape[-1] == 3
    assert_allclose(linalg.norm(unconstrained_value), linalg.norm(x))  # a rotation, so it needs no Jacobian


def test_intrinsic_draws_have_the_pseudo_inverse_as_covariance():
    rng = np.random.default_rng(2)
    dist, args = preprocess_call("car.normal", ADJ, WEIGHTS, NUM, np.full(40000, 2.0), unknown_indices=[3])
    assert_allclose(dist.field_structure(*args).precision_terms[0][1].to_dense(), STRUCTURE)
    assert_allclose(np.cov(dist.draw_values(rng, *args).T), linalg.pinv(2 * STRUCTURE), atol=0.01)
    dist, args = preprocess_call(
        "mv.car", ADJ, WEIGHTS, NUM, np.broadcast_to(OMEGA, (40000, 2, 2)), unknown_indices=[3]
    )
    assert_allclose(
        np.cov(dist.draw_values(rng, *args).reshape(-1, 12).T), linalg.pinv(np.kron(OMEGA, STRUCTURE)), atol=0.02
    )


def test_random_walk_matches_dense_formula():
    dist, times, rng = find_distribution("drw1"), np.arange(4.0), np.random.default_rng(3)
    x = dist.draw_values(rng, np.full(40000, 2.0), times)
    structure = dist.field_structure(None, times).precision_terms[0][1].to_dense()
    assert_allclose(np.cov(x.T), linalg.pinv(2 * structure), atol=0.01)
    assert_allclose(
        evaluate_in_pymc(dist, [2.0, times], x[0])[0], stats.norm.logpdf(np.diff(x[0]), scale=2**-0.5).sum()
    )


@pytest.mark.parametrize("known_weights", [True, False])
@pytest.mark.parametrize("manual", [True, False])
def test_proper_car_accepts_both_argument_orders(manual, known_weights):
    rng, c = np.random.default_rng(4), C[AREA, NEIGHBOUR]
    mu, x = rng.normal(size=(2, 6))
    call_args = (mu, c, ADJ, NUM) if manual else (ADJ, c, NUM, mu)
    dist, args = preprocess_call(
        "car.proper", *call_args, M, 1.7, 0.2, unknown_indices=[0 if manual else 3] + [1] * (not known_weights)
    )
    covariance = linalg.inv(1.7 * (np.eye(6) - 0.2 * C) / M[:, None])
    expected = stats.multivariate_normal.logpdf(x, mu, covariance)
    assert_allclose([dist.log_density(x, *args), evaluate_in_pymc(dist, args, x)[0]], expected)
    assert dist.log_density(x, *args[:-1], 5.0) == -np.inf
    assert_allclose(np.cov(dist.draw_values(rng, *args[:-1], np.full(20000, 0.2)).T), covariance, atol=0.08)


def test_proper_car_bounds_are_reciprocal_eigenvalues():
    eigenvalues, args = linalg.eigvals(C).real, (C[AREA, NEIGHBOUR], ADJ, NUM, M)
    for name, expected in (("min.bound", 1 / eigenvalues.min()), ("max.bound", 1 / eigenvalues.max())):
        assert_allclose(
            [
                find_function(name).evaluate_numpy(*args),
                *evaluate_graph([execute_code(find_function(name).emitter(*make_argument_names(4)), *args)]),
            ],
            expected,
        )


@pytest.mark.parametrize(
    ("adj", "weights", "num", "message"),
    [
        ([2, 1], [1, 1], [1, 2], "sums to 3, and adj lists 2"),
        ([2, 3], [1, 1], [1, 1], r"adj\[2\] is 3"),
        ([2, 3, 2], [1, 1, 1], [1, 1, 1], "area 2 does not list area 1"),
        ([2, 1], [1, 2], [1, 1], "differs for areas 1 and 2"),
    ],
)
def test_invalid_adjacency_raises_a_descriptive_error(adj, weights, num, message):
    with pytest.raises(ValueError, match=message):
        preprocess_call("car.normal", adj, weights, num, 1.0)


def test_kriging_is_the_ratio_of_joint_densities():
    rng = np.random.default_rng(5)
    mu, x, y, field = rng.normal(size=(4, 6))
    covariance = np.exp(-((0.7 * compute_distances(x, y)) ** 1.5)) / 2

    def compute_joint_logp(n):
        return stats.multivariate_normal.logpdf(field[:n], mu[:n], covariance[:n, :n])

    conditioning_args = (field[:4], mu[:4], x[:4], y[:4], 2.0, 0.7, 1.5)
    for name, new_sites, n in (("spatial.exp.pred", slice(4, 6), 6), ("spatial.exp.unipred", 4, 5)):
        dist, args = find_distribution(name), (mu[new_sites], x[new_sites], y[new_sites], *conditioning_args)
        assert_allclose(
            [
                dist.log_density(field[new_sites], *args),
                evaluate_in_pymc(dist, args, np.asarray(field[new_sites]))[0],
            ],
            compute_joint_logp(n) - compute_joint_logp(4),
        )
    batched_logp = find_distribution("spatial.exp.unipred").log_density(
        field[4:], mu[4:], x[4:], y[4:], *conditioning_args[:-1], np.full((3, 1), 1.5)
    )
    assert_allclose(batched_logp[:, 0], compute_joint_logp(5) - compute_joint_logp(4))
    old_site_draws = find_distribution("spatial.exp.pred").draw_values(rng, mu[:2], x[:2], y[:2], *conditioning_args)
    assert_allclose(old_site_draws, field[:2], atol=1e-4)
