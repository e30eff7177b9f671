"""The commands that are particular to JAGS."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bugs2pymc.analysis.evaluation_plan import DEVIANCE
from bugs2pymc.data import read_inputs
from bugs2pymc.errors import make_error
from bugs2pymc.files import write_atomically
from bugs2pymc.ir.graph import Role
from bugs2pymc.results.coda_files import JAGS_LAYOUT, sort_column_major
from bugs2pymc.scripts.console import Console
from bugs2pymc.scripts.session import reduce_draws, to_jags_axes

# The monitors of JAGS's dic module. With type(mean), each has one value per observation, pooled over the chains.
DIC_NODES = (DEVIANCE, "pD", "popt")
DIC_KIND = "dic"


class JagsConsole(Console):
    dialect = "jags"

    def clear_model(self) -> None:
        self._discard_model()
        self.print_line("Deleting model")

    def clear_data(self) -> None:
        self.data_paths = []

    def initialize_model(self) -> None:
        self._get_session()

    def adapt_model(self, iteration_count: int) -> None:
        self._get_session().update(iteration_count)

    def set_monitor(self, node: str, thin: int = 1, kind: str = "trace") -> None:
        if self._is_dic_node(node) and kind == "mean":
            self._add_monitor((DIC_KIND, node), DEVIANCE, thin)
        elif self._is_dic_node(node) and node != DEVIANCE:
            raise make_error("unsupported", f"{node} has no {kind} monitor", help=f"write monitor {node}, type(mean)")
        else:
            super().set_monitor(node, thin, kind)

    def clear_monitors(self, node: str, kind: str = "trace") -> None:
        super().clear_monitors(node, DIC_KIND if self._is_dic_node(node) and kind == "mean" else kind)

    def write_coda(self, node: str, stem: str) -> None:
        """Write traces as CODA files, means and variances as `STEMtableN.txt`, and DIC terms as `STEMtable0.txt`."""
        if traces := self._collect_series(node, "trace"):
            JAGS_LAYOUT.write_files(stem, traces)
        variables = [
            sort_column_major(reduce_draws(series.variable, kind).drop_undefined())
            for kind in ("mean", "variance")
            for series in self._collect_series(node, kind)
        ]
        tables = {
            chain + 1: [row for item in variables for row in zip(item.labels, item.values[chain, 0], strict=True)]
            for chain in range(self._get_session().settings.chains)
        }
        tables[0] = self._list_dic_rows(node)
        for number, rows in tables.items():
            if rows:
                text = "".join(f"{label} {_format_r_number(value)}\n" for label, value in rows)
                write_atomically(f"{stem}table{number}.txt", text)
        if not (traces or any(tables.values())):
            self._report_missing_draws(node)

    def write_data(self, output_path: str) -> None:
        write_atomically(output_path, _format_r_dump(self._get_session().get_data()))

    def write_parameters(self, output_path: str, chain_number: int = 1) -> None:
        session = self._get_session()
        parameters = session.get_parameters(self._get_chain_index(chain_number))
        # With a generator and a seed, a run that continues from this file is reproducible, here and in JAGS.
        header = f'`.RNG.name` <- "base::Mersenne-Twister"\n`.RNG.seed` <- {session.generate_seed()}\n'
        write_atomically(output_path, header + _format_r_dump(parameters))

    def write_monitors(self, output_path: str, kind: str = "trace") -> None:
        members = []
        for series in self._collect_series("*", kind):
            values = to_jags_axes(reduce_draws(series.variable, kind).to_dense(), kind)
            axis_names = ["iteration", "chain"] if kind == "trace" else ["chain"]
            names = ",".join(f'"{name}"' for name in [""] * (values.ndim - len(axis_names)) + axis_names)
            dimensions = f"structure({_format_r_vector(np.array(values.shape))}, .Names = c({names}))"
            members.append(f'"{series.variable.name}" = structure({_format_r_vector(values)}, .Dim = {dimensions})')
        write_atomically(output_path, f"`{kind}` <-\nlist(" + ",\n".join(members) + ")\n")

    def write_samplers(self, output_path: str) -> None:
        statements = self._get_session().model.graph.get_stochastic(Role.LATENT)
        names = dict.fromkeys(statement.target.name for statement in statements)
        write_atomically(output_path, "".join(f"1\tbugs2pymc\t{name}\n" for name in names))

    def list_directory(self, directory: Path) -> None:
        self.print_line("\n".join(sorted(os.listdir(directory))))

    def _is_dic_node(self, node: str) -> bool:
        return node in DIC_NODES and node not in self._get_session().model.graph.arrays

    def _list_dic_rows(self, node: str) -> list[tuple[str, float]]:
        rows: list[tuple[str, float]] = []
        tables: dict[bytes, Any] = {}  # monitors of the same iterations share one computation
        for (kind, name), monitor in self.monitors.items():
            if kind == DIC_KIND and node in ("*", name) and len(monitor.iterations):
                from bugs2pymc.results import dic

                if (key := monitor.iterations.tobytes()) not in tables:
                    tables[key] = dic.compute_pointwise_dic(self._get_session().collect_fit(monitor))
                rows += tables[key][name].items()
        return rows

    def _list_data_sources(self) -> list[Any]:
        """Return later files as mappings, because in JAGS their values replace those of earlier files."""
        later_inputs = [read_inputs(str(self.model_path), path, dialect="jags") for path in self.data_paths[1:]]
        return [*self.data_paths[:1], *(inputs.resolve_dialect("jags").data for inputs in later_inputs)]


def _format_r_number(value: float) -> str:
    return repr(float(value)).removesuffix(".0").replace("inf", "Inf").replace("nan", "NA")


def _format_r_vector(values: np.ndarray) -> str:
    return f"c({','.join(map(_format_r_number, values.ravel(order='F').tolist()))})"


def _format_r_dump(arrays: Mapping[str, np.ndarray]) -> str:
    lines = []
    for name, values in sorted(arrays.items()):
        text = _format_r_vector(values) if values.ndim else _format_r_number(float(values))
        if values.ndim > 1:
            text = f"structure({text}, .Dim = {_format_r_vector(np.array(values.shape))})"
        lines.append(f"`{name}` <- {text}\n")
    return "".join(lines)
