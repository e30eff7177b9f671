"""The parser of OpenBUGS and WinBUGS scripts, in which each command has the form `name(argument, ...)`."""

import os
import re
from typing import Any

from bugs2pymc.errors import Source, Span, make_error, suggest_name
from bugs2pymc.results.coda_files import OPENBUGS_LAYOUT, WINBUGS_LAYOUT
from bugs2pymc.scripts.commands import (
    QUOTED_PATTERN,
    Command,
    WorkingDirectory,
    iterate_lines,
    make_unsupported_error,
    parse_integer,
    unquote,
)

CALL_REGEX = re.compile(rf"([\w.]+)\s*\(((?:{QUOTED_PATTERN}|[^()'\"])*+)\)[\s;]*")
ARGUMENT_REGEX = re.compile(rf"{QUOTED_PATTERN}|(?:\[[^\[\]]*\]|[^,\s])+")

# Command names (OpenBUGS first), console method and parameters. `?` marks an optional one, and `_` an ignored one.
SIGNATURES = [
    ("modelCheck check", "set_model", "input_path"),
    ("modelData data", "add_data", "input_path"),
    ("modelCompile compile", "compile_model", "chain_count?"),
    ("modelInits", "add_inits", "input_path chain_number?"),
    ("inits", "add_inits", "chain_number input_path"),
    ("modelSetRN modelSetSeed set.seed", "set_seed", "seed"),
    ("modelUpdate", "update_model", "iteration_count thin? _? _?"),
    ("update", "update_model", "iteration_count"),
    ("thin.updater", "set_update_thinning", "thin"),
    ("samplesSet set", "set_monitor", "node"),
    ("samplesClear clear", "clear_monitors", "node"),
    ("samplesBeg beg", "select_draws", "first_iteration"),
    ("samplesEnd end", "select_draws", "last_iteration"),
    ("samplesFirstChain first", "select_draws", "first_chain"),
    ("samplesLastChain last", "select_draws", "last_chain"),
    ("samplesThin thin.samples", "select_draws", "thin"),
    ("samplesStats stats", "print_statistics", "node"),
    ("samplesCoda coda", "write_coda", "node stem?"),
    ("summarySet set.summary", "set_summary_monitor", "node"),
    ("summaryClear clear.summary", "clear_summary_monitors", "node"),
    ("summaryStats summaryMean stats.summary mean.summary", "print_summary_statistics", "node"),
    ("dicSet dic.set", "set_dic_monitor", ""),
    ("dicClear dic.clear", "clear_dic_monitor", ""),
    ("dicStats dic.stats", "print_dic", ""),
    ("modelSaveLog save", "write_log", "output_path"),
    ("modelGetWD", "print_directory", ""),
    (
        "samplesDensity samplesAutoC samplesTrace samplesHistory samplesQuantiles samplesBgr "
        "density autoC trace history quantiles gr",
        "skip_plot",
        "_ _?",
    ),
    # The parser executes these itself.
    ("modelSetWD", "cd", "directory"),
    ("modelQuit quit", "exit", "_?"),
    # These only tune the old samplers or the display. Missing initial values are always generated.
    (
        "modelGenInits modelDisplay modelOutput modelPrecision modelDisable modelEnable modelSetAP modelSetIts "
        "modelSetOR gen.inits display over.relax refresh blockfe",
        "",
        "_? _?",
    ),
]
SIGNATURES_BY_NAME = {
    name: (method_name, parameters.split()) for names, method_name, parameters in SIGNATURES for name in names.split()
}
UNSUPPORTED_REASONS = {
    r"ranks\w+|\w+\.rank": "monitor the rank() function in the model instead",
    r"modelExternalize|modelInternalize|modelSaveState|save\.state": "bugs2pymc run --out saves a fit to continue",
    r"info\w+|modelGet\w+": "bugs2pymc check describes the model and its samplers",
}
INTEGER_MINIMUMS = {
    **dict.fromkeys(("iteration_count", "seed", "first_iteration"), 0),
    **dict.fromkeys(("chain_count", "chain_number", "thin", "last_iteration", "first_chain", "last_chain"), 1),
}


def is_bugs_script(source: Source) -> bool:
    """Return whether the first command has the form of a call, which no JAGS command has."""
    return any(re.match(r"[\w.]+\s*\(", text) for text, _ in [next(iterate_lines(source), ("", None))])


def parse_bugs_script(source: Source) -> list[Command]:
    directory = WorkingDirectory()
    commands: list[Command] = []
    for text, line_span in iterate_lines(source):
        offset = 0
        while offset < len(text):  # a line may hold several commands
            if not (call := CALL_REGEX.match(text, offset)):
                message = "this is not a script command"
                raise make_error("bad-command", message, line_span, help="write name(argument, ...)")
            offset = call.end()
            span = Span(source, line_span.start + call.start(), line_span.start + call.end(2) + 1)
            command = _parse_command(call[1], ARGUMENT_REGEX.findall(call[2]), span, directory)
            if command.method_name == "exit":
                return commands
            if command.method_name == "cd":
                directory.change_to(command.arguments["directory"], span)
            else:
                commands.append(command)
    return commands


def _parse_command(name: str, texts: list[str], span: Span, directory: WorkingDirectory) -> Command:
    if name not in SIGNATURES_BY_NAME:
        for pattern, reason in UNSUPPORTED_REASONS.items():
            if re.fullmatch(pattern, name):
                raise make_unsupported_error(reason, span)
        raise make_error(
            "bad-command", f"there is no command {name}", span, help=suggest_name(name, SIGNATURES_BY_NAME)
        )
    method_name, parameters = SIGNATURES_BY_NAME[name]
    if not sum(not parameter.endswith("?") for parameter in parameters) <= len(texts) <= len(parameters):
        help_text = f"write {name}({', '.join(parameter.rstrip('?') for parameter in parameters)})"
        raise make_error("bad-command", f"{name} has the wrong number of arguments", span, help=help_text)
    arguments: dict[str, Any] = {
        parameter.rstrip("?"): unquote(text) for parameter, text in zip(parameters, texts, strict=False)
    }
    arguments.pop("_", None)
    if method_name == "add_inits":
        arguments.setdefault("chain_number", "1")
    elif method_name == "write_coda":
        arguments.setdefault("stem", "" if name == "samplesCoda" else "coda")
        arguments["layout"] = OPENBUGS_LAYOUT if name == "samplesCoda" else WINBUGS_LAYOUT
    elif method_name == "print_directory":
        arguments["directory"] = directory.path
    for parameter, text in arguments.items():
        if parameter in INTEGER_MINIMUMS:
            minimum = INTEGER_MINIMUMS[parameter]
            arguments[parameter] = parse_integer(text, f"the {parameter.replace('_', ' ')}", minimum, span)
        elif parameter == "stem":
            arguments[parameter] = directory.resolve_name(text)
        elif parameter == "input_path":
            arguments[parameter] = _add_default_suffix(directory.resolve_name(text))
        elif parameter == "output_path":  # the log is always plain text
            arguments[parameter] = re.sub(r"(\.odc|\.txt)?$", ".txt", directory.resolve_name(text), count=1)
    return Command(span, method_name, arguments)


def _add_default_suffix(path: str) -> str:
    """WinBUGS scripts may omit a file's suffix."""
    return next(filter(os.path.isfile, (path, f"{path}.odc", f"{path}.txt")), path)
