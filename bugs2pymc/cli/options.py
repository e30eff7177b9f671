"""Arguments, options and output helpers shared by several commands."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from bugs2pymc.files import check_writable

if TYPE_CHECKING:
    from bugs2pymc.results import Fit
    from bugs2pymc.results.table import Table
    from bugs2pymc.semantics import Model

EXIT_BAD_INPUT, EXIT_UNTRUSTWORTHY = 1, 3


class DialectName(StrEnum):
    JAGS = "jags"
    WINBUGS = "winbugs"


class Method(StrEnum):
    AUTO = "auto"
    METROPOLIS = "metropolis"
    GIBBS = "gibbs"
    ADVI = "advi"


def validate_positive(value: float | None) -> float | None:
    if value is not None and not value > 0:
        raise typer.BadParameter("it must be positive")
    return value


ModelFile = Annotated[Path, typer.Argument(metavar="MODEL", help="The BUGS model file.", show_default=False)]
FitFile = Annotated[Path, typer.Argument(metavar="FIT", help="A fit saved by run --out.", show_default=False)]
ModelChoice = Annotated[
    str,
    typer.Option(
        "--model",
        metavar="NAME_OR_NUMBER",
        help="Pick one of the file's models or versions of the data.",
        show_default=False,
    ),
]
DataFiles = Annotated[list[Path] | None, typer.Option("--data", metavar="FILE", help="A data file. Repeat for more.")]
InitsFiles = Annotated[
    list[Path] | None, typer.Option("--inits", metavar="FILE", help="One chain's initial values; reused cyclically.")
]
Assignments = Annotated[
    list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="A data value, such as N=20.")
]
Dialect = Annotated[DialectName | None, typer.Option(help="How to read text that JAGS and WinBUGS read differently.")]
Monitor = Annotated[
    list[str] | None, typer.Option(metavar="NODES", help="Names, elements and ranges: mu,theta[1:3],p[2,1].")
]
Nodes = Annotated[
    list[str] | None,
    typer.Option("--nodes", metavar="NODES", help="Nodes or BUGS expressions. By default, all that is monitored."),
]
Seed = Annotated[int | None, typer.Option(min=0, metavar="N", help="By default, a random one that is printed.")]
Chains = Annotated[int | None, typer.Option(min=1, metavar="N", help="The number of chains.  [default: 4]")]
Ess = Annotated[
    float | None,
    typer.Option(
        callback=validate_positive, metavar="N", help="Sample to this effective sample size.  [default: 1000]"
    ),
]
Draws = Annotated[int | None, typer.Option(min=1, metavar="N", help="Keep this many draws per chain instead.")]
MaxTime = Annotated[
    float | None,
    typer.Option(callback=validate_positive, metavar="SECONDS", help="Stop sampling after this.  [default: 1800]"),
]
ReportFile = Annotated[Path | None, typer.Option(metavar="PAGE.html", help="Write a self-contained report.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Csv = Annotated[bool, typer.Option("--csv", help="Print CSV.")]


def check_mutually_exclusive(**options: object) -> None:
    if sum(map(bool, options.values())) > 1:
        raise typer.BadParameter(f"give {' or '.join(f'--{name}' for name in options)}, not both")


def check_output_paths(out: Path | None, report: Path | None, input_paths: list[Path]) -> None:
    if out and report and out.resolve() == report.resolve():
        raise typer.BadParameter("--out and --report name the same file")
    for path in filter(None, (out, report)):
        check_writable(path, input_paths)


def print_sanitized(text: str, *, err: bool = False) -> None:
    """Print `text` with control characters replaced, so that input files cannot inject terminal escape sequences."""
    typer.echo(text.translate(dict.fromkeys((*range(9), *range(11, 32), *range(127, 160)), "�")), err=err)


def read_model(
    model: Path,
    data: list[Path] | None,
    inits: list[Path] | None,
    assignments: list[str] | None,
    dialect: Any,
    model_choice: str = "",
) -> Model:
    from bugs2pymc import semantics
    from bugs2pymc.data import parse_set_option, select_model

    sources = [*(data or ()), *map(parse_set_option, assignments or ())]
    analyzed_model = semantics.load_model(
        select_model(model, model_choice), sources or None, inits or None, dialect and dialect.value
    )
    for note in analyzed_model.notes:
        print_sanitized(f"warning: {note}", err=True)
    return analyzed_model


def print_table(table: Table, as_json: bool, as_csv: bool, json_key: str, title: str = "", **metadata: Any) -> None:
    """Print `table` as text, CSV or JSON. JSON has the items of `metadata`, and the rows under `json_key`."""
    if as_json:
        print_sanitized(json.dumps({**metadata, json_key: table.to_records()}, indent=2))
    elif as_csv:
        print_sanitized(table.to_csv().rstrip("\n"))
    else:
        print_sanitized(f"{title}\n\n{table.to_text()}" if title else table.to_text())


def print_summary_table(fit: Fit, nodes: list[str] | None, as_json: bool, as_csv: bool) -> None:
    from bugs2pymc.results.overview import build_overview

    table, folded_lines = fit.compute_summary_table(nodes), []
    if not (nodes or as_json or as_csv):
        overview = build_overview(fit, table)
        table, folded_lines = overview.table, overview.format_folded_arrays("name them, or use --csv, to see all")
    chain_count, draw_count = fit.shape
    metadata = {
        "seed": fit.seed,
        "chains": chain_count,
        "draws": draw_count,
        "plan": fit.plan,
        "problems": fit.problems,
    }
    print_table(table, as_json, as_csv, "nodes", fit.format_headline(), trustworthy=fit.trustworthy, **metadata)
    if folded_lines:
        print_sanitized("\n".join(["", *folded_lines]))


def sample_and_write(
    compute_fit: Callable[[], Fit], out: Path | None, report: Path | None, as_json: bool, as_csv: bool
) -> None:
    """Save, print and report the result of `compute_fit`. After SIGTERM, these are the draws so far."""
    from bugs2pymc.results.autosave import sample_until_terminated

    def write_results(fit: Fit) -> None:
        # Save first, in case stdout is a closed pipe. Print the table even if saving fails, as on a full disk.
        try:
            if out:
                from bugs2pymc.results import storage

                storage.save_fit(out, fit)
        finally:
            print_summary_table(fit, None, as_json, as_csv)

    fit = sample_until_terminated(compute_fit, write_results, forward_signal=False)
    if report:
        fit.report(report)
    exit_if_untrustworthy(fit)


def exit_if_untrustworthy(*fits: Fit, labels: Sequence[str] = ()) -> None:
    """Print the problems of each untrustworthy fit, and exit with status 3 if there is one."""
    for label, fit in zip(labels or [fit.name for fit in fits], fits, strict=True):
        if not fit.trustworthy:
            print_sanitized(f"\nwarning: the results for {label} cannot be trusted:", err=True)
            print_sanitized("\n".join(f"  - {problem}" for problem in fit.problems), err=True)
    if not all(fit.trustworthy for fit in fits):
        raise typer.Exit(EXIT_UNTRUSTWORTHY)
