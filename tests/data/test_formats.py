"""Each format yields the same arrays. `files/` contains the output of R 4.2 for one set of objects."""

import json
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from bugs2pymc.data import parse_set_option, read_inputs
from bugs2pymc.data.entries import merge_entry_sets
from bugs2pymc.data.formats import read_text
from bugs2pymc.errors import BugsError, Source

FIXTURE_DIRECTORY = Path(__file__).parent / "files"
NA = np.nan
MODEL = "model { s <- f(N, y, x, k, flag, Y, A, g, D, Z, series) }"


def read_arrays(data):
    inputs = read_inputs(MODEL, data)
    return inputs.resolve_dialect(inputs.dialect or "jags").data


def assert_arrays_equal(actual, **expected):
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_array_equal(actual[name], np.array(values, dtype=float), strict=True, err_msg=name)


@pytest.fixture
def write_file(tmp_path):
    def write_text(name, text, encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write_text


@pytest.mark.parametrize("name", ["dump.R", "dput.R", "saved.RData", "saved.rds"])
def test_files_written_by_r_are_read(name):
    assert_arrays_equal(
        read_arrays(FIXTURE_DIRECTORY / name),
        N=3,
        y=[1.5, NA, -2],
        k=[1, NA, 3],
        flag=[1, NA, 0],
        Y=[[1, 2], [3, NA], [5, 6]],
        A=[[[1, 7], [3, 9], [5, 11]], [[2, 8], [4, 10], [6, 12]]],
        g=[2, NA, 1],
        D=[[1, 4], [2, 5], [3, 6]],
        Z=[[-1, -1], [0, 0], [1, 1]],
        series=[3, 1, 2],
    )


@pytest.mark.parametrize("name", ["frame.R", "frame.rds", "frame.csv", "frame2.csv", "frame.txt"])
def test_r_data_frame_is_read_as_columns(name):
    assert_arrays_equal(read_arrays(FIXTURE_DIRECTORY / name), y=[1.5, NA, -2], k=[1, NA, 3], g=[2, NA, 1])


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("y <- 5:3", [5, 4, 3]),
        ("'y' <-\n-1:1;", [-1, 0, 1]),
        ("y = c(a = 1, b = -Inf, 2:3) # note", [1, -np.inf, 2, 3]),
        ("`y` <- as.integer(c(1L, NA_integer_))", [1, NA]),
        ("y <- rep(c(1, 2), 2, each = 2)", [1, 1, 2, 2, 1, 1, 2, 2]),
        ("y <- matrix(1:6, ncol = 3, byrow = T)", [[1, 2, 3], [4, 5, 6]]),
        ("y <- array(NA, c(1, 2))", [[NA, NA]]),
        ("y <- numeric(0)", []),
        ("jags.data <- list(y = c(1, 2), .RNG.name = 'base::Super-Duper', .RNG.seed = 3)", [1, 2]),
        ("y <- structure(.Data = c(1, 2, 3, 4), .Dim = c(2, 2))", [[1, 3], [2, 4]]),
        ("list(y = structure(.Data = c(1, 2, 3, 4.0E+00), .\nDim = c(2, 2)),)", [[1, 2], [3, 4]]),
        ("Data\nlist(y = c(1, # first\n 2))", [1, 2]),
        ("y[,2] y[, 1]\n1\n2\n3 NA # last\nEND\n", [[2, 1], [NA, 3]]),
        ("y[,1,1] y[,1,2]\n1 2", [[[1, 2]]]),
        ('{"y": [[1, null], ["NA", true]], "note": "text"}', [[1, NA], [NA, 1]]),
        ('[{"y": 1}, {}, {"y": 3}]', [1, NA, 3]),
    ],
)
def test_text_syntax_variants_are_read(write_file, text, values):
    assert_arrays_equal(read_arrays(write_file("data.txt", text)), y=values)


@pytest.mark.parametrize(
    "text",
    [
        'site,y,"Y[,1]","Y[,2]"\n"Åre, north",1.5,1,2\nOslo,,3,1234.5\n',
        "y,Y[,1],Y[,2]\n1.5,1,2\nNA,3,1234.5",
        "Survey of y, 2020;;\n;;\ny;Y[,1];Y[,2]\n1,5;1;2\n;;\n\n;3;1.234,5\n\nSource: our own\n",
        'sep=,\n y , "Y[,1]", "Y[,2]",\n"1,5",1,2,\n#N/A,3,"1 234,5",\n',
        "# exported\ny\tY[,1]\tY[,2]\n1.5\tTRUE\t2\n# checked\n.\t3\t1,234.5\n",
        "y   Y[,1] Y[,2]\n1.5 1     2\nNA  3     1234.5\n",
    ],
)
def test_delimiter_and_locale_variants_are_read(write_file, text):
    assert_arrays_equal(read_arrays(write_file("table.csv", text)), y=[1.5, NA], Y=[[1, 2], [3, 1234.5]])


def test_single_column_table_is_read(write_file):
    assert_arrays_equal(read_arrays(write_file("table.csv", 'y\n1,5\n""\n2\n\n')), y=[1.5, NA, 2])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_encodings_and_line_endings_are_detected(write_file, encoding, line_end):
    text = "# données\ny[]\u00a0x[]\n\u20131 2\n3 4\nEND\n".replace("\n", line_end)
    assert_arrays_equal(read_arrays(write_file("data.txt", text, encoding)), y=[-1, 3], x=[2, 4])


def test_valid_utf_8_is_decoded_as_utf_8(write_file):
    text = "model{\ntheta \u223c dpar(shape\u22121,least)\nfor(j in 1:m){\nx[j] ~ dunif(0,theta)\n}\n}\n"
    for variant in (text, text.replace("\u223c", "~")):
        assert read_inputs(write_file("model.bug", variant)).resolve_dialect("jags").program.source.text.isascii()


def test_typographic_characters_are_normalized():
    typographic_inputs = read_inputs("model {\u00a0x \u223c dnorm(\u22121, 1) y \u2190 x z <\u2013 y }")
    assert typographic_inputs.resolve_dialect("jags").program.model == (
        read_inputs("model { x ~ dnorm(-1, 1) y <- x z <- y }").resolve_dialect("jags").program.model
    )


def test_excel_sheets_are_read_and_unevaluated_formulas_rejected(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes on the survey"])
    sheet = workbook.create_sheet("values")
    for row in (["A title"], [], ["site", "y", "x"], ["a", 1.234, "2,5"], [], ["b", None, 1.5e-7]):
        sheet.append(row)
    sheet["C6"] = 3
    workbook.create_sheet("sizes").append(["N"])
    workbook["sizes"].append([2])
    workbook.save(tmp_path / "book.xlsx")
    assert_arrays_equal(read_arrays(tmp_path / "book.xlsx"), y=[1.234, NA], x=[2.5, 3], N=[2])

    sheet["B6"] = "=B4*2"
    workbook.save(tmp_path / "book.xlsx")
    with pytest.raises(BugsError, match=r"(?s)`=B4\*2` in column y is not a number.*book.xlsx\[values\]:6"):
        read_arrays(tmp_path / "book.xlsx")


@pytest.mark.parametrize(
    "value",
    [
        [2, None, 1],
        (2, NA, True),
        np.ma.masked_equal([2, -9, 1], -9),
        [2, np.ma.masked, 1],
        pd.Series([2, None, 1], dtype="Int64", index=[7, 3, 5]),
        pd.Series([2, pd.NA, 1]),
        pd.Series(["b", None, "a"], dtype="category"),
        pd.Categorical([10, None, 30], categories=[30, 10]),
    ],
)
def test_python_sequences_convert_with_missing_values(value):
    assert_arrays_equal(read_arrays({"y": value}), y=[2, NA, 1])


def test_pandas_data_frames_convert_to_matrices():
    frame = pd.DataFrame({"Y[,1]": [1, 2], "Y[,2]": [3, 4], "label": ["a", "b"]})
    assert_arrays_equal(read_arrays([frame, {"D": frame.iloc[:, :2]}]), Y=[[1, 3], [2, 4]], D=[[1, 3], [2, 4]])


def test_input_array_is_copied():
    values = np.ones(2)
    assert not np.shares_memory(read_arrays({"y": values})["y"], values)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([[1, 2], [3]], "y is not rectangular"),
        (["1", "many"], r"y holds the text 'many' at \[2\]"),
        (np.array([1j]), "y holds a complex128"),
        ({1, 2}, "y holds a set"),
        (pd.Series(pd.to_datetime(["2020-01-01"])), "y holds a datetime64"),
        (pd.DataFrame({"a": ["p"]}), "y is a table that is not all numbers"),
    ],
)
def test_non_numeric_python_values_are_rejected(value, message):
    with pytest.raises(BugsError, match=message):
        read_arrays({"y": value})


def test_files_merge_columns_and_set_option_overrides(write_file):
    files = [
        write_file("a.txt", "list(N = 2, x = 1)"),
        write_file("b.txt", "Y[,1]\n1\n2\nEND"),
        write_file("c.csv", "Y[,3]\n5\n6"),
    ]
    actual = read_arrays([*files, write_file("d.R", "x <- 1"), parse_set_option("N=c(20, 1e3)")])
    assert_arrays_equal(actual, N=[20, 1000], x=1, Y=[[1, NA, 5], [2, NA, 6]])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.odc", b"CDOo\0\0\0\0\xf1Documents", "truncated or corrupt"),
        ("data.txt", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\x01\0", "is not a text file"),
        ("data.xls", b"\xd0\xcf\x11\xe0", "save it from the spreadsheet program as .xlsx or .csv"),
        ("data.rds", b"not R", "cannot read .* as an R data file"),
        ("data.R", b"y <- " + b"c(" * 100_000, "nested more than"),
        ("data.json", b'{"y": ' + b"[" * 100_000, "nested more than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_files_are_rejected(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(BugsError, match=message):
        read_arrays(tmp_path / name)


def test_file_over_the_size_limit_is_rejected(write_file, monkeypatch):
    monkeypatch.setattr("bugs2pymc.limits.MAX_FILE_BYTES", 5)
    with pytest.raises(BugsError, match="larger than the limit of 5 bytes"):
        read_arrays(write_file("data.R", "y <- 1"))


def format_values(values, separator=", "):
    return separator.join("NA" if np.isnan(value) else repr(float(value)) for value in values)


def format_table(array, separator, suffix=""):
    headings = [f"Y[{''.join(f',{i + 1}' for i in index)}]" for index in np.ndindex(array.shape[1:])]
    return "\n".join([separator.join(headings), *(format_values(row.ravel(), separator) for row in array), suffix])


WRITERS = {
    "dump": lambda a: f"Y <- structure(c({format_values(a.ravel('F'))}), .Dim = c({format_values(a.shape)}))",
    "dput": lambda a: f"list(Y = structure(c({format_values(a.ravel('F'))}), dim = c({format_values(a.shape)})))",
    "list": lambda a: (
        f"list(Y = structure(.Data = c({format_values(a.ravel())} # slow path\n), .Dim = c({format_values(a.shape)})))"
    ),
    "rectangular": lambda a: format_table(a, "\t", "END"),
    "csv": lambda a: format_table(a, ","),
    "json": lambda a: json.dumps({"Y": np.where(np.isnan(a), None, a).tolist()}),
}


@pytest.mark.parametrize("format_name", WRITERS)
@settings(derandomize=True, deadline=None, max_examples=40)
@given(array=arrays(float, array_shapes(max_dims=3, max_side=3), elements=st.floats(allow_infinity=False)))
def test_arrays_round_trip_through_each_format(format_name, array):
    entry_sets = read_text(Source("data", WRITERS[format_name](array)), {"Y"})
    assert_arrays_equal(merge_entry_sets(entry_sets, {"Y"}, "jags").values, Y=array)
