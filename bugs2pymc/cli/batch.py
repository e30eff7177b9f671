"""The `batch` command."""

from pathlib import Path
from typing import Annotated

import typer

from bugs2pymc.cli import options as opt
from bugs2pymc.files import check_writable, write_atomically


def run_batch(
    model: opt.ModelFile,
    datasets: Annotated[
        list[Path], typer.Argument(metavar="DATASET...", help="Data files, or directories of them.", show_default=False)
    ],
    data: Annotated[list[Path] | None, typer.Option("--data", metavar="FILE", help="Data shared by all fits.")] = None,
    inits: opt.InitsFiles = None,
    assignments: opt.Assignments = None,
    monitor: opt.Monitor = None,
    seed: opt.Seed = None,
    chains: opt.Chains = None,
    ess: opt.Ess = None,
    draws: opt.Draws = None,
    max_time: Annotated[
        float | None,
        typer.Option(callback=opt.validate_positive, metavar="SECONDS", help="For each data set.  [default: 1800]"),
    ] = None,
    dialect: opt.Dialect = None,
    model_choice: opt.ModelChoice = "",
    out: Annotated[
        Path | None, typer.Option(metavar="TABLE.csv", help="Write the table here. The same command then resumes.")
    ] = None,
    workers: Annotated[int | None, typer.Option(min=1, metavar="N", help="Processes.  [default: one per core]")] = None,
    scheduler: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask cluster.")] = None,
) -> None:
    """Fit one model to many data sets, and write one table as CSV."""
    opt.check_mutually_exclusive(ess=ess, draws=draws)
    opt.check_mutually_exclusive(workers=workers, scheduler=scheduler)
    files = [file for path in datasets for file in (_list_data_files(path) if path.is_dir() else [path])]
    if out:
        check_writable(out, [model, *files, *(data or ()), *(inits or ())])

    from bugs2pymc.batch.driver import sample_many
    from bugs2pymc.batch.jobs import FAILED, OK, UNTRUSTWORTHY
    from bugs2pymc.data import parse_set_option, select_model
    from bugs2pymc.results.table import escape_csv_formula

    overrides = [parse_set_option(assignment) for assignment in assignments or ()]
    table = sample_many(
        select_model(model, model_choice),
        {str(file): [file, *overrides] for file in files},
        data=data,
        inits=inits,
        monitor=monitor or (),
        seed=seed,
        chains=chains,
        ess=ess,
        draws=draws,
        max_time=max_time,
        dialect=dialect.value if dialect else None,
        executor=scheduler,
        workers=workers,
        resume=out and out.with_name(f"{out.name}.parts"),
    )
    csv_text = table.assign(dataset=table["dataset"].map(escape_csv_formula)).to_csv(index=False, lineterminator="\n")
    if out:
        write_atomically(out, csv_text)
    else:
        opt.print_sanitized(csv_text.rstrip("\n"))

    status_rows = table.drop_duplicates("dataset")
    for name, message in status_rows.loc[status_rows["status"] != OK, ["dataset", "message"]].itertuples(index=False):
        opt.print_sanitized(f"{name}: {message}\n", err=True)
    ok_count, untrustworthy_count, failed_count = (
        (status_rows["status"] == status).sum() for status in (OK, UNTRUSTWORTHY, FAILED)
    )
    opt.print_sanitized(
        f"{ok_count} fitted, {untrustworthy_count} untrustworthy, {failed_count} failed; seed {table.attrs['seed']}",
        err=True,
    )
    if failed_count or untrustworthy_count:
        raise typer.Exit(opt.EXIT_BAD_INPUT if failed_count else opt.EXIT_UNTRUSTWORTHY)


def _list_data_files(directory: Path) -> list[Path]:
    return sorted(file for file in directory.iterdir() if file.is_file() and not file.name.startswith("."))
