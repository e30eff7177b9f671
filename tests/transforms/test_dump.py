"""`check --dump-ir`."""

import json

from typer.testing import CliRunner

from bugs2pymc.cli.app import app

MODEL = """model {
  for (i in 1:n) { u[i] ~ dnorm(0, tau); y[i] ~ dnorm(u[i] + 2 * z, 1) T(0, ) }
  z ~ dbern(w); w ~ dbeta(1, 1); tau ~ dgamma(2, 1)
}"""


def dump_ir(directory, row_count):
    (directory / "model.bug").write_text(MODEL)
    (directory / "data.json").write_text(json.dumps({"n": row_count, "y": [1 + i / 7 for i in range(row_count)]}))
    arguments = ["check", str(directory / "model.bug"), "--data", str(directory / "data.json"), "--dump-ir"]
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


def test_dump_has_the_source_graph_and_each_transform(tmp_path):
    text = dump_ir(tmp_path, 10)
    assert "for (i in 1:10, 10 rows) y[i] ~ dnorm((u[i] + (2 * z)), 1) T(0, )  # observed" in text
    assert text.index("IR after marginalize_discrete:") < text.index("IR after noncenter_random_effects:")
    assert "~ dsoftmax(" in text.partition("Its recovery:")[2]


def test_dump_does_not_grow_with_the_data(tmp_path):
    small_text, large_text = dump_ir(tmp_path, 100), dump_ir(tmp_path, 999)
    assert small_text.count("\n") == large_text.count("\n")
    assert len(large_text) < 1.05 * len(small_text)
