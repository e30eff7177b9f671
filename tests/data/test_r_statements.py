"""R data statements evaluate as they do in R, or are refused."""

import json
import shutil
import subprocess

import numpy as np
import pytest

from bugs2pymc.data import read_inputs
from bugs2pymc.errors import BugsError

MODEL = "model { s <- f(N, x, y, rate) }"
VARIABLES = """v <- c(3, 1, 4, 1.5)
w <- c(2, NA, 6, 2)
M <- matrix(1:6, 2)
d <- data.frame(a = 1:2, b = c(5, 7), k = 9)
T <- 3; L1 <- 7
"""
EXPRESSIONS = """-2^2; 2^-1; 2^3^2; -1:2; 1:T-1; 1:2^2; 2 * 1:3; 7 %% -3; -7 %/% 2 * 3; 1 - 2 - 3; 8 / 2 / 2; v - 1
v * 1:2; M / 2; M + 1:2; w > 2; !v == 1; c(L1, L1); c(-T, +1); pi; v[2]; v[-1]; v[c(4, 2)]; v[v > 2]; w[!is.na(w)]; M[5]
M[2, ]; M[, 2:3]; M[-1, -1]; d$b; d$k; d[, 2]; d[2, 1]; as.matrix(d); nrow(d); dim(M); ncol(M); length(M); length(d)
seq(4); seq(5, 2); seq(0, 1, 0.1); seq(10, 1, by = -4); seq(0, 1, length = 5); seq(2, by = 3, length.out = 3)
seq(to = 5, length.out = 2); seq_len(3); seq_along(w); rep(1:2, c(3, 1)); rep(1:3, length.out = 5)
rep(1:2, each = 2, times = 2); sum(v, 2); mean(w); mean(w, na.rm = TRUE); median(v); sd(v); var(v); max(w, na.rm = TRUE)
prod(v); min(M); log(v); log(8, 2); log10(M); exp(w); sqrt(v); abs(-v); floor(-v); ceiling(v); round(c(0.5, 1.5, -2.5))
round(c(0.15, 2.567), 1); cumsum(w); diff(v); rev(v); sort(w); unique(w); t(M); t(v); rowSums(M); colSums(M)
cbind(1, v); cbind(M, 7:8); rbind(M, 7:9); rbind(v, w); diag(2); diag(0.1, 3); diag(v); diag(M); ifelse(w > 2, v, 0)
as.numeric(factor(w)); as.integer(factor(c("b", "a"), levels = c("b", "a"))); as.vector(M); (v - mean(v)) / sd(v)"""


def read_values(text):
    dialect_inputs = read_inputs(MODEL, text).resolve_dialect("jags")
    return {name: values.tolist() for name, values in dialect_inputs.data.items()}, dialect_inputs.notes


@pytest.mark.skipif(not shutil.which("Rscript"), reason="needs R")
def test_expressions_agree_with_r(tmp_path):
    expressions = EXPRESSIONS.replace("\n", "; ").split("; ")
    printer = r"""show <- function(x) cat("[[", toString(dim(x)), "], [", toString(sprintf("%.17g", x + 0)), "]]\n")"""
    (tmp_path / "values.R").write_text("\n".join([VARIABLES, printer, *(f"show({text})" for text in expressions)]))
    output = subprocess.check_output(["Rscript", tmp_path / "values.R"], text=True)
    for expression, line in zip(expressions, output.splitlines(), strict=True):
        dim, numbers = json.loads(line.replace("NA", "NaN"))
        expected = np.reshape(numbers, dim or -1, order="F")
        actual = np.atleast_1d(read_values(f"{VARIABLES}y <- {expression}")[0]["y"])
        np.testing.assert_allclose(actual, expected, rtol=1e-13, strict=False, err_msg=expression)
        assert actual.shape == expected.shape, expression


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("y <- c(2, 4)\nN <- length(y)", {"y": [2, 4], "N": 2}),
        ("y <- c(2, 4)\ny <- y / 2", {"y": [1, 2]}),
        ("y <- c(2, 4)\ndata <- list(y = y /\n 2)", {"y": [1, 2]}),
        ("rm(list = ls())\nlibrary(rjags)\nN <- 2\nv <- 1:2\nlist(y = v + 1)", {"N": 2, "y": [2, 3]}),
        ("y <- c(2, 4)\ninits <- list(x = mean(y))", {"y": [2, 4]}),
        ("# initial population size\nN <- 2\nx.init <- 3", {"N": 2, "x.init": 3}),
        ("list(N = 2)\n# Inits\nlist(x = 1)\nlist(x = 2)\n# counts\nlist(y = 3)", {"N": 2, "y": 3}),
        ("a <- list(N = 1)\nb <- c(a, list(x = a$N + 1))", {"N": 1, "x": 2}),
    ],
)
def test_statements_give_the_data_that_r_would_pass(text, expected):
    assert read_values(text) == (expected, ())


def test_variable_that_only_feeds_a_list_is_not_data():
    values, notes = read_values("deaths <- c(4, 9)\nrate <- c(2, 3)\nair <- list(y = deaths, x = deaths / rate)")
    assert values == {"y": [4, 9], "x": [2, 3]}
    assert notes == ("the R variable rate is not data, because it is not in the list that uses it",)


def test_inits_list_of_a_data_file_serves_as_initial_values():
    text = "y <- c(2, 4)\ninits <- list(list(x = mean(y)), list(x = 0))"
    assert read_inputs(MODEL, text, text).resolve_dialect("jags").inits == [{"x": 3}, {"x": 0}]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y <- c(1, 2 -3)", "is a comma missing"),
        ("y <- 1\n- 2", "expected the end|expected `name <- values`"),
        ("y <- 1:3 + 1:2", "sizes do not match: 3 and 2"),
        ("y <- log(c(1, -1))", "element 2 of this result is not a number"),
        ("v <- 1:2\ny <- v[3]", "indices from 1 to 2"),
        ("v <- 3:4\ny <- v[c(TRUE, TRUE)]", "indices from 1 to 2"),
        ("y <- mean(1, 2)", "too many arguments"),
        ("y <- factor(c('b', 'A'))", "order of the levels"),
        ("y <- 1\nfor (i in 1:3) {\n y <- y * 2\n}", "not run as R code"),
        ("if (FALSE)\n y <- 1", "not run as R code"),
        ("y <- 1\nassign('y', 2)", "not run as R code"),
        ("y <- 1\n2 -> y", "expected `name <- values`"),
        ("y <- system('true')", "`system` is not a function"),
        ("y <- seq(0, 1, 1e-12)", "more than the limit"),
        ("a <- list(p = 1)\n" + "a <- list(p = a, q = a)\n" * 60, "compute more than the limit"),
        ("a <- list(p = 1)\n" + "a <- list(p = a)\n" * 200, "nested more than"),
        ("y <- " + "-(" * 200, "nested more than"),
    ],
    ids=lambda text: text[:30],
)
def test_statement_that_could_be_misread_is_refused(text, message):
    with pytest.raises(BugsError, match=message):
        read_values(text)
