"""The `%%bugs` cell magic. `%load_ext bugs2pymc` registers it."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, cell_magic, magics_class, no_var_expand
from IPython.core.magic_arguments import argument, magic_arguments, parse_argstring

from bugs2pymc import api
from bugs2pymc.batch.data_nodes import find_input_names, find_leaf_names, find_stochastic_names
from bugs2pymc.data import read_inputs
from bugs2pymc.data.files import make_source
from bugs2pymc.errors import make_error
from bugs2pymc.syntax import tree

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from bugs2pymc.results import Fit

SAMPLING_OPTIONS = ("seed", "chains", "ess", "draws", "burn_in", "thin", "max_time")


@magics_class
class BugsMagics(Magics):
    @magic_arguments()
    @argument("name", nargs="?", help="The variable that receives the result.")
    @argument("--data", action="append", help="Variables or a file. Overrides the automatic selection.")
    @argument("--inits", action="append", help="A variable or a file with initial values.")
    @argument("--monitor", action="append", help="Names, elements and ranges: mu,theta[1:3].")
    @argument("--seed", type=int)
    @argument("--chains", type=int)
    @argument("--ess", type=float)
    @argument("--draws", type=int)
    @argument("--burn-in", type=int)
    @argument("--thin", type=int)
    @argument("--max-time", type=float)
    @argument("--method", choices=("auto", "metropolis", "gibbs", "advi"), default="auto")
    @argument("--dialect", choices=("jags", "winbugs"))
    @argument("--check", action="store_true", help="Describe the model and its sampling plan.")
    @argument("--translate", action="store_true", help="Print the model as PyMC source.")
    @no_var_expand
    @cell_magic
    def bugs(self, line: str, cell: str) -> Fit | None:
        """Sample the BUGS model in the cell, with data from the notebook's variables."""
        options = parse_argstring(self.bugs, line)
        if options.name and not options.name.isidentifier():
            raise UsageError(f"{options.name} cannot be the name of a variable")
        assert self.shell is not None
        variables = self.shell.user_ns
        model: Any = make_source(options.name or "<cell>", cell)
        if options.data:
            data = [source for option_value in options.data for source in _resolve_data_option(option_value, variables)]
        else:
            data = [_infer_data(read_inputs(model, dialect=options.dialect).resolve_dialect("jags").program, variables)]
            print(f"data from the notebook: {', '.join(data[0]) or 'none'}")
        inits = [
            source for option_value in options.inits or () for source in _resolve_data_option(option_value, variables)
        ]
        inputs = {"data": data, "inits": inits, "dialect": options.dialect}
        result: Any
        if options.check or options.translate:
            result = (api.translate if options.translate else api.check)(model, **inputs)
            print(result)
        else:
            settings = {name: getattr(options, name) for name in SAMPLING_OPTIONS if getattr(options, name) is not None}
            monitor = [option_value.strip("\"'") for option_value in options.monitor or ()]
            result = api.sample(model, monitor=monitor, method=options.method, **inputs, **settings)
        if options.name:
            variables[options.name] = result
        return None if isinstance(result, str) else result


def _get_variable(name: str, variables: Mapping[str, Any]) -> Any:
    """Return the variable `name`, or None if it is undefined, a callable or a module. `n_obs` matches `n.obs`."""
    value = variables.get(name, variables.get(name.replace(".", "_")))
    return None if callable(value) or isinstance(value, type(sys)) else value


def _infer_data(program: tree.Program, variables: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `variables` that are inputs or outcomes of `program`.

    A variable named like a parameter is often a true value from a simulation. Including it would fix the parameter,
    and excluding it might drop an observed covariate, so it raises an `ambiguous-data` error.
    """
    stochastic_variables = [
        name for name in find_stochastic_names(program) if _get_variable(name, variables) is not None
    ]
    if ambiguous_names := [
        name for name in stochastic_variables if name not in find_leaf_names(program, stochastic_variables)
    ]:
        data_names = sorted({*find_input_names(program), *stochastic_variables} - set(ambiguous_names))
        raise make_error(
            "ambiguous-data",
            f"the notebook has a variable {ambiguous_names[0]}, which may be data or may be a parameter to estimate",
            help=f"name the data: --data {','.join(data_names)} estimates {', '.join(ambiguous_names)}",
        )
    values_by_name = {
        name: _get_variable(name, variables) for name in sorted({*find_input_names(program), *stochastic_variables})
    }
    return {name: value for name, value in values_by_name.items() if value is not None}


def _resolve_data_option(option_value: str, variables: Mapping[str, Any]) -> list[Any]:
    """Return the data sources that `option_value` names: a path, or comma-separated variables.

    A mapping, a data frame or a list of mappings contributes its contents.
    """
    option_value = option_value.strip("\"'")
    values_by_name = {name.strip(): _get_variable(name.strip(), variables) for name in option_value.split(",")}
    if missing_names := [name for name, value in values_by_name.items() if value is None]:
        if len(values_by_name) == 1 and not option_value.isidentifier():
            return [option_value]
        raise make_error("unknown-variable", f"the notebook has no variable {missing_names[0]}")
    sources, array_variables = [], {}
    for name, value in values_by_name.items():
        if isinstance(value, list) and value and all(isinstance(item, Mapping) for item in value):
            sources += value
        elif isinstance(value, Mapping) or hasattr(value, "columns"):
            sources.append(value)
        else:
            array_variables[name] = value
    return [*sources, array_variables] if array_variables else sources


def load_ipython_extension(shell: InteractiveShell) -> None:
    shell.register_magics(BugsMagics)
