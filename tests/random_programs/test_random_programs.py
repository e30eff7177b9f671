"""Differential tests of the compiler against the scalar interpreter. `RANDOM_PROGRAMS` multiplies the test count."""

import math
import os
from itertools import product
from random import Random

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, assume, given, note, settings
from hypothesis import strategies as st
from pytest import approx
from scipy.integrate import quad

from bugs2pymc import codegen, native, semantics
from bugs2pymc.initialization.initial_point import find_initial_point
from bugs2pymc.ir.editing import get_density_statements
from bugs2pymc.ir.graph import Role
from bugs2pymc.ir.interpreter import ValueStore
from bugs2pymc.transforms import pipeline
from tests.random_programs.generator import generate_program
from tests.random_programs.interpreter import to_list
from tests.transforms.integrals import compute_log_density

DISCRETE_SUPPORTS = {"dbern": (0, 1), "dbin": (0, 1, 2), "dcat": (1, 2, 3)}
# Heuristic: bounds a test's run time. The unit is one joint state, and each quadrature adds `QUADRATURE_COST` states.
MAX_ENUMERATION_COST = 100
QUADRATURE_COST = 10


@pytest.fixture(autouse=True)
def isolated_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BUGS2PYMC_CACHE", str(tmp_path))


def parametrize_programs(example_count):
    """Return a decorator that runs a test on `example_count` programs, one per seed. A failure prints the program."""
    apply_settings = settings(
        max_examples=example_count * int(os.environ.get("RANDOM_PROGRAMS", "1")),
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    return lambda test: apply_settings(
        given(st.integers(0, 2**32).map(lambda seed: generate_program(Random(seed))))(test)
    )


def build_graph(program):
    note(repr(program))
    return semantics.load_model(program.text, program.data, dialect="jags").graph


def get_flat_index(graph, node):
    return np.ravel_multi_index(tuple(np.subtract(node[1:], 1)), graph.arrays[node[0]].shape)


def collect_nodes(graph, statements):
    return {
        (
            statement.target.name,
            *(int(i) + 1 for i in np.unravel_index(flat_index, graph.arrays[statement.target.name].shape)),
        )
        for statement in statements
        for flat_index in statement.target.flat_indices.ravel()
    }


def load_simulated_values(program, graph, selected_nodes):
    values = ValueStore(graph)
    for node in selected_nodes:
        values[node[0]][0, get_flat_index(graph, node)] = program.interpreter.state[node]
    return values


@parametrize_programs(150)
def test_graph_has_the_nodes_and_log_density_of_the_interpreter(program):
    graph, interpreter = build_graph(program), program.interpreter
    values = load_simulated_values(program, graph, interpreter.stochastic_nodes)
    assert collect_nodes(graph, graph.get_stochastic(Role.OBSERVED)) == program.observed
    assert compute_log_density(graph, values) == approx(
        interpreter.compute_log_density(collect_nodes(graph, get_density_statements(graph)))
    )
    for node in interpreter.definitions:
        assert values[node[0]][0, get_flat_index(graph, node)] == approx(interpreter.get_value(node), abs=1e-12)

    # Legalization makes the generated nodes of a recurrence latent, so they contribute to the density.
    legalized_graph = pipeline.legalize(graph)[-1].graph
    density_nodes = program.observed | collect_nodes(legalized_graph, legalized_graph.get_stochastic(Role.LATENT))
    values.graph = legalized_graph
    assert compute_log_density(legalized_graph, values) == approx(interpreter.compute_log_density(density_nodes))


@parametrize_programs(40)
def test_initial_and_recovered_points_have_finite_log_density(program):
    graph, interpreter, rng = build_graph(program), program.interpreter, np.random.default_rng(0)
    rewrites = pipeline.optimize(graph)
    recovered_values = find_initial_point(rewrites[-1].graph, {}, rng)
    for rewrite in reversed(rewrites):
        rewrite.recover(recovered_values, rng)
    latent_nodes = collect_nodes(graph, graph.get_stochastic(Role.LATENT))
    for values in (recovered_values, find_initial_point(graph, {}, rng)):
        interpreter.set_values({node: values[node[0]][0, get_flat_index(graph, node)] for node in latent_nodes})
        assert math.isfinite(interpreter.compute_log_density(latent_nodes | program.observed))


@parametrize_programs(60)
def test_optimized_density_equals_the_marginal_density(program):
    graph, interpreter = build_graph(program), program.interpreter
    latent_nodes = collect_nodes(graph, graph.get_stochastic(Role.LATENT))
    # Reparameterizations add nodes and a Jacobian, and are tested separately: use the last graph without one.
    graphs = [rewrite.graph for rewrite in pipeline.optimize(graph)]
    optimized_graph = [
        graph,
        *(
            rewritten_graph
            for rewritten_graph in graphs
            if collect_nodes(rewritten_graph, rewritten_graph.get_stochastic(Role.LATENT)) <= latent_nodes
        ),
    ][-1]
    retained_nodes = collect_nodes(optimized_graph, optimized_graph.get_stochastic(Role.LATENT))
    discrete_nodes = sorted(
        node for node in latent_nodes - retained_nodes if interpreter.get_distribution(node)[0] in DISCRETE_SUPPORTS
    )
    continuous_nodes = sorted(latent_nodes - retained_nodes - set(discrete_nodes))
    states = list(product(*(DISCRETE_SUPPORTS[interpreter.get_distribution(node)[0]] for node in discrete_nodes)))
    assume(len(states) * (1 + QUADRATURE_COST * len(continuous_nodes)) <= MAX_ENUMERATION_COST)
    actual_log_density = compute_log_density(
        optimized_graph, load_simulated_values(program, optimized_graph, retained_nodes)
    )
    total = 0.0
    for state in states:
        interpreter.set_values(dict(zip(discrete_nodes, state, strict=True)))
        total += _integrate_nodes(interpreter, continuous_nodes, sorted(latent_nodes | program.observed))
    assert actual_log_density == approx(math.log(total), abs=1e-5)


def _integrate_nodes(interpreter, continuous_nodes, density_nodes):
    """Integrate out conditionally independent `continuous_nodes`: each contributes one quadrature as a factor."""
    original_values = {node: interpreter.state[node] for node in continuous_nodes}
    factors = {node: _find_dependents(interpreter, node, density_nodes) for node in continuous_nodes}
    dependent_nodes = {dependent for dependents in factors.values() for dependent in dependents}
    assume(len(dependent_nodes) == sum(map(len, factors.values())))
    total = math.exp(interpreter.compute_log_density(set(density_nodes) - dependent_nodes))
    for node, dependents in factors.items():

        def compute_density(x, node=node, dependents=dependents):
            interpreter.set_values({node: x})
            node_log_density = interpreter.compute_log_density([node])
            return math.exp(interpreter.compute_log_density(dependents)) if node_log_density > -math.inf else 0.0

        distributions = [interpreter.get_distribution(dependent) for dependent in dependents]
        cutpoints = [
            cutpoint for name, args, _ in distributions if name == "dinterval" for cutpoint in to_list(args[1])
        ]
        total *= quad(
            compute_density,
            -15,
            80,
            points=[
                0,
                1,
                5,
                *cutpoints,
                *(lower_bound for *_, lower_bound in distributions if lower_bound is not None),
            ],
        )[0]
        interpreter.set_values(original_values)
    return total


def _find_dependents(interpreter, node, density_nodes):
    """Return `node` and the members of `density_nodes` whose distribution depends on its value."""
    original_distributions = [interpreter.get_distribution(other_node) for other_node in density_nodes]
    value = interpreter.state[node]
    interpreter.set_values({node: value * 0.9})
    changed_nodes = [
        other_node
        for other_node, distribution in zip(density_nodes, original_distributions, strict=True)
        if interpreter.get_distribution(other_node) != distribution
    ]
    interpreter.set_values({node: value})
    return [node, *changed_nodes]


@parametrize_programs(12)
def test_compiled_log_density_and_gradient_match_the_graph(program):
    optimized_graph = pipeline.optimize(build_graph(program))[-1].graph
    generated_model = codegen.generate_model(optimized_graph)
    assume(generated_model.free_variables)
    values = find_initial_point(optimized_graph, {}, np.random.default_rng(0))
    density = native.compile_density(generated_model.source, generated_model.data, generated_model.structural_keys, [])
    x = density.position(
        {
            name: values[access.name][0, access.flat_indices].ravel()
            for name, access in generated_model.free_variables.items()
        }
    )
    continuous_mask = ~density.discrete_mask

    def compute_central_differences(function):
        perturbations = np.eye(density.size)[continuous_mask] * 1e-6
        return (function(x + perturbations) - function(x - perturbations)) / 2e-6

    jacobian = compute_central_differences(
        lambda points: np.hstack([density.expand(points)[name] for name in density.slices])
    )[:, continuous_mask]
    actual_log_density, gradient = density.logp_grad(x)
    assert actual_log_density == approx(
        compute_log_density(optimized_graph, values)[0] + np.linalg.slogdet(jacobian)[1], abs=1e-4
    )
    assert gradient[continuous_mask] == approx(
        compute_central_differences(lambda points: density.logp_grad(points)[0]), rel=1e-3, abs=1e-3
    )
