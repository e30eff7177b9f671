"""The interpreter of parsed commands: the commands that JAGS, OpenBUGS and WinBUGS share."""

import os
import warnings
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from bugs2pymc import semantics
from bugs2pymc.data import read_inputs
from bugs2pymc.data.files import read_bytes
from bugs2pymc.errors import BugsError, Span, make_error
from bugs2pymc.files import check_writable
from bugs2pymc.results.coda_files import JAGS_LAYOUT, Series
from bugs2pymc.scripts.commands import Command, locate_errors
from bugs2pymc.scripts.session import Monitor, Session
from bugs2pymc.semantics.monitors import select_monitors
from bugs2pymc.syntax.tree import Dialect

MAX_CHAIN_COUNT = 1000  # each chain is a thread; heuristic that rejects an iteration count given by mistake


class Console:
    """Each public method is a command. `print_line` receives the progress messages and tables."""

    dialect: ClassVar[Dialect]

    def __init__(self, print_line: Callable[[str], None], seed: int | None = None) -> None:
        self.print_line, self.seed = print_line, seed
        self.model_path: str | None = None
        self.data_paths: list[str] = []
        self.inits_paths: list[list[str]] = []  # by chain
        self.monitors: dict[tuple[str, str], Monitor] = {}  # by kind and node
        self.has_missing_output = False
        self._session: Session | None = None
        self._compiled_data: list[Any] = []
        self._has_new_inits = False
        self._earlier_problems: list[str] = []
        self._span: Span

    @property
    def problems(self) -> list[str]:
        """Descriptions of the failed convergence checks of every model in the script."""
        return [*self._earlier_problems, *(self._session.problems if self._session else ())]

    def run_commands(self, commands: Sequence[Command]) -> None:
        """Check that every output is writable, so that no sampling is lost to a bad path, then run `commands`."""
        # An output may replace a file of initial values: that is how a script continues its previous run.
        protected_paths = {command.span.source.name for command in commands} | {
            command.arguments["input_path"] for command in commands if command.method_name in ("set_model", "add_data")
        }
        for command in commands:
            with locate_errors(command.span):
                _check_output(command, protected_paths)
        for command in commands:
            self._span = command.span
            with locate_errors(command.span):
                if "input_path" in command.arguments:
                    read_bytes(Path(command.arguments["input_path"]))  # reports a missing file at this command
                if command.method_name:
                    getattr(self, command.method_name)(**command.arguments)

    def set_model(self, input_path: str) -> None:
        self._discard_model()
        read_inputs(input_path, dialect=self.dialect)
        self.model_path = input_path

    def add_data(self, input_path: str) -> None:
        self.data_paths.append(input_path)

    def compile_model(self, chain_count: int = 1) -> None:
        if self.model_path is None:
            raise make_error("bad-command", "no model has been read")
        if chain_count > MAX_CHAIN_COUNT:
            raise make_error("too-large", f"{chain_count:,} chains exceed the limit of {MAX_CHAIN_COUNT:,}")
        self._earlier_problems = self.problems
        self._compiled_data = self._list_data_sources()
        self.inits_paths, self.monitors = [[] for _ in range(chain_count)], {}
        self._session = Session(self._load_model(None), chain_count, self.seed)

    def add_inits(self, input_path: str, chain_number: int | None = None) -> None:
        for index in range(len(self.inits_paths)) if chain_number is None else [self._get_chain_index(chain_number)]:
            self.inits_paths[index].append(input_path)
        self._has_new_inits = bool(self._get_compiled_session())

    def set_seed(self, seed: int) -> None:
        self.seed = seed
        if self._session:
            self._session.set_seed(seed)

    def update_model(self, iteration_count: int, thin: int = 1) -> None:
        session = self._get_session()
        self.print_line(f"Updating {iteration_count}")
        session.update(iteration_count, thin)

    def set_monitor(self, node: str, thin: int = 1, kind: str = "trace") -> None:
        """Start a monitor. As in the original programs, an unknown node is reported and the script continues."""
        try:
            self._add_monitor((kind, "".join(node.split())), node, thin)
        except BugsError as exception:
            if exception.diagnostics[0].code != "bad-monitor":
                raise
            self._emit_warning(exception.diagnostics[0].message)

    def clear_monitors(self, node: str, kind: str = "trace") -> None:
        for key in [key for key in self.monitors if key[0] == kind and _matches_node(key[1], node)]:
            self._get_session().monitors.remove(self.monitors.pop(key))

    def print_directory(self, directory: Path) -> None:
        self.print_line(os.path.abspath(directory))

    def _add_monitor(self, key: tuple[str, str], node: str, thin: int = 1) -> None:
        if key not in self.monitors:
            self.monitors[key] = self._get_session().add_monitor(node, thin)

    def _collect_series(self, node: str, kind: str) -> list[Series]:
        """Return the recorded draws of `node`, or of every monitor of `kind` if `node` is `*`."""
        session, selection = self._get_session(), []
        for (monitor_kind, _), monitor in self.monitors.items():
            if (
                monitor_kind == kind
                and len(monitor.iterations)
                and node.partition("[")[0].strip() in ("*", monitor.name)
            ):
                series = session.collect_series(monitor)
                if "[" in node:
                    (flat_indices,) = select_monitors(session.model.graph, [node]).values()
                    mask = np.isin(series.variable.flat_indices, flat_indices)
                    series = replace(series, variable=series.variable.select_elements(mask))
                selection += [series] * bool(len(series.variable.flat_indices))
        return selection

    def _report_missing_draws(self, node: str) -> None:
        """Continue after a command that has nothing to write, so that later commands still save their draws."""
        self.has_missing_output = True
        # runjags searches the output for the first four words.
        self._emit_warning(f"There are no monitors with draws of {node}, so the command was skipped")

    def _emit_warning(self, message: str) -> None:
        warnings.warn(f"{self._span.source.name}:{self._span.line}: {message}", stacklevel=2)

    def _discard_model(self) -> None:
        self._earlier_problems = self.problems
        self.model_path, self._session, self.monitors, self._has_new_inits = None, None, {}, False

    def _list_data_sources(self) -> list[Any]:
        return list(self.data_paths)

    def _load_model(self, inits: list[Any] | None) -> semantics.Model:
        model = semantics.load_model(self.model_path, self._compiled_data or None, inits, self.dialect)
        for note in model.notes:
            if inits is None or note not in self._get_compiled_session().model.notes:
                self._emit_warning(note)
        return model

    def _get_chain_index(self, chain_number: int) -> int:
        if chain_number > (chain_count := self._get_compiled_session().settings.chains):
            raise make_error("bad-command", f"there is no chain {chain_number}: the model has {chain_count}")
        return chain_number - 1

    def _get_compiled_session(self) -> Session:
        if self._session is None:
            raise make_error("bad-command", "the model has not been compiled")
        return self._session

    def _get_session(self) -> Session:
        """Return the session, after applying the initial values read since the last call."""
        session = self._get_compiled_session()
        if self._has_new_inits:
            self._has_new_inits = False
            session.restart_chains(self._load_model([self._merge_inits(paths) for paths in self.inits_paths]))
            if self.seed is None and session.model.seed is not None:
                # Parallel processes may differ only in .RNG.name, so the seed depends on the entire files.
                checksums = [zlib.crc32(read_bytes(Path(path))) for paths in self.inits_paths for path in paths]
                session.set_seed([session.model.seed, *checksums])
        return session

    def _merge_inits(self, paths: list[str]) -> Any:
        """Return one chain's initial values as a single source. A later file overrides an earlier one."""
        if len(paths) == 1:
            return paths[0]
        inputs = [read_inputs(str(self.model_path), inits=path, dialect=self.dialect) for path in paths]
        chains = [chain for item in inputs for chain in item.resolve_dialect(self.dialect).inits]
        return {name: values for chain in chains for name, values in chain.items()}


def _matches_node(monitored_node: str, node: str) -> bool:
    return "".join(node.split()) in ("*", monitored_node, monitored_node.partition("[")[0])


def _check_output(command: Command, protected_paths: set[str]) -> None:
    if "output_path" in command.arguments:
        check_writable(command.arguments["output_path"], protected_paths)
    if "stem" in command.arguments:
        layout = command.arguments.get("layout", JAGS_LAYOUT)
        for suffix in (layout.index_suffix, *map(layout.chain_suffix.format, range(1, 10))):
            check_writable(command.arguments["stem"] + suffix, protected_paths)
