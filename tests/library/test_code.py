"""Source expressions and runtime source extraction."""

import ast
import operator
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bugs2pymc.library import build_runtime_source, get_runtime_names
from bugs2pymc.library.code import make_call, make_literal, make_name, make_runtime_name

OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv, "**": operator.pow}
LEAVES = st.sampled_from([(make_name("a"), "a"), (make_literal(2), "2"), (make_literal(-1.5), "(-1.5)")])


def combine_expressions(operands):
    binary_expressions = st.tuples(operands, st.sampled_from(sorted(OPERATORS)), operands).map(
        lambda t: (OPERATORS[t[1]](t[0][0], t[2][0]), f"({t[0][1]} {t[1]} {t[2][1]})")
    )
    return binary_expressions | operands.filter(lambda p: p[0].value is None).map(lambda p: (-p[0], f"(-{p[1]})"))


@settings(derandomize=True, database=None, deadline=None)
@given(st.recursive(LEAVES, combine_expressions, max_leaves=8))
def test_printed_code_parses_as_if_fully_parenthesised(pair):
    code, parenthesised_text = pair
    assert ast.dump(ast.parse(code.text)) == ast.dump(ast.parse(parenthesised_text))


@pytest.mark.parametrize(
    ("code", "text"),
    [
        (make_name("a") ** -2 * (make_name("b") + 1), "a ** (-2) * (b + 1)"),
        (np.float64(2) * make_name("a"), "2.0 * a"),
        ((make_name("a") + 1)[..., 1:, None], "(a + 1)[..., 1:, None]"),
        (make_name("a")[: make_name("n") - 1], "a[:n - 1]"),
        (make_call("f", "x", 1e-6, -np.inf, dims=("i",)), "f('x', 1e-06, -np.inf, dims=('i',))"),
    ],
)
def test_code_is_formatted_as_expected(code, text):
    assert code.text == text


def test_dependencies_propagate_and_include_transitive_definitions():
    code = make_call("f", shape=(1 + make_call(make_runtime_name("gamma_logp"), make_name("x"))[0],))
    defined_names = [node.name for node in ast.parse(build_runtime_source(code.dependencies)).body]
    assert sorted(defined_names) == ["cast_to_float64", "gamma_logp", "mask_logp", "xlogy"]


def test_runtime_source_is_self_contained():
    source = (
        "import numpy as np\nimport pymc as pm\nimport pytensor\nimport pytensor.tensor as pt\n\n\n"
        + build_runtime_source(get_runtime_names())
    )
    lint_result = subprocess.run(
        [sys.executable, "-m", "ruff", "check", "--isolated", "--select=F", "-"],
        input=source,
        text=True,
        capture_output=True,
    )
    assert lint_result.returncode == 0, lint_result.stdout
    assert {node.name for node in ast.parse(source).body[4:]} == get_runtime_names()
