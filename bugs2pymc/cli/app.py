"""The Typer application. Each subcommand imports its dependencies lazily, to keep startup fast."""

import warnings
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Annotated, Any

import typer

from bugs2pymc import __version__
from bugs2pymc.cli import fits, models, scripts
from bugs2pymc.cli.batch import run_batch
from bugs2pymc.cli.deferred_imports import defer_numpy_subpackages
from bugs2pymc.cli.options import EXIT_BAD_INPUT, print_sanitized
from bugs2pymc.cli.priors import compare_priors
from bugs2pymc.errors import BugsError


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print_sanitized(f"bugs2pymc {__version__}")
        raise typer.Exit


def _handle_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Run WinBUGS, OpenBUGS and JAGS models, unedited, on PyMC.

    Exit status: 0 done; 1 bad input; 2 bad usage; 3 results written, but not trustworthy.
    """


def _wrap_with_error_reporting(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap `command` so that `BugsError` and warnings are printed as messages, without a Python traceback."""

    @wraps(command)
    def run_command(**arguments: Any) -> None:
        defer_numpy_subpackages()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", RuntimeWarning)  # NumPy's; non-finite draws are reported by node
                warnings.showwarning = lambda message, *_, **__: print_sanitized(f"warning: {message}", err=True)
                command(**arguments)
        except BugsError as exception:
            print_sanitized(exception.format_message(), err=True)
            raise typer.Exit(EXIT_BAD_INPUT) from None

    return run_command


COMMANDS: dict[str, Callable[..., None]] = {
    "run": models.run_model,
    "translate": models.translate_model,
    "check": models.check_model,
    "priors": compare_priors,
    "batch": run_batch,
    "script": scripts.run_script,
    "extend": fits.extend_fit,
    "summary": fits.print_summary,
    "predict": fits.print_prediction,
    "compare": fits.compare_fits,
    "plot": fits.write_plot,
    "report": fits.write_report,
    "draws": fits.write_draws,
    "coda": fits.write_coda,
    "r-client": scripts.print_r_client_path,
}


def build_app(arguments: Sequence[str] = ()) -> typer.Typer:
    """Return the application. Typer prepares every command, so it gets only the one that `arguments` name, if any."""
    app = typer.Typer(name="bugs2pymc", no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)
    app.callback()(_handle_global_options)
    for name in COMMANDS.keys() & arguments[:1] or COMMANDS:
        app.command(name)(_wrap_with_error_reporting(COMMANDS[name]))
    return app


app = build_app()
console_app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
console_app.command()(_wrap_with_error_reporting(scripts.run_console))
