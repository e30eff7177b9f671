"""Tests random expressions, compiled with all rewrites, against the same calls in NumPy."""

import numpy as np
import pytest

from bugs2pymc.native import jit
from tests.native.models import compile_body, estimate_gradient

SHAPES = [(), (3,), (9,), (200,), (9, 3), (3, 9), (200, 3), (2, 9, 3)]
UNARY_TEMPLATES = [
    "-{0}",
    "1 - {0}",
    "abs({0})",
    "{0} ** 2",
    "m.exp(m.tanh({0}))",
    "1 / (1 + m.exp(-m.tanh({0})))",
    "m.log({0} ** 2 + 0.5)",
    "m.log(1 - 0.9 / (1 + m.exp(m.tanh({0}))))",
    "m.sqrt(1 + {0} ** 2)",
    "m.floor({0} + 0.123)",
    "2.5 * {0}",
]
BINARY_TEMPLATES = [
    "{0} + {1}",
    "{0} - {1}",
    "{0} * {1}",
    "{0} / (1 + {1} ** 2)",
    "m.maximum({0}, {1} + 0.01)",
    "m.where({0} > 0.1, {0}, {1})",
    "m.where({1} > 0.1, m.exp(m.tanh({0})), m.exp(m.tanh({1})))",
    "m.log(m.exp(m.tanh({0})) * (0.1 + abs({1})))",
]


def generate_program(rng):
    """Return a random model body, its data, a position, and NumPy's log density and `last` output there.

    The body's expressions run with `m` bound to either NumPy or PyTensor.
    """
    data, names, lines = {}, [], []
    scope = {"m": np, "d": data}

    def add_data(array):
        data[f"k{len(data)}"] = array
        return f"d['k{len(data) - 1}']"

    def generate_index(length, count):
        values = rng.integers(-length, length, count)
        values = np.sort(values) if rng.random() < 0.5 else values
        return add_data(values) if rng.random() < 0.7 else str(values.tolist())

    def generate_expression():
        a, b = rng.choice(names[-6:]), rng.choice(names)
        shape = np.shape(scope[a])
        axis = int(rng.integers(len(shape))) if shape else 0
        index_prefix = ":, " * axis
        choices = [
            rng.choice(UNARY_TEMPLATES).format(a),
            rng.choice(BINARY_TEMPLATES).format(a, b),
            rng.choice(BINARY_TEMPLATES).format(b, a),
        ]
        if rng.random() < 0.15:
            return rng.choice(BINARY_TEMPLATES).format(a, add_data(rng.normal(size=shape).round(1)))
        if shape and rng.random() < 0.5:
            choices = [
                f"{a}[{index_prefix}{generate_index(shape[axis], rng.choice([1, 3, 9, 200]))}]",
                f"{a}[{index_prefix}{rng.choice(['1:', '::-1', '::2', '0', 'None', '-1:'])}]",
                f"m.{rng.choice(['sum', 'max', 'cumsum', 'mean'])}({a}, axis={axis})",
                f"m.concatenate([{a}, {b}], axis={axis})",
                f"m.concatenate([{a}.ravel(), {b}.ravel()])",
                f"m.stack([{a}, {a} * {b}], axis={axis})",
                f"{a}.T",
            ]
        return rng.choice(choices)

    for variable_index in range(3):
        names.append(f"x{variable_index}")
        scope[names[-1]] = rng.normal(size=SHAPES[rng.integers(len(SHAPES))])
        lines.append(f"x{variable_index} = pm.Flat('x{variable_index}', shape={scope[names[-1]].shape})")
    while len(names) < 30:
        text = generate_expression()
        try:
            value = np.asarray(eval(text, scope))
        except ValueError:  # the shapes are incompatible
            continue
        if 0 < value.size < 3000 and abs(value).max() < 100:
            names.append(f"v{len(names)}")
            scope[names[-1]] = value
            lines.append(f"{names[-1]} = {text}")
    expected_logp = 0
    for name in names[5::3]:
        term = f"{add_data(rng.normal(size=scope[name].shape))} * {name}" if rng.random() < 0.6 else name
        lines.append(f"pm.Potential('p{name}', {term})")
        expected_logp += eval(term, scope).sum()
    lines.append(f"pm.Deterministic('last', {names[-1]})")
    position = np.concatenate([scope[name].ravel() for name in names[:3]])
    return "\n".join(["m = pt", *lines]), data, position, expected_logp, scope[names[-1]].ravel()


@pytest.mark.parametrize("seed", range(24))
def test_values_match_numpy_and_gradient_matches_finite_differences(seed, monkeypatch):
    if seed % 2:
        monkeypatch.setattr(jit, "get_lane_count", lambda: 4)
    body, data, x, expected_logp, expected_output = generate_program(np.random.default_rng(seed))
    density = compile_body(body, data, ["last"])
    logp, gradient = density.logp_grad(x)
    assert logp == pytest.approx(expected_logp, rel=1e-10, abs=1e-9)
    assert density.expand(x)["last"][0] == pytest.approx(expected_output, rel=1e-10, abs=1e-11)
    assert gradient == pytest.approx(
        estimate_gradient(density, x, 1e-7), rel=1e-4, abs=1e-7 * (abs(expected_logp) + 1e3)
    )
