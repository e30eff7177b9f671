"""Models among other text: `.odc` files, prose, R Markdown, runjags files, and files with several choices."""

import pytest
from typer.testing import CliRunner

import bugs2pymc
from benchmarks.odc_samples import Fold, encode_document
from bugs2pymc import api, semantics
from bugs2pymc.cli.app import app
from bugs2pymc.data import expand_inits, read_inputs
from bugs2pymc.errors import BugsError

BODY = "\n  y ~ dbin(p, n)\n  p ~ dbeta(1, 1)\n"
MODEL = f"model {{{BODY}}}\n"
OTHER_MODEL = MODEL.replace("1, 1", "2, 2")
DATA, INITS = "list(y = 7, n = 20)\n", "list(p = 0.5)\n"
EXPECTED_VALUES = ({"y": 7, "n": 20}, [{"p": 0.5}])


def read_values(model, *sources):
    dialect_inputs = read_inputs(model, *sources).resolve_dialect("jags")
    return dialect_inputs.data, dialect_inputs.inits


def parse_statements(model):
    return read_inputs(model).resolve_dialect("jags").program.model


@pytest.mark.parametrize("is_collapsed", [True, False])
def test_odc_folds_are_expanded_without_their_captions(tmp_path, is_collapsed):
    caption = "click an arrow to open the data"
    nested_fold = Fold(["y = 7, "], "list(y = 0)", not is_collapsed)
    pieces = ["Trial \u2013 one\n", None, MODEL.replace("~", "\u223c"), "Data\n"]
    pieces += [Fold(["list(", nested_fold, "n = 20)"], caption, is_collapsed), "\nInits ", Fold([INITS], caption)]
    (path := tmp_path / "trial.odc").write_bytes(encode_document(pieces))
    assert read_values(path) == read_values(MODEL, path, path) == EXPECTED_VALUES
    assert parse_statements(path) == parse_statements(MODEL)


def test_truncated_odc_file_is_rejected(tmp_path):
    content = encode_document([MODEL, Fold([DATA], "data")])
    for length in range(4, len(content), 7):
        (path := tmp_path / "trial.odc").write_bytes(content[:length])
        with pytest.raises(BugsError, match="truncated or corrupt"):
            read_inputs(path)


@pytest.mark.parametrize(
    "prose",
    [
        "The interval covers {0.3, 0.4}, as does the model {A, B} of the data {1, 2}.",
        "p ~ dunif(0, 1), which has the same density.",
        "With a larger sample:\nn = 40\n  gives a smaller mean",
        "n = 40 gives a smaller mean",
        "y[] is the response: see the list (below) and the students' files /* or",
    ],
)
def test_prose_is_skipped_in_every_position(prose):
    parts = [MODEL, f"Data\n{DATA}", f"Inits\n{INITS}"]
    for index in range(4):
        text = "".join([*parts[:index], f"\n{prose}\n\n", *parts[index:]])
        assert read_values(text) == EXPECTED_VALUES
        assert parse_statements(text) == parse_statements(MODEL)


@pytest.mark.parametrize("header", ["MODEL", "Model\nmodel", "Title\nMODEL 2", "model2", "The code: model"])
def test_model_header_variants_are_read(header):
    assert read_values(f"{header} {{{BODY}}}\n{DATA}{INITS}") == EXPECTED_VALUES


@pytest.mark.parametrize(
    "text",
    [
        f"{MODEL}q <- 1 - p\n{DATA}",
        f"{MODEL}q = 1 -\n p\n}}\n{DATA}",
        f"y ~ dbin(p, n)\n{MODEL}{DATA}",
        f"{MODEL}Data\ny <- c(7, 8)\ny[2] <- NA\n",
    ],
)
def test_statement_outside_the_model_is_not_skipped_as_prose(text):
    with pytest.raises(BugsError, match=r"more text after the end|expected `model \{`|not run as R code"):
        read_inputs(text)


@pytest.mark.parametrize(
    "text",
    [
        f'It\'s "new.\n```{{r a}}\nx <- \'\n```\n`r 1`\n```{{r}}\n#| echo: false\nm <- "{MODEL}"\n```\n',
        f"```r\nm <- '{MODEL}'\n```\nAgain:\n```{{r}}\ncat('{MODEL}')\n```",
        f"```{{r}}\nlibrary(rjags)\n```\n```{{cat, engine.opts = list(file = 'm.txt')}}\n{MODEL}```\n",
        f'\\section{{A}}\n<<fit>>=\nm <- r"({MODEL})"\n@\n',
        f'stan <- "data {{ int y; }} parameters {{ real p; }} model {{ }}"\njags <- "{MODEL}"',
    ],
)
def test_model_is_extracted_from_a_literate_document(text):
    assert parse_statements(text) == parse_statements(MODEL)
    assert read_values(text) == ({}, [])


def test_r_chunks_beside_a_displayed_model_are_not_read():
    text = f"```\n{MODEL}```\n```{{r}}\ndata <- list(y = survey$y)\n```\n"
    assert read_values(text, DATA) == (EXPECTED_VALUES[0], [])
    assert "R script are not run" in read_inputs(text).resolve_dialect("jags").notes[0]


@pytest.mark.parametrize("data", ["y <- c(\n7)\nn <- 20", "The counts are\ny <- 7\nn = 20", "list(n = 20)\ny = 7"])
def test_assignments_without_a_heading_are_not_skipped(data):
    assert read_values(f"{MODEL}{data}")[0] == EXPECTED_VALUES[0]


def test_sentence_about_the_data_does_not_fix_a_parameter():
    with pytest.raises(BugsError, match="cannot tell whether these are data or initial values"):
        read_inputs(f"{MODEL}Data\n{DATA}Rerun on the same data from\n{INITS}")
    assert read_values(f"{MODEL}Data\n{DATA}More data\n{INITS}")[0]["p"] == 0.5


def test_model_assembled_by_r_code_is_refused():
    with pytest.raises(BugsError, match="assembles the model from parts"):
        read_inputs('m <- paste0("model { y ~ dnorm(", mu, ", 1) }")')


def test_several_models_are_listed_and_selected():
    text = f'first <- "{MODEL}"\ncat("{OTHER_MODEL}", file = "second.txt")'
    with pytest.raises(BugsError, match=r"(?s)more than one model.*1  line 1  first\n  2  line 6  second\.txt"):
        read_inputs(text)
    for choice, expected in (("first", MODEL), (2, OTHER_MODEL), ("second.txt", OTHER_MODEL)):
        assert parse_statements(bugs2pymc.select_model(text, choice)) == parse_statements(expected)
    with pytest.raises(BugsError, match="no model called 3"):
        bugs2pymc.select_model(text, 3)


@pytest.mark.parametrize(
    ("text", "choice", "expected_y"),
    [
        (f"{MODEL}{DATA}{OTHER_MODEL}list(y = 3, n = 20)", 2, 3),
        (f"{DATA}{MODEL}list(y = 3, n = 20)\n{OTHER_MODEL}", 2, 3),
        (f"{MODEL}{DATA}{OTHER_MODEL}Inits\n{INITS}", 2, 7),
        (f"{MODEL}list(y = 1,,)\n{OTHER_MODEL}{DATA}", 2, 7),
        (f"{MODEL}{OTHER_MODEL}{DATA}list(y = 3, n = 20)", "1:2", 3),
        (f"{MODEL}Data A\n{DATA}Inits\n{INITS}list(y = 3, n = 20)", 2, 3),
        (f"{MODEL}Data\nlist(n = 20)\nData A\nlist(y = 7)\nData B\nlist(y = 3)", "Data B", 3),
    ],
)
def test_selected_model_gets_its_data(text, choice, expected_y):
    assert read_values(bugs2pymc.select_model(text, choice))[0] == {"y": expected_y, "n": 20}


def test_data_versions_need_a_choice_only_if_they_differ():
    text = f"{MODEL}{DATA}list(y = 3, n = 20)"
    with pytest.raises(BugsError, match="more than one version of the data"):
        read_inputs(text)
    assert read_values(text, {"y": 5})[0] == {"y": 5, "n": 20}
    assert read_values(f"{MODEL}{DATA}{DATA}")[0] == {"y": 7, "n": 20}


def test_model_option_selects_on_the_command_line(tmp_path):
    (path := tmp_path / "models.txt").write_text(f"{MODEL}{DATA}{OTHER_MODEL}{DATA}")
    assert "dbeta(2, 2)" in CliRunner().invoke(app, ["translate", str(path), "--model", "2"]).output


def test_stale_embedded_initial_value_is_ignored_with_a_note():
    model = semantics.load_model(f"model {{{BODY} q <- 1 - p }}\n{DATA}Inits\nlist(p = 0.5, q = 0.1)")
    assert model.notes == ("the initial value for q is ignored: it is not a node defined with ~",)


@pytest.mark.parametrize(
    "text",
    [
        f"{MODEL}data {{\n y <- 7\n n <- 20\n}}\ninits {{\n p <- 0.5\n}}",
        f'data{{\n"y" <- 7\n"n" <- 20\n}}\n{MODEL}inits{{ p = 1 / 2 }}',
        f"text <- '{MODEL}data{{\n{DATA}}}\ninits{{\n{INITS}}}'",
    ],
)
def test_runjags_blocks_are_data_and_inits(text):
    assert read_values(text) == EXPECTED_VALUES


def test_data_block_after_the_model_can_transform_data():
    model = semantics.load_model(f"{MODEL}inits {{ p <- 0.5 }}\ndata {{ n <- y + failures }}", {"y": 7, "failures": 13})
    assert model.graph.arrays["n"].known_values == 20


def test_runjags_monitors_are_the_default():
    text = f"model {{{BODY} #monitor# q[1, 2], dic # note\n}}\n# Monitors # p; y\nmonitor {{\n n\n}}\n{DATA}"
    model = semantics.load_model(text)
    assert api.make_settings(model).monitor == ("q[1, 2]", "p", "y", "n")
    assert api.make_settings(model, monitor="p").monitor == ("p",)


def test_runjags_data_comment_requires_the_data():
    with pytest.raises(BugsError, match="#data# lists y, but the data do not give it"):
        semantics.load_model(f"model {{{BODY} #data# n, y\n #inits# p\n}}", {"n": 20})


def test_runjags_order_tag_that_contradicts_the_notation_is_refused():
    with pytest.raises(BugsError, match="#BUGSdata# cannot change the order"):
        read_inputs(f"{MODEL}data {{ #BUGSdata#\n y <- structure(1:4, .Dim = c(2, 2)) }}")


def test_rng_seeds_of_the_inits_determine_the_default_seed():
    def get_seed(*inits, **options):
        return api.make_settings(semantics.load_model(MODEL, DATA, list(inits)), **options).seed

    assert get_seed('list(.RNG.name = "base::Super-Duper", .RNG.seed = 42)') == 42
    assert get_seed({".RNG.seed": 42}, seed=5) == 5
    seeds = [get_seed({".RNG.seed": 1}, {".RNG.seed": second_seed}) for second_seed in (2, 2, 3)]
    assert seeds[0] == seeds[1] != seeds[2]


def test_inits_function_is_called_for_each_chain():
    assert expand_inits(lambda: {"p": 0.5}, 2) == [{"p": 0.5}] * 2
    fit = bugs2pymc.sample(MODEL, DATA, inits=lambda chain: {"p": chain / 4}, chains=3, seed=1)
    assert [inits["p"] for inits in fit.model.inits] == [0.25, 0.5, 0.75]


TABLE_MODEL = "model {\n  for (i in 1:2) { y[i] ~ dbin(p, n[i]) }\n  p ~ dbeta(1, 1)\n}\n"
TABLE_WITHOUT_END = "Data\ny[] n[]\n7 20\n\nNA 30\n\n"


@pytest.mark.parametrize(
    "text",
    [
        f"{TABLE_WITHOUT_END}The 2 trials are pooled in the end.\n{TABLE_MODEL}Inits\n{INITS}",
        f"{TABLE_MODEL}{TABLE_WITHOUT_END}Initial values\n{INITS}\nnode mean sd\np 0.36 0.1\n",
        f"{TABLE_MODEL}Data\ny[]\n7\nNA\n\nThe sizes:\nn[]\n20\n30\nEND\nInits\n{INITS}",
    ],
)
def test_table_without_end_stops_at_prose(text):
    data, inits = read_values(text)
    assert (data["y"][0], data["n"].tolist(), inits) == (7, [20, 30], [{"p": 0.5}])


@pytest.mark.parametrize("rest", ["missing 40\n", "second site\n9 40\n", "to be checked\nEND\n"])
def test_words_within_a_table_are_an_error(rest):
    with pytest.raises(BugsError, match="expected a number, NA or END"):
        read_values(TABLE_MODEL + TABLE_WITHOUT_END + rest)


def test_trailing_comma_is_accepted_only_where_no_value_can_be_missing():
    data, _ = read_values(TABLE_MODEL + "list(y = structure(.Data = c(7, 8), .Dim = 2, ), n = c(20, 30), )")
    assert data["y"].tolist() == [7, 8]
    with pytest.raises(BugsError, match="expected a value"):
        read_values(TABLE_MODEL + "list(y = c(7, 8, ), n = c(20, 30))")
