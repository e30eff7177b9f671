"""The examples in the documentation run, and its links resolve."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from matplotlib import pyplot as plt
from typer.testing import CliRunner

import bugs2pymc
from bugs2pymc.cli.app import app

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", ROOT / "course_models/README.md", *sorted(ROOT.glob("docs/*.md"))]


def extract_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "course_models", tmp_path / "course_models")
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    yield
    plt.close("all")


@pytest.mark.filterwarnings("ignore::bugs2pymc.TrustWarning")
@pytest.mark.parametrize(
    ("page", "assertion"),
    [
        ("README.md", "fit.trustworthy"),
        ("docs/results.md", "fit.trustworthy"),
        ("docs/prediction.md", "prediction['deaths'].shape == (*fit.shape, 3)"),
        ("docs/comparison.md", "table.index[0] == 'separate'"),
        ("docs/api.md", "fit.trustworthy"),
        ("docs/pymc-models.md", "fit.trustworthy"),
        ("docs/coming-from.md", "samples['rate'].shape == (1, 2000, 2)"),
        ("docs/course-methods.md", "first.acceptance_rate > second.acceptance_rate > 0.2 and len(table) == 6"),
        ("docs/data.md", "'def build_model' in source"),
        ("docs/compilation.md", "abs(density.expand(positions)['rate'].mean() - 13 / 4) < 0.2"),
    ],
)
def test_python_examples_run(page, assertion):
    variables = {}
    exec("\n".join(extract_code_blocks(page, "python")), variables)
    assert eval(assertion, variables)


@pytest.mark.parametrize("page", ["README.md", "course_models/README.md", "docs/cli.md"])
def test_shell_examples_exit_with_status_0(page, monkeypatch):
    commands = re.findall(r"(?m)(?:^|uv run )(cd|bugs2pymc) (.*)$", extract_code_blocks(page, "sh")[0])
    assert commands
    for program, arguments in commands:
        if program == "cd":
            monkeypatch.chdir(arguments)
        else:
            seed_arguments = ["--seed", "1"] * arguments.startswith("run")
            result = CliRunner().invoke(app, [*shlex.split(arguments), *seed_arguments])
            assert result.exit_code == 0, result.output


def test_readme_translation_matches_the_output():
    source = bugs2pymc.translate("course_models/bioassay/model.bug", "course_models/bioassay/data.R")
    assert " ".join(extract_code_blocks("README.md", "text")[1].split()) in " ".join(source.split())


def test_links_resolve_and_cover_every_page():
    link_targets = set()
    for page in PAGES:
        prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
        link_targets |= {(page.parent / link).resolve() for link in re.findall(r"\]\((?!https?:)([^)#]+)", prose)}
    assert not [path for path in link_targets if not path.exists()]
    assert set(PAGES[1:]) <= link_targets
