"""The commands that serve existing projects: command scripts, a stand-in for `jags`, and the R client."""

from __future__ import annotations

import sys
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from bugs2pymc import __version__
from bugs2pymc.cli import options as opt
from bugs2pymc.errors import BugsError

if TYPE_CHECKING:
    from bugs2pymc.scripts.console import Console

ScriptFile = Annotated[
    Path, typer.Argument(metavar="FILE", help="A JAGS, OpenBUGS or WinBUGS script.", show_default=False)
]


def run_script(path: ScriptFile, seed: opt.Seed = None) -> None:
    """Run a JAGS, OpenBUGS or WinBUGS command script."""
    if _execute_script(path, seed).problems:
        raise typer.Exit(opt.EXIT_UNTRUSTWORTHY)


def run_console(path: Annotated[Path | None, typer.Argument(metavar="[FILE]")] = None) -> None:
    """Run the script FILE, or the one on standard input, in place of the jags or OpenBUGS executable."""
    # runjags finds this line by its first word, and takes the fourth word as the version of the command language.
    opt.print_sanitized(f"Welcome to JAGS 4.3.2 commands, run by bugs2pymc {__version__}")
    try:
        # Failed convergence checks are printed but leave the status 0, because a driver would discard the draws.
        _execute_script(path, None)
    except BugsError as exception:
        opt.print_sanitized(exception.format_message(), err=True)
        opt.print_sanitized("Deleting model")  # runjags waits for this line, which JAGS prints after an error too
        raise typer.Exit(opt.EXIT_BAD_INPUT) from None


def print_r_client_path() -> None:
    """Print the path of the R file that replaces rjags and jagsUI."""
    opt.print_sanitized(str(files("bugs2pymc") / "rjags.R"))


def _execute_script(path: Path | None, seed: int | None) -> Console:
    from bugs2pymc.data.files import make_source, read_source
    from bugs2pymc.scripts.bugs_console import BugsConsole
    from bugs2pymc.scripts.bugs_parser import is_bugs_script, parse_bugs_script
    from bugs2pymc.scripts.jags_console import JagsConsole
    from bugs2pymc.scripts.jags_parser import parse_jags_script

    source = read_source(path) if path else make_source("<stdin>", sys.stdin.read())
    console_class, parse_script = (
        (BugsConsole, parse_bugs_script) if is_bugs_script(source) else (JagsConsole, parse_jags_script)
    )
    console = console_class(opt.print_sanitized, seed)
    console.run_commands(parse_script(source))
    for problem in console.problems:
        opt.print_sanitized(f"warning: the results cannot be trusted: {problem}", err=True)
    if console.has_missing_output:
        raise typer.Exit(opt.EXIT_BAD_INPUT)
    return console
