"""The `priors` command."""

from typing import Annotated

import typer

from bugs2pymc.cli import options as opt


def compare_priors(
    model: opt.ModelFile,
    priors: Annotated[
        list[str],
        typer.Option("--prior", metavar="PRIOR", help="'theta ~ dbeta(2, 2)', or a data value: a=2. Repeat for more."),
    ],
    data: opt.DataFiles = None,
    inits: opt.InitsFiles = None,
    assignments: opt.Assignments = None,
    monitor: opt.Monitor = None,
    seed: opt.Seed = None,
    ess: opt.Ess = None,
    dialect: opt.Dialect = None,
    model_choice: opt.ModelChoice = "",
    as_json: opt.Json = False,
    as_csv: opt.Csv = False,
) -> None:
    """Print one table of the posterior under several priors."""
    opt.check_mutually_exclusive(json=as_json, csv=as_csv)
    from bugs2pymc import api
    from bugs2pymc.results import sensitivity
    from bugs2pymc.results.table import Table

    analyzed_model = opt.read_model(model, data, inits, assignments, dialect, model_choice)
    settings = api.make_settings(analyzed_model, monitor=monitor or (), seed=seed, ess=ess)
    fits = sensitivity.fit_with_priors(analyzed_model, priors, settings)
    labels, columns = sensitivity.tabulate_posteriors(fits)
    table = Table("node | prior", [" | ".join(label) for label in labels], columns)
    opt.print_table(table, as_json, as_csv, "nodes", f"seed {settings.seed}", seed=settings.seed)
    opt.exit_if_untrustworthy(*fits.values(), labels=list(fits))
