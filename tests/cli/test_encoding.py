import os
import subprocess
import sys

import pytest

import bugs2pymc

# Windows-1252 encodes the first letter as a byte that is invalid in UTF-8, and cannot encode the second.
MODEL_FILE_NAME = "\N{LATIN SMALL LETTER E WITH ACUTE}\N{GREEK SMALL LETTER MU}.bug"


@pytest.mark.parametrize("encoding", ["cp1252", "ascii", "utf-16"])
def test_translate_prints_utf8_for_every_console_encoding(tmp_path, encoding):
    path = tmp_path / MODEL_FILE_NAME
    path.write_text("model { mu ~ dnorm(0, 1) }")
    output = subprocess.check_output(
        [sys.executable, "-m", "bugs2pymc", "translate", path], env=os.environ | {"PYTHONIOENCODING": encoding}
    )
    assert not output.isascii()
    assert output.decode("utf-8").splitlines() == bugs2pymc.translate(path).splitlines()
    compile(output, "model.py", "exec")
