"""Labels of pandas categoricals, beside the 1-based names."""

import pandas as pd
import pymc as pm
import pytest

import bugs2pymc
from bugs2pymc.results.table import Table
from bugs2pymc.semantics import load_model
from tests.results.exact_fits import build_exact_fit, create_rng

MODEL = """model { m ~ dnorm(0, 1)\n for (i in 1:4) { y[i] ~ dnorm(a[region[i]], 1) }
  for (j in 1:3) { a[j] ~ dnorm(m, 1)\n gap[j] <- a[j] - m } }"""
LABELS = ["south", "=<b>north", "east"]
DATA = pd.DataFrame({"y": [0.1, 2, 1, -1], "region": pd.Categorical([*LABELS, "south"], LABELS)})


@pytest.fixture(scope="module")
def fit():
    draws = create_rng().normal(size=(400, 4))
    return build_exact_fit(MODEL, DATA, ("m", "a", "gap"), total=400, m=draws[:, 0], a=draws[:, 1:])


def test_tables_have_labels_beside_names(fit, tmp_path):
    fit.save(tmp_path / "fit.nc")
    table = bugs2pymc.load(tmp_path / "fit.nc").summary()
    assert table["label"].tolist() == ["", *LABELS, *LABELS]
    assert table.loc["a[3]", "mean"] == pytest.approx(fit.draws("a[3]").mean())
    assert fit.intervals("gap[3]")["label"].to_dict() == {"gap[3]": "east"}
    assert "label" not in fit.summary("m")
    assert any(line.split()[:2] == ["a[3]", "east"] for line in repr(fit).splitlines())
    assert Table.from_frame(table).to_records()["a[1]"]["label"] == "south"
    assert Table.from_frame(table).to_csv().splitlines()[3].endswith(",'=<b>north")
    assert "=&lt;b&gt;north" in fit._repr_html_()


def test_plots_have_labels_beside_names(fit):
    assert fit.plot("density", "a[3]").axes[0].get_title() == "a[3] east"
    assert "a[1] south" in [tick.get_text() for tick in fit.plot("caterpillar", "a").axes[0].get_yticklabels()]


def test_an_axis_with_two_meanings_has_no_labels():
    text = """model { for (j in 1:2) { a[j] ~ dnorm(0, 1)\n b[j] ~ dnorm(0, 1)\n c[j] ~ dnorm(0, 1) }
      for (i in 1:2) { y[i] ~ dnorm(a[g[i]] + a[h[i]] + b[g[i]] + c[1], 1) } }"""
    model = load_model(text, {"y": [0, 1], "g": pd.Categorical(["u", "v"]), "h": pd.Categorical(["x", "z"])})
    assert model.axis_labels == {"b": {0: ("u", "v")}}


def test_pymc_model_has_labelled_variables():
    with bugs2pymc.to_pymc(MODEL, DATA):
        prior = pm.sample_prior_predictive(3, random_seed=1, compile_kwargs={"mode": "FAST_COMPILE"})["prior"]
    assert (prior["a_labelled"].sel(a_label_0="east").values == prior["a"].sel(j=3).values).all()
