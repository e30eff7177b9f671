"""An inferred dialect is reported whenever it decides a result."""

import pytest

from bugs2pymc import semantics

R_DUMP, WINBUGS_LIST = "y <- 2\n", "list(y = 2)\n"


def load_model(body, data, dialect=None):
    return semantics.load_model(f"model {{\nm ~ dnorm(0, 1)\ny ~ dnorm(m, 1)\n{body} }}", data, dialect=dialect)


@pytest.mark.parametrize(("data", "dialect"), [(R_DUMP, "jags"), (WINBUGS_LIST, "winbugs")])
@pytest.mark.parametrize(
    ("body", "construct"),
    [
        ("k <- trunc(m)", "trunc(m)"),
        ("for (i in 2:y-1) { k[i] <- m }", "2:y-1"),
        ("k ~ dhyper(3, 3, 5, 1)", "dhyper"),
        ("k ~ dnorm(0, 1) I(m, )", "I(m, )"),
        ("j ~ dpois(1); k <- equals(j / 3, 0.3333333)", "equals"),
    ],
)
def test_inferred_dialect_is_reported(body, construct, data, dialect):
    (note,) = load_model(body, data).notes
    assert all(text in note for text in (construct, f"inferred as {dialect}", "line 4", "--dialect"))
    assert not load_model(body, data, dialect).notes


@pytest.mark.parametrize("body", ["k <- trunc(exp(m))", "j ~ dpois(1); k <- equals(j, 2)", "k <- equals(m, max(m, 0))"])
def test_construct_with_one_meaning_has_no_note(body):
    assert not load_model(body, R_DUMP).notes


def test_fractional_counts_select_winbugs_without_other_evidence():
    model = semantics.load_model("model { m ~ dexp(1); y ~ dpois(m) }", {"y": 1.5})
    assert model.dialect == "winbugs"
    assert "fractional counts" in model.notes[0]
