"""Dialect inference, models embedded in other text, and error messages for invalid data."""

import json
import os
from pathlib import Path

import pytest

from benchmarks.fuzz import fuzz_readers
from bugs2pymc.data import parse_set_option, read_inputs
from bugs2pymc.errors import BugsError
from tests.syntax import snapshots

WINBUGS_LIST, R_DUMP, R_DPUT = "list(N = 3)", "N <- 3", "list(N = 3L)"
AMBIGUOUS_LIST = "list(Y = structure(c(1, 2, 3, 4), .Dim = c(2, 2)))"
ROW_MAJOR, COLUMN_MAJOR = [[1, 2], [3, 4]], [[1, 3], [2, 4]]


def make_model(statement=""):
    return f"model {{ for (i in 1:N-1) {{ Y[i, 1] ~ dexp(1) }} {statement} }}"


@pytest.mark.parametrize(
    ("statement", "data", "dialect"),
    [
        ("", {"N": 3}, None),
        ("", WINBUGS_LIST, "winbugs"),
        ("", "N[]\n3\nEND", "winbugs"),
        ("", R_DUMP, "jags"),
        ("", R_DPUT, "jags"),
        ("", [WINBUGS_LIST, R_DUMP], None),
        ("a <- 2^2", WINBUGS_LIST, "jags"),
        ("a <- rank(v)", WINBUGS_LIST, "jags"),
        ("a <- rank(v, 1)", R_DUMP, "winbugs"),
        ("a ~ dflat()", R_DUMP, "winbugs"),
        ("a ~ dexp(1) C(1, )", None, "winbugs"),
        ("a ~ dflat() b <- a > 0", R_DUMP, "jags"),
        ("a ~ dflat() b <- a > 0", None, None),
        ("a ~ dexp(1 / 2)", None, "jags"),
        ("a ~ dexp(1 / 2)", WINBUGS_LIST, "winbugs"),
        ("a ~ dnorm(-1, 1) I(0, )", None, None),
    ],
)
def test_dialect_is_inferred_from_model_and_data(statement, data, dialect):
    inputs = read_inputs(make_model(statement), data)
    assert inputs.dialect == dialect
    assert [ambiguity.span.text for ambiguity in inputs.ambiguities] == ["1:N-1"]


def test_data_format_takes_precedence_over_inits_format():
    assert read_inputs(make_model(), {"N": 3}, "list(a = 1)").dialect == "winbugs"
    assert read_inputs(make_model(), R_DUMP, "list(a = 1)").dialect == "jags"


def test_list_without_dialect_syntax_has_ambiguous_order():
    inputs = read_inputs("model { a <- Y[1, 2] }", AMBIGUOUS_LIST)
    assert inputs.dialect is None
    assert [ambiguity.winbugs for ambiguity in inputs.ambiguities] == ["Y is filled by rows"]
    assert [inputs.resolve_dialect(dialect).data["Y"].tolist() for dialect in ("jags", "winbugs")] == [
        COLUMN_MAJOR,
        ROW_MAJOR,
    ]


def test_symmetric_array_is_not_ambiguous():
    assert read_inputs("model { a <- Y[1, 2] }", AMBIGUOUS_LIST.replace("3", "2")).ambiguities == ()


@pytest.mark.parametrize("dialect", ["jags", "winbugs"])
def test_file_syntax_determines_array_order(dialect):
    for data, expected in (
        (AMBIGUOUS_LIST.replace("(c(1", "(.Data = c(1"), ROW_MAJOR),
        (AMBIGUOUS_LIST.replace("2)", "2L)"), COLUMN_MAJOR),
    ):
        assert read_inputs(make_model(), data, dialect=dialect).resolve_dialect(dialect).data["Y"].tolist() == expected


BODY = "for (i in 1:N) { y[i] ~ dnorm(mu, 1) } # it's }\n mu ~ dnorm(0, 1)"
MODEL = f"model {{\n{BODY}\n}}"
DATA = "list(N = 2, y = c(5, 6))"


def to_lists(arrays):
    return {name: values.tolist() for name, values in arrays.items()}


@pytest.mark.parametrize(
    "text",
    [
        f"{MODEL}\n{DATA}\nlist(mu = 1)\nlist(mu = 2)",
        f"{MODEL}\n# data\n{DATA}\nlist(mu = 1) list(mu = 2)",
        f"{MODEL}\nlist(N = 2)\nlist(y = c(5, 6))\nlist(list(mu = 1), list(mu = 2))",
        f"Smith's model: y ~ Normal\n\n{MODEL}\nData \u2192{DATA}\u2190\nInits (chain 1) list(mu = 1)\nlist(mu = 2)\n"
        "Results\nnode mean\nmu 5.1\ny[1] 5",
        f"INITS\nlist(mu = 1)\nlist(mu = 2)\nDATA\nlist(N = 2)\ny[]\n5\n6\nEND\n{MODEL}",
        f"{MODEL}\n# Data\nN <- 2\ny <- c(5, 6)\n# Initial values\nmu <- 1\nmu <- 2",
    ],
)
def test_model_data_and_inits_are_split_from_one_file(text):
    dialect_inputs = read_inputs(text).resolve_dialect("jags")
    assert to_lists(dialect_inputs.data) == {"N": 2, "y": [5, 6]}
    assert list(map(to_lists, dialect_inputs.inits)) == [{"mu": 1}, {"mu": 2}]
    assert dialect_inputs.program.source.text.strip() == MODEL
    assert dialect_inputs.program.model[0].span.line == text[: text.index("for (")].count("\n") + 1


def test_explicit_values_override_embedded_values():
    text = f"{MODEL}\nData\n{DATA}\nInits\nlist(mu = 1)"
    dialect_inputs = read_inputs(text, "y <- c(7, 8)", [{"mu": 3}, {"mu": 4}]).resolve_dialect("jags")
    assert to_lists(dialect_inputs.data) == {"N": 2, "y": [7, 8]}
    assert list(map(to_lists, dialect_inputs.inits)) == [{"mu": 3}, {"mu": 4}]
    assert to_lists(read_inputs(MODEL, text).resolve_dialect("jags").data) == {"N": 2, "y": [5, 6]}


@pytest.mark.parametrize(
    "script",
    [
        f"library(R2jags)\ninits <- function() {{ list(mu = 0) }}\nmodel <- function() {{\n{BODY}\n}}\njags(d, inits)",
        f'# the "model {{" below\ntext = "\n# a comment\n{MODEL}\n"\nfit <- jags.model(textConnection(text))',
        f'sink("model.txt")\ncat("{MODEL}", fill = TRUE)\nsink()\ndata <- list(y = y)',
        f"fit <- function() {{\n  model <- function() {{\n{BODY}\n}}\n  jags(model)\n}}",
        f"code <- nimbleCode({{\n{BODY}\n}})",
    ],
)
def test_model_is_extracted_from_an_r_script(script):
    program = read_inputs(script).resolve_dialect("jags").program
    assert program.model == read_inputs(MODEL).resolve_dialect("jags").program.model
    assert program.model[0].span.line == script[: script.index("for (")].count("\n") + 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: read_inputs(3), "must be a path or BUGS text, not int"),
        (lambda: read_inputs(MODEL, [1, 2]), "must be a mapping, a data frame or a path, not int"),
        (lambda: read_inputs(MODEL, dialect="stan"), "choose jags or winbugs"),
        (lambda: read_inputs(Path(__file__).parent), "cannot read"),
        (lambda: read_inputs(Path(__file__).with_name("test_input.py")), "did you mean test_inputs.py"),
        (lambda: parse_set_option("20"), "expected NAME=VALUE"),
        (lambda: parse_set_option("y=1,2"), r"put several values in c\("),
    ],
)
def test_invalid_arguments_are_rejected(call, message):
    with pytest.raises(BugsError, match=message):
        call()


@pytest.mark.parametrize("case", sorted((Path(__file__).parent / "bad").glob("*.txt")), ids=lambda path: path.stem)
def test_data_error_matches_snapshot(case, tmp_path, monkeypatch):
    files = {"model.bug": "model { s <- f(N, x, y, Y) }"} | snapshots.read_sections(case)
    files.pop("error", None)
    monkeypatch.chdir(tmp_path)
    for name, text in files.items():
        Path(name).write_text(text, encoding="utf-8")
    with pytest.raises(BugsError) as exception_info:
        read_inputs("model.bug", list(files)[1:]).resolve_dialect("jags")
    snapshots.assert_matches_snapshot(case, exception_info.value.format_message())


def test_fuzzed_files_parse_or_raise_bugs_error(tmp_path):
    outcome_counts = fuzz_readers(tmp_path, range(2500))
    assert outcome_counts["read"] > 100
    assert outcome_counts["refused"] > 100


@pytest.mark.skipif("BUGS2PYMC_CORPUS" not in os.environ, reason="needs the corpus")
def test_no_corpus_case_has_a_misdetected_dialect():
    suites = ("course", "language", "jags-classic", "openbugs", "geobugs", "field", "traps", "hard")
    paths = [path for suite in suites for path in Path(os.environ["BUGS2PYMC_CORPUS"], suite).glob("*/case.json")]
    assert paths
    for path in paths:
        case = json.loads(path.read_text(encoding="utf-8"))
        data, inits = ([path.parent / name for name in case[kind]] for kind in ("data", "inits"))
        inputs = read_inputs(path.parent / case["model"], data, inits)
        assert inputs.dialect in (case["dialect"], None), path
        assert inputs.dialect or not inputs.ambiguities, path


def test_empty_file_is_rejected_as_data_but_accepted_as_inits(tmp_path):
    (empty_path := tmp_path / "empty.R").write_text("\n")
    assert read_inputs(make_model(), None, empty_path).resolve_dialect("jags").data == {}
    with pytest.raises(BugsError, match=r"empty\.R is empty"):
        read_inputs(make_model(), empty_path)
