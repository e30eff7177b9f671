"""The commands that read a BUGS model."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import typer

from bugs2pymc.cli import options as opt
from bugs2pymc.errors import make_error
from bugs2pymc.files import check_writable, write_atomically


def run_model(
    model: opt.ModelFile,
    data: opt.DataFiles = None,
    inits: opt.InitsFiles = None,
    assignments: opt.Assignments = None,
    monitor: opt.Monitor = None,
    seed: opt.Seed = None,
    chains: opt.Chains = None,
    ess: opt.Ess = None,
    draws: opt.Draws = None,
    burn_in: Annotated[int | None, typer.Option(min=0, metavar="N", help="Iterations to tune and discard.")] = None,
    thin: Annotated[int | None, typer.Option(min=1, metavar="N", help="Keep every Nth draw.")] = None,
    max_time: opt.MaxTime = None,
    method: Annotated[opt.Method, typer.Option(help="Any but auto is for teaching.")] = opt.Method.AUTO,
    proposal: Annotated[
        str | None, typer.Option(metavar="a=0.01,b=10", help="Plain Metropolis, with these proposal variances.")
    ] = None,
    dialect: opt.Dialect = None,
    model_choice: opt.ModelChoice = "",
    out: Annotated[Path | None, typer.Option(metavar="FIT.nc", help="Save the fit, with its model and data.")] = None,
    report: opt.ReportFile = None,
    as_json: opt.Json = False,
    as_csv: opt.Csv = False,
) -> None:
    """Sample the posterior and print its summary. If MODEL is a .py file that imports PyMC, its code is run."""
    opt.check_mutually_exclusive(ess=ess, draws=draws)
    opt.check_mutually_exclusive(json=as_json, csv=as_csv)
    opt.check_output_paths(out, report, [model, *(data or ()), *(inits or ())])

    from bugs2pymc import api
    from bugs2pymc.data import parse_set_option
    from bugs2pymc.pymc_models.detection import is_pymc_input

    api.check_proposal_options(proposal, method.value, ess)
    variances = None if proposal is None else _parse_variances(proposal)
    if is_pymc_input(model):
        overrides = {name: value for item in assignments or () for name, value in parse_set_option(item).items()}
        dialect_name: Any = dialect and dialect.value
        analyzed_model = api.load_pymc_input(model, data, inits, dialect_name, monitor or (), overrides)
    else:
        analyzed_model = opt.read_model(model, data, inits, assignments, dialect, model_choice)
    settings = api.make_settings(
        analyzed_model, monitor=monitor or (), seed=seed, chains=chains, ess=ess, draws=draws, burn_in=burn_in,
        thin=thin, max_time=max_time, method=method.value,
    )  # fmt: skip
    opt.sample_and_write(lambda: api.fit_model(analyzed_model, settings, out, variances), out, report, as_json, as_csv)


def _parse_variances(text: str) -> dict[str, float]:
    from bugs2pymc.results.variable_draws import split_node_list

    try:
        return {name: float(value) for name, value in (item.split("=") for item in split_node_list(text))}
    except ValueError:
        raise typer.BadParameter("--proposal takes variances by node, such as a=0.01,b=10") from None


def translate_model(
    model: opt.ModelFile,
    data: opt.DataFiles = None,
    inits: opt.InitsFiles = None,
    assignments: opt.Assignments = None,
    dialect: opt.Dialect = None,
    model_choice: opt.ModelChoice = "",
    tuned: Annotated[bool, typer.Option("--tuned", help="Write only a form that samples well.")] = False,
    out: Annotated[Path | None, typer.Option(metavar="MODEL.py", help="Write this file, and its data.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace an earlier translation.")] = False,
) -> None:
    """Write the model as PyMC source."""
    input_paths = [model, *(data or ()), *(inits or ())]
    if out:
        check_writable(out, input_paths)

    from bugs2pymc import translation
    from bugs2pymc.data import select_model

    if data or inits or assignments or tuned:
        translation_result = translation.translate_model(
            opt.read_model(model, data, inits, assignments, dialect, model_choice), tuned=tuned
        )
    else:
        translation_result = translation.translate_without_data(
            select_model(model, model_choice), dialect.value if dialect else None
        )
    if out is None:
        # Python reads source as UTF-8, but a redirected stdout has the locale's encoding, such as cp1252 on Windows.
        sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)  # type: ignore[union-attr]
        opt.print_sanitized(translation_result.source.rstrip("\n"))
        return
    with TemporaryDirectory() as temporary_directory:
        translation_result.write_files(Path(temporary_directory, out.name))
        output_files = {
            out.with_name(file.name): file.read_bytes() for file in sorted(Path(temporary_directory).iterdir())
        }
    for path, content in output_files.items():
        check_writable(path, input_paths)
        if not force and path.exists() and path.read_bytes() != content:
            raise make_error(
                "overwrite", f"{path} exists and may contain your edits", help="pass --force to replace it"
            )
    for path, content in output_files.items():
        write_atomically(path, content)
    opt.print_sanitized(f"wrote {' and '.join(map(str, output_files))}", err=True)


def check_model(
    model: opt.ModelFile,
    data: opt.DataFiles = None,
    inits: opt.InitsFiles = None,
    assignments: opt.Assignments = None,
    dialect: opt.Dialect = None,
    model_choice: opt.ModelChoice = "",
    dump_ir: Annotated[bool, typer.Option("--dump-ir", help="Also print the graph after each transform.")] = False,
) -> None:
    """Validate a model, and describe its sampling plan."""
    from bugs2pymc import api
    from bugs2pymc.sampling.planning import Planner
    from bugs2pymc.transforms.dump import format_rewrites

    loaded_model = opt.read_model(model, data, inits, assignments, dialect, model_choice)
    opt.print_sanitized(api.describe_model(loaded_model))
    if dump_ir:
        opt.print_sanitized(
            "\n" + format_rewrites(loaded_model.graph, Planner(loaded_model.graph).build_plan().rewrites)
        )
