"""The statement-by-statement translation is correct, readable, and compatible with the PyMC API."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from ruff import find_ruff_bin

from bugs2pymc import semantics
from bugs2pymc.errors import BugsError, Source
from bugs2pymc.translation import to_pymc, translate_model, translate_without_data
from tests.codegen import models
from tests.codegen.densities import (
    PYTHON_MODE,
    build_pymc_model,
    compute_initial_point,
    compute_numpy_log_density,
    evaluate_nodes_and_density,
    find_inconsistent_deterministics,
)

# PyTensor 3.3 evaluates a function of literals, such as log(10), in float32. 1e-12 is the default of `approx`.
LITERAL_ERROR = 1e-6 if pt.sqrt(2.0).dtype == "float32" else 1e-12
SNAPSHOT_DIRECTORY = Path(__file__).parent / "snapshots"
REGRESSION_SOURCE = """model {
  for (i in 1:N) { y[i] ~ dbin(p[i], n[i])  logit(p[i]) <- a[group[i]] + b * x[i] }
  for (j in 1:J) { a[j] ~ dnorm(0, 0.1) }
  b ~ dnorm(0, 1)
}"""


def load_regression(row_count):
    rng = np.random.default_rng(0)
    data = {
        "N": row_count,
        "J": 3,
        "n": np.full(row_count, 4),
        "y": rng.integers(5, size=row_count),
        "x": rng.normal(size=row_count),
    }
    return semantics.load_model(REGRESSION_SOURCE, data | {"group": np.arange(row_count) % 3 + 1}, dialect="jags")


def load_statements(text, data=None):
    return semantics.load_model(f"model {{ {text} }}", data, dialect="jags")


def extract_docstring(model):
    return " ".join(translate_model(model).source.split('"""')[1].split())


def assert_matches_interpreter(model, pymc_model, seed=1):
    values, density = evaluate_nodes_and_density(pymc_model, model.graph, compute_initial_point(pymc_model, seed))
    assert np.isfinite(density)
    assert density == pytest.approx(compute_numpy_log_density(model.graph, values), rel=1e-9, abs=LITERAL_ERROR)
    assert not find_inconsistent_deterministics(model.graph, values)


@pytest.mark.parametrize("name", models.MODELS)
def test_nodes_and_density_match_interpreter(name):
    model = models.load_example(name)
    pymc_model = to_pymc(model)
    defined_names = {statement.target.name for statement in (*model.graph.statements, *model.graph.constants)}
    assert defined_names - set(pymc_model.named_vars) <= {"c"}  # the censoring indicator has become bounds
    assert_matches_interpreter(model, pymc_model)


def test_source_passes_ruff(tmp_path):
    for number, name in enumerate(models.MODELS):
        translate_model(models.load_example(name)).write_files(tmp_path / f"model{number}.py")
    for command in (["check"], ["format", "--check"]):
        process = subprocess.run(
            [find_ruff_bin(), *command, "--isolated", "--no-cache", tmp_path], capture_output=True, text=True
        )
        assert process.returncode == 0, process.stdout


@pytest.mark.parametrize("case", sorted(SNAPSHOT_DIRECTORY.iterdir()), ids=lambda path: path.name)
def test_source_matches_snapshot(case):
    source = translate_model(semantics.load_model(case / "model.bug", case / "data.R")).source
    if os.environ.get("UPDATE_SNAPSHOTS"):
        (case / "expected.txt").write_text(source, encoding="utf-8")
    assert source == (case / "expected.txt").read_text(encoding="utf-8")


def test_written_file_is_standalone(tmp_path):
    model = models.load_example("missing responses and covariates")
    translate_model(model).write_files(tmp_path / "mine.py")
    source, namespace = (tmp_path / "mine.py").read_text(), {"__file__": str(tmp_path / "mine.py"), "__name__": "mine"}
    exec(source, namespace)
    imported_modules = {
        line.split()[1].partition(".")[0] for line in source.splitlines() if line.startswith(("import ", "from "))
    }
    assert imported_modules <= {"json", "pathlib", "warnings", "numpy", "pytensor", "pymc", "arviz"}
    assert_matches_interpreter(model, namespace["build_model"](namespace["load_data"]()))


def test_translating_does_not_import_pymc():
    script = (
        "import sys; from bugs2pymc import semantics, translation;"
        "translation.translate_model(semantics.load_model('model { a ~ dnorm(0, 1) }'));"
        "assert not {'pymc', 'pytensor', 'arviz'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_source_is_independent_of_data_size():
    small_model, large_model = load_regression(6), load_regression(100_000)
    assert translate_model(small_model).source == translate_model(large_model).source
    other_model = load_regression(11)
    assert_matches_interpreter(other_model, build_pymc_model(translate_model(small_model).source, other_model.data))


def test_conflicting_bugs_names_are_translated():
    names = [
        "a.b",
        "a_b",
        "lambda",
        "lambda_log__",
        "pm",
        "np",
        "pt",
        "len",
        "int",
        "l",
        "I",
        "coords",
        "mask_logp",
        "a.",
    ]
    text = "lambda ~ dexp(1)  " + " ".join(f"{name} ~ dnorm(lambda, 1)" for name in names if name != "lambda")
    text += f"  for (draw in 1:2) {{ chain[draw] ~ dnorm({' + '.join(names)} + draw, 1) }}  y ~ dnorm(sum(chain), 1)"
    pymc_model = to_pymc(load_statements(text, {"y": 1}))
    assert {variable.name for variable in pymc_model.free_RVs} == {*names, "chain_", "lambda_log_"} - {"lambda_log__"}
    assert not {"chain", "draw"} & set(pymc_model.coords)
    point = dict.fromkeys((variable.name for variable in pymc_model.free_RVs), 1.0) | {"chain_": np.array([15.0, 16.0])}
    _, density = evaluate_nodes_and_density(pymc_model, load_statements(text, {"y": 1}).graph, point)
    assert density == pytest.approx(-1 - 16 * np.log(2 * np.pi) / 2 - 30**2 / 2)


def test_comments_and_file_names_cannot_inject_code():
    text = 'model {\n  # """\x0c\u2028raise SystemExit(1) \\\n  a ~ dnorm(0, 1) /* one\nraise SystemExit(2) */\n}'
    source = translate_model(semantics.load_model(Source('"""\nraise SystemExit(3)\n"""\\', text))).source
    assert list(build_pymc_model(source, {}).named_vars) == ["a"]
    assert "# raise SystemExit(2)" in source


def test_initval_is_set_only_where_default_is_infeasible():
    text = "p ~ dunif(0, 1)  q ~ dbeta(1, 4)  for (i in 1:3) { z[i] ~ dbern(q)  y[i] ~ dbin(z[i] * p, 5) }"
    model = load_statements(text, {"y": [2, 0, 1]})
    pymc_model = build_pymc_model(translate_model(model).source, model.data)
    assert [
        variable.name
        for variable, initial_value in pymc_model.rvs_to_initial_values.items()
        if initial_value is not None
    ] == ["z"]
    assert_matches_interpreter(model, pymc_model, seed=None)


def test_table_of_discrete_initial_values_is_optional():
    text = "for (i in 1:2) { z[i] ~ dbern(0.3)  y[i] ~ dbern(z[i] * s[i] + (1 - z[i]) * (1 - s[i])) }"
    model = load_statements(f"{text}  v ~ dnorm(sum(z), 1)", {"s": [1, 0], "y": [1, 1], "v": 0})
    translation = translate_model(model)
    assert_matches_interpreter(model, build_pymc_model(translation.source, translation.data), seed=None)
    assert build_pymc_model(translation.source, model.data).free_RVs


def test_default_initial_value_on_boundary_is_replaced():
    pymc_model = to_pymc(
        load_statements("b ~ dgamma(2, 1) T(0.5, 2)  y ~ dnorm(b, 1)", {"y": 1})
    )  # PyMC's is the mean, 2
    assert np.isfinite(pymc_model.compile_logp()(pymc_model.initial_point()))


def test_initvals_can_be_omitted_as_documented():
    model = load_statements("top ~ dgamma(1, 1)  m ~ dnorm(0, 1)  y ~ dunif(m, top)", {"y": 3})
    assert "initval for top" in extract_docstring(model)
    namespace = {"__name__": "translation"}
    exec(translate_model(model).source, namespace)
    pymc_model = namespace["build_model"](model.data, use_initvals=False)
    assert [variable.name for variable in pm.do(pymc_model, {"m": 0.0}).free_RVs] == ["top"]


@pytest.mark.parametrize(
    "text",
    [
        "top ~ dgamma(1, 1)  y ~ dunif(m - 1, top)",
        "top ~ dweib(2, 1)  y ~ dunif(m - 1, top)",
        "top ~ dgamma(1, 1) T(0.5, )  y ~ dunif(m - 1, top)",
        "for (i in 1:2) { n[i] ~ dpois(1) }  y ~ dbin(ilogit(m), n[1] + n[2])",
    ],
)
def test_to_pymc_keeps_feasible_initial_point_after_intervention(text):
    model = load_statements(f"m ~ dnorm(0, 1)  {text}", {"y": 3})
    assert "initval" in extract_docstring(model)
    pymc_model = pm.do(to_pymc(model), {"m": 0.0})
    assert np.isfinite(pymc_model.compile_logp()(pymc_model.initial_point()))


def test_repeated_ragged_loop_is_computed_once():
    text = """for (i in 1:2) { for (j in 1:(2 * n[i])) { a[i, j] ~ dnorm(0, 1)  c[i, j] ~ dnorm(b[i, j + 1], 1) }
    for (j in 2:(2 * n[i] + 1)) { b[i, j] ~ dnorm(a[i, j - 1], 1) } }"""
    source = translate_model(load_statements(text, {"n": [1, 3]})).source
    assert source.count("np.array(") == 2
    other_model = load_statements(text, {"n": [4, 2]})
    assert_matches_interpreter(other_model, build_pymc_model(source, other_model.data))


def test_rank_at_known_index_needs_no_helper():
    text = "for (k in 1:4) { d[k] ~ dnorm(k * (3 - k), 1)  r[k] <- rank(d[], k) }  s <- rank(d[], 2)"
    model = load_statements(text, {})
    assert "Helpers" not in translate_model(model).source
    assert_matches_interpreter(model, to_pymc(model))


def test_sizes_are_symbolic_or_documented_as_hardcoded():
    text = """p ~ ddirch(rep(2, K))  s <- sort(2 * p)  n ~ dmulti(p, 4)
    for (i in 1:2) { z[i, first[i]] ~ dnorm(s[1], 1) }"""
    first_model, other_model = (
        load_statements(text, {"K": len(n), "n": n, "first": first})
        for n, first in (([1, 3], [1, 2]), ([1, 1, 2], [5, 1]))
    )
    assert "translate again" not in extract_docstring(first_model)
    assert_matches_interpreter(other_model, build_pymc_model(translate_model(first_model).source, other_model.data))
    product_model = load_statements(
        "b ~ dmnorm(c(0, 0), X)  mu <- X %*% b  v <- X[, 1] * b[1] + X[1, ]", {"X": np.eye(2)}
    )
    assert "the size of v." in extract_docstring(product_model)
    assert "the loop over i has at most one iteration" in extract_docstring(
        models.load_example("loops of one iteration")
    )


def test_tool_directives_in_comments_are_quoted():
    source = translate_model(load_statements("\n# fmt: off\na ~ dnorm(0, 1) # type: 1 is the control # noqa\n")).source
    assert "# 'fmt': off" in source
    assert "# 'type': 1 is the control # 'noqa'" in source


def test_summary_excludes_partially_observed_arrays():
    assert (
        'REPORTED = ["m"]'
        in translate_model(
            load_statements("m ~ dnorm(0, 1)  for (i in 1:2) { y[i] ~ dnorm(m, 1) }", {"y": [1, np.nan]})
        ).source
    )


def test_cut_warns_and_omits_main_block():
    model = load_statements("a ~ dnorm(0, 1)  b <- cut(a)  y ~ dnorm(b, 1)", {"y": 1})
    assert "__main__" not in translate_model(model).source
    with pytest.warns(UserWarning, match="cut"):
        to_pymc(model)


def test_model_supports_pymc_predictive_and_intervention_apis():
    model = load_regression(6)
    options = {"compile_kwargs": {"mode": PYTHON_MODE}}
    with to_pymc(model) as pymc_model:
        idata = pm.sample_prior_predictive(5, random_seed=0, **options)
        idata["posterior"] = idata["prior"]
        pm.compute_log_likelihood(idata, progressbar=False, **options)
        assert idata["log_likelihood"]["y"].shape == (1, 5, 6)
        new_data = {"x": [0.0, 1.0], "group": [3, 1], "n": [0, 9], "y_data": [0.0, 0.0]}
        pm.set_data(new_data, coords={"i": [1, 2]})
        predictions = pm.sample_posterior_predictive(idata, var_names=["p", "y"], progressbar=False, **options)
    a = idata["posterior"]["a"].sel(j=3)
    np.testing.assert_allclose(predictions["posterior_predictive"]["p"].sel(i=1), 1 / (1 + np.exp(-a)))
    assert not predictions["posterior_predictive"]["y"].sel(i=1).any()
    assert [variable.name for variable in pm.do(pymc_model, {"b": 0.0}).free_RVs] == ["a"]


def test_without_data_shapes_are_symbolic():
    model, translation = load_regression(7), translate_without_data(REGRESSION_SOURCE)
    assert translation.data is None
    pymc_model = build_pymc_model(translation.source, model.data)
    assert [variable.name for variable in pymc_model.observed_RVs] == ["y"]
    assert_matches_interpreter(model, pymc_model)
    with pytest.raises(ValueError, match="translate again"):
        build_pymc_model(translation.source, {**model.data, "b": 1})


def test_without_data_large_indices_and_shape_parameters_are_supported():
    text = "m ~ dgamma(a - 1, 1)  for (i in 1:N) { u[i] ~ dnorm(m, 1)  y[i] ~ dnorm(u[i], 1) }  one <- u[20]"
    model = load_statements(text, {"a": 3, "N": 21, "y": np.ones(21)})
    assert_matches_interpreter(
        model, build_pymc_model(translate_without_data(f"model {{ {text} }}").source, model.data)
    )


def test_prior_only_model_observes_or_rejects_supplied_data():
    text = "m ~ dnorm(0, 1)  for (i in 1:2) { y[i] ~ dnorm(m, 1) }"
    model, source = load_statements(text, {"y": [1, 2]}), translate_without_data(f"model {{ {text} }}").source
    assert_matches_interpreter(model, build_pymc_model(source, model.data))
    with pytest.raises(ValueError, match="translate again"):
        build_pymc_model(source, {"m": 1})
    with pytest.raises(ValueError, match="translate again"):
        build_pymc_model(translate_without_data("model { u ~ dexp(1)  x ~ dround(u, 0) }").source, {"x": 1})


def test_without_data_placeholder_extents_are_not_hardcoded():
    text = "m ~ dnorm(sum(x) / length(x) + sum(w[1:2]), 1)  y ~ dnorm(m, 1)"
    model = load_statements(text, {"x": [1, 2, 6], "w": [1, 1, 50], "y": 1})
    assert_matches_interpreter(
        model, build_pymc_model(translate_without_data(f"model {{ {text} }}").source, model.data)
    )
    product_source = translate_without_data("model { for (j in 1:P) { b[j] ~ dnorm(0, 1) }  mu <- X %*% b }").source
    assert build_pymc_model(product_source, {"P": 2, "X": np.ones((3, 2))}).coords["mu_index"] == (1, 2, 3)


def test_vectors_of_dynamic_length_are_concatenated():
    model = load_statements("for (i in 1:3) { v[i] ~ dnorm(i, 1) }  w <- c(v, v[1], 4)")
    assert_matches_interpreter(model, to_pymc(model))


def test_without_data_ragged_model_is_rejected():
    with pytest.raises(BugsError, match="depends on its data"):
        translate_without_data("model { for (i in 1:N) { for (k in 1:n[i]) { y[i, k] ~ dnorm(0, 1) } } }")


def test_interpolation_supports_tables_of_dynamic_length():
    text = "model { a ~ dflat()  y ~ dnorm(interp.lin(a, xs, ys), 1) }"
    model = to_pymc(semantics.load_model(text, {"xs": [0, 1, 3], "ys": [5, 7, 3], "y": 4}))
    assert model.compile_logp(mode="FAST_COMPILE")({"a": 2.0}) == pytest.approx(-0.5 - np.log(2 * np.pi) / 2)
