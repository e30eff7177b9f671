"""Imports respect the layer order and form no cycle, and the front end imports no slow library."""

import ast
import re
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

PACKAGE_DIRECTORY = Path(__file__).parent.parent / "bugs2pymc"
FRONT_END_LAYERS = [
    "errors", "limits", "files", "lazy_imports", "syntax", "data", "library", "ir", "analysis", "semantics",
    "patterns", "transforms", "codegen",
]  # fmt: skip
LAYERS = [
    *FRONT_END_LAYERS, "native", "initialization", "diagnostics", "sampling", "pymc_models", "translation", "results",
    "hyperparameters", "api", "batch", "scripts", "pyjags", "notebook", "cli", "__main__",
]  # fmt: skip
SLOW_IMPORTS = {"pymc", "pytensor", "arviz", "xarray", "numba", "nutpie", "matplotlib"}


@cache
def read_imports(path):
    """Return the parts of each imported name, including the imports inside functions and those for type checking."""
    imports = []
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            imports += [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            imports += [[*node.module.split("."), alias.name] for alias in node.names]
    return imports


def find_imports(layer):
    for path in [*PACKAGE_DIRECTORY.glob(f"{layer}.py"), *PACKAGE_DIRECTORY.glob(f"{layer}/**/*.py")]:
        yield from read_imports(path)


def test_modules_form_no_import_cycle():
    paths = {
        ".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in PACKAGE_DIRECTORY.rglob("*.py")
    }
    del paths["bugs2pymc"]  # it imports its public names on first use
    dependencies = {
        module: [".".join(parts if ".".join(parts) in paths else parts[:-1]) for parts in read_imports(path)]
        for module, path in paths.items()
    }
    assert set(paths) <= set(TopologicalSorter(dependencies).static_order())  # raises CycleError, naming the cycle


def test_every_top_level_module_has_a_layer():
    module_names = {
        path.stem
        for path in [
            *PACKAGE_DIRECTORY.glob("*.py"),
            *(init.parent for init in PACKAGE_DIRECTORY.glob("*/__init__.py")),
        ]
    }
    assert module_names - {"__init__", "runtime"} == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_layer_imports_no_higher_layer(layer):
    imported_layers = {parts[1] for parts in find_imports(layer) if parts[0] == "bugs2pymc" and len(parts) > 1}
    assert not imported_layers & set(LAYERS[LAYERS.index(layer) + 1 :])


@pytest.mark.parametrize("layer", FRONT_END_LAYERS)
def test_front_end_imports_no_slow_library(layer):
    assert not {parts[0] for parts in find_imports(layer)} & SLOW_IMPORTS


@pytest.mark.parametrize("layer", LAYERS[: LAYERS.index("sampling") + 1])
def test_sampler_and_front_end_take_scipy_from_lazy_imports(layer):
    for path in PACKAGE_DIRECTORY.glob(f"{layer}/**/*.py"):
        assert not re.search(r"(?m)^(from|import) scipy", path.read_text(encoding="utf-8")), path
