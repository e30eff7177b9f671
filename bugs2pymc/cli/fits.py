"""The commands that read saved fits."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from bugs2pymc import limits
from bugs2pymc.cli import options as opt
from bugs2pymc.files import check_writable, write_atomically

if TYPE_CHECKING:
    from bugs2pymc.results import Fit


class TableKind(StrEnum):
    SUMMARY = "summary"
    ESTIMATES = "estimates"
    INTERVALS = "intervals"
    PROBABILITIES = "probabilities"
    GELMAN = "gelman"
    GEWEKE = "geweke"
    ERRORS = "errors"
    DIC = "dic"
    LOO = "loo"
    WAIC = "waic"
    RESIDUALS = "residuals"
    MID_P = "mid-p"


class Criterion(StrEnum):
    LOO = "loo"
    WAIC = "waic"
    DIC = "dic"
    BAYES_FACTOR = "bayes-factor"


class PlotKind(StrEnum):
    TRACE = "trace"
    DENSITY = "density"
    HISTOGRAM = "histogram"
    AUTOCORRELATION = "autocorrelation"
    QUANTILES = "quantiles"
    GELMAN = "gelman"
    CATERPILLAR = "caterpillar"
    PAIRS = "pairs"
    PRIOR = "prior"
    BAND = "band"
    RESIDUALS = "residuals"
    PREDICTIVE = "predictive"
    GRAPH = "graph"


GroupOption = Annotated[
    str | None, typer.Option(metavar="COUNTER", help="Leave out all observations that share this loop counter's value.")
]
RefitsOption = Annotated[
    int, typer.Option(min=0, metavar="N", help="Refit at most this often where importance sampling fails.")
]


def _load_fit(path: Path) -> Fit:
    from bugs2pymc.results import Fit

    return Fit.load(path)


def extend_fit(
    path: opt.FitFile,
    ess: Annotated[
        float | None,
        typer.Option(callback=opt.validate_positive, metavar="N", help="Sample to this effective sample size."),
    ] = None,
    draws: Annotated[int | None, typer.Option(min=1, metavar="N", help="Add this many draws per chain.")] = None,
    max_time: Annotated[
        float | None,
        typer.Option(callback=opt.validate_positive, metavar="SECONDS", help="By default, the limit of the run."),
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="FIT.nc", help="By default, FIT is replaced.")] = None,
    report: opt.ReportFile = None,
    as_json: opt.Json = False,
    as_csv: opt.Csv = False,
) -> None:
    """Continue a saved fit or a checkpoint, by default to its original target."""
    opt.check_mutually_exclusive(ess=ess, draws=draws)
    opt.check_mutually_exclusive(json=as_json, csv=as_csv)
    out = out or path
    opt.check_output_paths(out, report, [])
    opt.check_output_paths(None, report, [path])
    fit = _load_fit(path)
    fit.settings = replace(fit.settings, progress=sys.stderr.isatty())
    opt.sample_and_write(lambda: fit.continue_sampling(draws, ess, max_time, out), out, report, as_json, as_csv)


def print_summary(
    path: opt.FitFile,
    nodes: opt.Nodes = None,
    show: Annotated[TableKind, typer.Option(help="Which table to print.")] = TableKind.SUMMARY,
    group: GroupOption = None,
    refits: RefitsOption = limits.DEFAULT_MAX_REFITS,
    as_json: opt.Json = False,
    as_csv: opt.Csv = False,
) -> None:
    """Print a table from a saved fit."""
    opt.check_mutually_exclusive(json=as_json, csv=as_csv)
    is_elpd = show in (TableKind.LOO, TableKind.WAIC)
    if group is not None and not is_elpd:
        raise typer.BadParameter("--group requires --show loo or --show waic")
    if nodes and show in (TableKind.DIC, TableKind.LOO, TableKind.WAIC, TableKind.RESIDUALS, TableKind.MID_P):
        raise typer.BadParameter(f"--show {show} is about the observations, and takes no --nodes")
    from bugs2pymc.results.table import Table

    fit, nodes = _load_fit(path), nodes or None
    if show is TableKind.SUMMARY:
        opt.print_summary_table(fit, nodes, as_json, as_csv)
    elif show is TableKind.GELMAN:
        gelman_result = fit.gelman_rubin(nodes)
        table = Table.from_frame(gelman_result.table)
        table = (
            table.append_row("multivariate", psrf=gelman_result.multivariate) if len(gelman_result.table) > 1 else table
        )
        opt.print_table(table, as_json, as_csv, "nodes")
    elif is_elpd:
        from bugs2pymc.results.criteria import tabulate_elpd

        result = fit.loo(group, refits=refits) if show is TableKind.LOO else fit.waic(group)
        opt.print_table(Table.from_frame(tabulate_elpd({show.value: result})), as_json, as_csv, "criteria")
    elif show in (TableKind.DIC, TableKind.RESIDUALS, TableKind.MID_P):
        frame = (
            fit.mid_p(refits) if show is TableKind.MID_P else fit.dic() if show is TableKind.DIC else fit.residuals()
        )
        opt.print_table(
            Table.from_frame(frame), as_json, as_csv, "penalties" if show is TableKind.DIC else "observations"
        )
    else:
        table_methods: dict[TableKind, Callable[..., Any]] = {
            TableKind.ESTIMATES: fit.estimates,
            TableKind.INTERVALS: fit.intervals,
            TableKind.PROBABILITIES: fit.probabilities,
            TableKind.GEWEKE: fit.geweke,
            TableKind.ERRORS: fit.standard_errors,
        }
        opt.print_table(Table.from_frame(table_methods[show](nodes)), as_json, as_csv, "nodes")
    opt.exit_if_untrustworthy(fit)


def print_prediction(
    path: opt.FitFile,
    data: opt.DataFiles = None,
    assignments: opt.Assignments = None,
    nodes: Annotated[
        list[str] | None, typer.Option("--nodes", metavar="NODES", help="Nodes or expressions besides the outcomes.")
    ] = None,
    keep: Annotated[list[str] | None, typer.Option(metavar="NAMES", help="Arrays that keep their draws.")] = None,
    redraw: Annotated[list[str] | None, typer.Option(metavar="NAMES", help="Arrays that are drawn anew.")] = None,
    thin: Annotated[int, typer.Option(min=1, metavar="N", help="Use every Nth draw.")] = 1,
    as_json: opt.Json = False,
    as_csv: opt.Csv = False,
) -> None:
    """Predict the outcomes for new data from a saved fit."""
    opt.check_mutually_exclusive(json=as_json, csv=as_csv)
    if not (data or assignments):
        raise typer.BadParameter("give the new data with --data or --set")
    from bugs2pymc.data import parse_set_option
    from bugs2pymc.results.prediction import predict_new_data

    fit, sources = _load_fit(path), [*(data or ()), *map(parse_set_option, assignments or ())]
    prediction = predict_new_data(fit, sources, nodes or (), keep or (), redraw or (), thin)
    names = {"kept": prediction.kept_names, "drawn": prediction.drawn_names}
    kept_text, drawn_text = (", ".join(items) or "none" for items in names.values())
    draw_count = prediction.variables[0].values[..., 0].size
    title = f"{draw_count} draws; kept from the fit: {kept_text}; drawn anew: {drawn_text}"
    opt.print_table(prediction.tabulate(), as_json, as_csv, "nodes", title, **names)
    opt.exit_if_untrustworthy(fit)


def compare_fits(
    paths: Annotated[list[Path], typer.Argument(metavar="FIT...", help="Saved fits of the same data.")],
    by: Annotated[Criterion, typer.Option(help="A Bayes factor is for two fits.")] = Criterion.LOO,
    group: GroupOption = None,
    refits: RefitsOption = limits.DEFAULT_MAX_REFITS,
    as_json: opt.Json = False,
    as_csv: opt.Csv = False,
) -> None:
    """Rank saved fits of the same data."""
    opt.check_mutually_exclusive(json=as_json, csv=as_csv)
    if len(set(paths)) < 2 or (by is Criterion.BAYES_FACTOR and len(paths) > 2):
        raise typer.BadParameter(f"give {'two' if by is Criterion.BAYES_FACTOR else 'at least two'} different fits")
    if group is not None and by is Criterion.BAYES_FACTOR:
        raise typer.BadParameter("--by bayes-factor takes no --group")
    import numpy as np

    from bugs2pymc.results import criteria, evidence
    from bugs2pymc.results.table import Table

    fits = {str(path): _load_fit(path) for path in paths}
    if by is not Criterion.BAYES_FACTOR:
        opt.print_table(
            Table.from_frame(criteria.compare_fits(fits, by.value, group, refits)),
            as_json,
            as_csv,
            "models",
            criterion=by.value,
        )
    elif (factor := evidence.compute_bayes_factor(fits, prior=0.5)) and (as_json or as_csv):
        columns = {
            "log_bayes_factor": np.array([factor.log_value, -factor.log_value]),
            "error": np.full(2, factor.error),
            "probability": np.array(factor.probabilities),
        }
        opt.print_table(Table("model", factor.names, columns), as_json, as_csv, "models", criterion=by.value)
    else:
        opt.print_sanitized(repr(factor))
    opt.exit_if_untrustworthy(*fits.values())


def write_plot(
    path: opt.FitFile,
    out: Annotated[Path, typer.Option(metavar="PLOT.png", help="A .png, .svg or .pdf file.")],
    kind: Annotated[PlotKind, typer.Option(help="The kind of plot.")] = PlotKind.DENSITY,
    nodes: opt.Nodes = None,
    statistic: Annotated[
        str | None, typer.Option(metavar="EXPRESSION", help="For --kind predictive, such as 'min(y[])'.")
    ] = None,
    x: Annotated[str | None, typer.Option("--x", metavar="EXPRESSION", help="For --kind band: the covariate.")] = None,
    points: Annotated[
        str | None, typer.Option(metavar="X,Y", help="For --kind band: data to show, such as 'dose, deaths / n'.")
    ] = None,
) -> None:
    """Draw a plot from a saved fit."""
    if statistic and kind is not PlotKind.PREDICTIVE:
        raise typer.BadParameter("--statistic requires --kind predictive")
    if (x or points) and kind is not PlotKind.BAND:
        raise typer.BadParameter("--x and --points require --kind band")
    check_writable(out, [path])
    from bugs2pymc.results.figures import render_figure
    from bugs2pymc.results.plots import create_plot

    fit = _load_fit(path)
    options = {name: value for name, value in {"statistic": statistic, "x": x, "points": points}.items() if value}
    figure = create_plot(fit, kind.value, nodes or None, **options)
    write_atomically(out, render_figure(figure, out.suffix.lstrip(".").lower()))
    opt.exit_if_untrustworthy(fit)


def write_report(
    path: opt.FitFile, out: Annotated[Path, typer.Option(metavar="PAGE.html", help="The output file.")]
) -> None:
    """Write a self-contained HTML report from a saved fit."""
    check_writable(out, [path])
    fit = _load_fit(path)
    fit.report(out)
    opt.exit_if_untrustworthy(fit)


def write_draws(
    path: opt.FitFile,
    out: Annotated[Path | None, typer.Option(metavar="DRAWS.csv", help="By default, standard output.")] = None,
    nodes: opt.Nodes = None,
) -> None:
    """Write a saved fit's draws as CSV, with a column for each element."""
    from bugs2pymc.results.export import format_draws_csv

    opt.check_output_paths(out, None, [path])
    fit = _load_fit(path)
    if out:
        fit.to_csv(out, nodes or None)
    else:
        opt.print_sanitized(format_draws_csv(fit.get_variable_draws(nodes or None)).rstrip("\n"))
    opt.exit_if_untrustworthy(fit)


def write_coda(
    path: opt.FitFile,
    stem: Annotated[str, typer.Option(metavar="STEM", help="The path prefix of the output files.")] = "CODA",
    nodes: opt.Nodes = None,
) -> None:
    """Write a saved fit's draws as CODA files, for R."""
    fit = _load_fit(path)
    opt.print_sanitized(f"wrote {', '.join(map(str, fit.to_coda(stem, nodes or None)))}", err=True)
    opt.exit_if_untrustworthy(fit)
