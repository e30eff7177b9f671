"""The parser of JAGS command files. It follows the console grammar of JAGS 4."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bugs2pymc.data.files import read_source
from bugs2pymc.errors import Source, Span, make_error, suggest_name
from bugs2pymc.scripts.commands import (
    QUOTED_PATTERN,
    Command,
    WorkingDirectory,
    iterate_lines,
    locate_errors,
    make_unsupported_error,
    parse_integer,
    unquote,
)

NAME_PATTERN = rf"{QUOTED_PATTERN}|[\w.~:/\\+-]+"
PLACEHOLDER_PATTERNS = {"NODE": r"[\w.]+(?:\s*\[[^\]]*\])?|\*"}  # every other placeholder is a `NAME_PATTERN`
OPTION_PATTERN = rf"(\w+)\s*\(\s*({NAME_PATTERN})\s*\)"
OPTIONS_PATTERN = rf"(?P<options>(?:\s*,\s*{OPTION_PATTERN}(?:\s*(?:,\s*)?{OPTION_PATTERN})?)?)"

# Syntax, console method and permitted options. The first match applies. A placeholder in capitals is an argument.
GRAMMAR = [
    ("model in INPUT_PATH", "set_model", ()),
    ("model clear", "clear_model", ()),
    ("data in INPUT_PATH", "add_data", ()),
    ("data to OUTPUT_PATH", "write_data", ()),
    ("data clear", "clear_data", ()),
    ("parameters in INPUT_PATH", "add_inits", ("chain",)),
    ("inits in INPUT_PATH", "add_inits", ("chain",)),
    ("parameters to OUTPUT_PATH", "write_parameters", ("chain",)),
    ("compile", "compile_model", ("nchains",)),
    ("initialize", "initialize_model", ()),
    ("adapt ITERATION_COUNT", "adapt_model", ("by",)),
    ("update ITERATION_COUNT", "update_model", ("by",)),
    ("monitor clear NODE", "clear_monitors", ("type",)),
    ("monitor set NODE", "set_monitor", ("thin", "type")),
    ("monitor NODE", "set_monitor", ("thin", "type")),
    ("monitors to OUTPUT_PATH", "write_monitors", ("type",)),
    ("coda NODE", "write_coda", ("stem",)),
    ("samplers to OUTPUT_PATH", "write_samplers", ()),
    ("set seed SEED", "set_seed", ()),
    ("pwd", "print_directory", ()),
    ("dir", "list_directory", ()),
    # The parser executes these itself.
    ("cd DIRECTORY", "cd", ()),
    ("run INPUT_PATH", "run", ()),
    ("load MODULE", "load", ()),
    ("exit", "exit", ()),
    # These only tune or list JAGS's samplers.
    ("autoadapt ITERATION_COUNT", "", ()),
    ("forceadapt ITERATION_COUNT", "", ("by",)),
    ("unload MODULE", "", ()),
    ("set factory FACTORY STATUS", "", ("type",)),
    ("list factories", "", ("type",)),
    ("list modules", "", ()),
]
OPTION_PARAMETERS = {"chain": "chain_number", "nchains": "chain_count", "thin": "thin", "type": "kind", "stem": "stem"}
INTEGER_MINIMUMS = {"iteration_count": 0, "seed": 0, "chain_number": 1, "chain_count": 1, "thin": 1}
MONITOR_KINDS = ("trace", "mean", "variance")
# The modules of the JAGS distribution. They add samplers, monitors or built-in distributions.
STANDARD_MODULES = ("basemod", "bugs", "dic", "glm", "lecuyer", "mix", "msm")
MAX_INCLUDED_SCRIPTS = 100  # by `run`; bounds recursion


def _compile_syntax(syntax: str) -> re.Pattern[str]:
    pattern = ""
    for word in syntax.split():
        # White space is optional before a quote or an asterisk.
        pattern += r"""(?:\s+|(?=["'*]))""" * bool(pattern)
        pattern += f"(?P<{word.lower()}>{PLACEHOLDER_PATTERNS.get(word, NAME_PATTERN)})" if word.isupper() else word
    return re.compile(pattern + OPTIONS_PATTERN)


def parse_jags_script(source: Source) -> list[Command]:
    directory = WorkingDirectory()
    commands: list[Command] = []
    line_iterators: list[Iterator[tuple[str, Span]]] = [iterate_lines(source)]
    included_count = 0
    while line_iterators:
        if (line := next(line_iterators[-1], None)) is None:
            line_iterators.pop()
            continue
        command = _parse_command(*line, directory)
        if command.method_name == "exit":
            break
        if command.method_name == "cd":
            directory.change_to(command.arguments["directory"], command.span)
        elif command.method_name == "run":
            if (included_count := included_count + 1) > MAX_INCLUDED_SCRIPTS:
                raise make_error("too-large", f"more than {MAX_INCLUDED_SCRIPTS} scripts are run", command.span)
            with locate_errors(command.span):
                line_iterators.append(iterate_lines(read_source(Path(command.arguments["input_path"]))))
        elif command.method_name == "load":
            if unquote(command.arguments["module"]) not in STANDARD_MODULES:
                raise make_unsupported_error(f"the modules are {', '.join(STANDARD_MODULES)}", command.span)
        else:
            commands.append(command)
    return commands


def _parse_command(text: str, span: Span, directory: WorkingDirectory) -> Command:
    text = re.sub(rf"<({QUOTED_PATTERN})>$", r"\1", text)  # JAGS skips the angle brackets, which runjags writes
    keyword = re.split(r"\W", text, maxsplit=1)[0]
    if keyword == "system":
        raise make_unsupported_error("a script cannot run shell commands; run them before or after it", span)
    rules = [rule for rule in GRAMMAR if rule[0].split()[0] == keyword]
    for syntax, method_name, option_names in rules:
        if match := _compile_syntax(syntax).fullmatch(text):
            arguments: dict[str, Any] = match.groupdict()
            options = dict(re.findall(OPTION_PATTERN, arguments.pop("options")))
            if options.keys() <= set(option_names):
                arguments |= {OPTION_PARAMETERS[name]: value for name, value in options.items() if name != "by"}
                if not method_name:
                    return Command(span)
                return Command(span, method_name, _convert_arguments(method_name, arguments, span, directory))
    forms = [syntax + "".join(f"[, {name}(...)]" for name in option_names) for syntax, _, option_names in rules]
    keywords = {syntax.split()[0] for syntax, _, _ in GRAMMAR}
    help_text = f"write {' or '.join(forms)}" if forms else suggest_name(keyword, keywords)
    raise make_error("bad-command", "this is not a JAGS command", span, help=help_text)


def _convert_arguments(
    method_name: str, arguments: dict[str, Any], span: Span, directory: WorkingDirectory
) -> dict[str, Any]:
    if method_name == "write_coda":
        arguments.setdefault("stem", "CODA")
    if method_name in ("print_directory", "list_directory"):
        arguments["directory"] = directory.path
    if arguments.get("kind", "trace") not in MONITOR_KINDS:
        raise make_unsupported_error(f"the monitor types are {', '.join(MONITOR_KINDS)}", span)
    for name, text in arguments.items():
        if name in INTEGER_MINIMUMS:
            arguments[name] = parse_integer(text, f"the {name.replace('_', ' ')}", INTEGER_MINIMUMS[name], span)
        elif name in ("input_path", "output_path", "stem"):
            arguments[name] = directory.resolve_name(text)
    return arguments
