"""The parser for R dumps, WinBUGS lists and simple R data statements. It interprets them, and never runs R."""

import re
from dataclasses import dataclass, field, replace

import numpy as np

from bugs2pymc import limits
from bugs2pymc.data.entries import Entry, EntrySet, make_container_entry, merge_entry_sets
from bugs2pymc.data.files import make_source
from bugs2pymc.data.r_functions import COMPARISON_OPERATORS, FUNCTIONS, apply_operator, get_member, select_elements
from bugs2pymc.data.r_values import NULL, Argument, CharacterVector, NumericVector, RList, RValue, make_data_error
from bugs2pymc.errors import MAX_QUOTED_CHARACTERS, BugsError, Diagnostic, Source, Span, make_error, suggest_name
from bugs2pymc.syntax.lexer import NUMBER_PATTERN
from bugs2pymc.syntax.tree import Dialect

WHITESPACE_PATTERN = r"(?:\s|\#[^\n]*+)*+"
QUOTED_STRING_PATTERN = r""""(?:[^"\\]|\\[\s\S])*+"|'(?:[^'\\]|\\[\s\S])*+'|`[^`]*+`"""
# Word wrap in WinBUGS documents can insert a line break after the dot of `.Dim`.
TOKEN_REGEX = re.compile(
    rf"{WHITESPACE_PATTERN}(?:(?P<number>{NUMBER_PATTERN}L?)|(?P<name>\.\s+(?:Dim|Data)\b|(?:[^\W\d]|\.)[\w.]*)"
    rf"|(?P<string>{QUOTED_STRING_PATTERN})|(?P<symbol><-|[<>=!]=|%[/*a-z]*%|.|\Z))"
)
ASSIGNMENT_OPERATOR_REGEX = re.compile(rf"{WHITESPACE_PATTERN}(?:<-|=(?!=))")
CONSTANTS = {
    **dict.fromkeys(("NA_integer_", "NA_real_", "NA", "NaN"), np.nan),
    **{"Inf": np.inf, "TRUE": 1.0, "FALSE": 0.0, "T": 1.0, "F": 0.0, "pi": np.pi},
}
FAST_PATH_REPLACEMENTS = {"NA_integer_": "NA", "NA_real_": "NA", "TRUE": " 1 ", "FALSE": " 0 "}
SLOW_PATH_CHARACTER_REGEX = re.compile(r"[^-+0-9.eE,\sLNA]")
# An `L` that is not the suffix of a number is a variable, as in `c(L1, L2)`.
VARIABLE_L_REGEX = re.compile(r"L(?<![0-9]L)")
LITERAL_END_REGEX = re.compile(r"(?:[0-9.]|NA)\Z")
R_ONLY_ATTRIBUTES = {"dim", "dimnames", ".Dimnames", ".Names", "names", "levels", ".Label", "class"}
R_ONLY_FUNCTIONS = FUNCTIONS.keys() - {"c", "list", "structure"}
# R's operators, lowest precedence first.
PRECEDENCE_LEVELS = (("!",), tuple(COMPARISON_OPERATORS), ("+", "-"), ("*", "/"), ("%%", "%/%"), (":",), ("^",))
PRECEDENCE = {operator: level for level, group in enumerate(PRECEDENCE_LEVELS) for operator in group}
# The cost of one string and of one list member, in array elements. Heuristic: Python objects against a NumPy loop.
STRING_COST_ELEMENTS, MEMBER_COST_ELEMENTS = 10, 10_000


@dataclass(slots=True)
class REnvironment:
    """The variables that one file has assigned so far, and the number of elements that it has computed."""

    variables: dict[str, RValue] = field(default_factory=dict)
    computed_element_count: int = 0


class RDataParser:
    """A recursive descent parser. It tokenizes on demand, so that a long numeric vector can bypass the tokenizer."""

    def __init__(self, source: Source, start: int = 0, environment: REnvironment | None = None) -> None:
        self.source = source
        self.environment = environment or REnvironment()
        self.referenced_names: set[str] = set()
        self.has_r_syntax = False
        self.array_notations: set[str] = set()
        self.nesting_depth = 0
        self.bracket_depth = 0
        self.seek_offset(start)

    def seek_offset(self, offset: int) -> None:
        match = TOKEN_REGEX.match(self.source.text, offset)
        assert match and match.lastgroup
        self.consumed_offset = offset
        self.token_kind, self.token_text = match.lastgroup, match[match.lastgroup]
        self.token_span = Span(self.source, *match.span(self.token_kind))

    def consume_token(self) -> Span:
        span = self.token_span
        self.seek_offset(span.end)
        return span

    def accept_token(self, symbol: str) -> bool:
        is_match = self.token_text == symbol
        if is_match:
            self.consume_token()
        return is_match

    def make_unexpected_token_error(self, expected: str, help: str = "") -> BugsError:
        if not self.token_text:
            return make_data_error(
                f"expected {expected}, but the text ends",
                Span(self.source, self.consumed_offset, self.consumed_offset),
                help,
            )
        if self.token_text in "\"'`":
            return make_error("unclosed", f"this {self.token_text} is never closed", self.token_span)
        quoted_text = (
            self.token_text[:MAX_QUOTED_CHARACTERS]
            if self.token_text.isprintable()
            else ascii(self.token_text[:MAX_QUOTED_CHARACTERS])
        )
        return make_data_error(f"expected {expected}, but found `{quoted_text}`", self.token_span, help)

    def is_at_assignment(self) -> bool:
        return self.token_kind in ("name", "string") and bool(
            ASSIGNMENT_OPERATOR_REGEX.match(self.source.text, self.token_span.end)
        )

    def parse_argument(self) -> Argument:
        """argument = [NAME ("=" | "<-")] value"""
        span, name = self.token_span, ""
        if self.is_at_assignment():
            name = self.token_text[1:-1] if self.token_kind == "string" else "".join(self.token_text.split())
            self.consume_token()
            self.consume_token()
        is_variable = not name and self.token_text in self.environment.variables
        value = self.parse_value()
        return Argument(name, value, Span(self.source, span.start, self.consumed_offset) if is_variable else span)

    def is_at_line_start(self) -> bool:
        return self.source.text.find("\n", self.consumed_offset, self.token_span.start) >= 0

    def is_at_continuation(self) -> bool:
        """Return whether the current token may extend a complete value: outside brackets, a line break ends it."""
        return self.token_kind == "symbol" and (self.bracket_depth > 0 or not self.is_at_line_start())

    def parse_value(self, min_precedence: int = 0) -> RValue:
        """value = operand {OPERATOR operand}, for operators whose precedence is at least `min_precedence`."""
        start_span = self.token_span
        if self.nesting_depth >= limits.MAX_NESTING_DEPTH:
            raise make_error("too-deep", f"brackets are nested more than {limits.MAX_NESTING_DEPTH} deep", start_span)
        self.nesting_depth += 1
        value = self.parse_operand()
        while self.token_text in ("[", "$") and self.is_at_continuation():
            value = self.parse_selection(Argument("", value, start_span))
        while self.token_text != "!" and PRECEDENCE.get(self.token_text, -1) >= min_precedence:
            if not self.is_at_continuation():
                break
            self.check_missing_comma()
            operator = self.consume_token().text
            right_span = self.token_span
            right = self.parse_value(PRECEDENCE[operator] + (operator != "^"))
            operands = [Argument("", value, start_span), Argument("", right, right_span)]
            span = Span(self.source, start_span.start, self.consumed_offset)
            value = self.count_computed_value(apply_operator(operator, operands, span), span)
        self.nesting_depth -= 1
        return value

    def check_missing_comma(self) -> None:
        """Reject `1 -2`, which is two values without a comma more often than it is a subtraction."""
        text, span = self.source.text, self.token_span
        is_detached_sign = self.token_text == "-" and self.consumed_offset < span.start
        follows_literal = LITERAL_END_REGEX.search(text, max(self.consumed_offset - 2, 0), self.consumed_offset)
        if is_detached_sign and follows_literal and re.match(NUMBER_PATTERN, text[span.end : span.end + 2]):
            raise self.make_unexpected_token_error("`,`", "is a comma missing? To subtract, write a - b")

    def count_computed_value[V: RValue](self, value: V, span: Span) -> V:
        """Charge `value`, which only R can compute, against the file's limit, and return it."""
        self.has_r_syntax = True
        self.environment.computed_element_count += _measure_value(value, span)
        if self.environment.computed_element_count > limits.MAX_COMPUTED_ELEMENTS:
            message = f"these statements compute more than the limit of {limits.MAX_COMPUTED_ELEMENTS:,} elements"
            raise make_error("too-large", message, span)
        return value

    def parse_operand(self) -> RValue:
        """operand = NUMBER | STRING | NAME | call | "(" value ")" | ("-" | "+" | "!") value"""
        kind, text = self.token_kind, self.token_text
        if kind == "symbol" and text not in ("(", "-", "+", "!"):
            raise self.make_unexpected_token_error("a value", "write NA for a missing value" * (text in (",", ")")))
        span = self.consume_token()
        if kind == "number":
            self.has_r_syntax |= text.endswith("L")
            return NumericVector(np.array([float(text.rstrip("L"))]))
        if kind == "string":
            return CharacterVector((text[1:-1],))
        if kind == "name":
            return (
                self.parse_call(span)
                if self.token_text == "(" and self.is_at_continuation()
                else self.get_variable(span)
            )
        self.bracket_depth += text == "("
        value = self.parse_value(0 if text in "(!" else PRECEDENCE["^"])
        if text == "(":
            self.expect_closing_bracket(span)
            return value
        if text == "-" and isinstance(value, NumericVector) and value.numbers.size == 1:
            return replace(value, numbers=-value.numbers, is_logical=False)  # a negative literal, valid in WinBUGS
        return self.count_computed_value(apply_operator(text, [Argument("", value, span)], span), span)

    def get_variable(self, name: Span) -> RValue:
        if name.text in self.environment.variables:
            self.referenced_names.add(name.text)
            value = self.environment.variables[name.text]
            return value if self.token_text == "$" else self.count_computed_value(value, name)
        if name.text in CONSTANTS:
            self.has_r_syntax |= name.text != "NA"
            return NumericVector(np.array([CONSTANTS[name.text]]), is_logical=name.text in ("TRUE", "FALSE", "T", "F"))
        if name.text in ("NULL", "NA_character_"):
            return NULL if name.text == "NULL" else CharacterVector(("",))
        raise make_error(
            "undefined-variable",
            f"`{name.text}` is not a value, and no earlier statement assigns it",
            name,
            help=suggest_name(name.text, [*self.environment.variables, "NA", "TRUE", "FALSE", "Inf"])
            or f"write {name.text} <- values above this statement",
        )

    def parse_selection(self, container: Argument) -> RValue:
        """selection = "$" NAME | "[" [value] {"," [value]} "]" """
        opening_span = self.consume_token()
        if opening_span.text == "$":
            return self.count_computed_value(get_member(container, self.consume_token()), opening_span)
        self.bracket_depth += 1
        indices: list[Argument | None] = []
        while not indices or self.accept_token(","):
            span = self.token_span
            indices.append(None if self.token_text in (",", "]") else Argument("", self.parse_value(), span))
        self.expect_closing_bracket(opening_span)
        span = Span(self.source, container.span.start, self.consumed_offset)
        return self.count_computed_value(select_elements(container, indices, span), span)

    def parse_call(self, name: Span) -> RValue:
        """call = NAME "(" [argument {"," argument}] ")" """
        if name.text not in FUNCTIONS:
            raise make_error(
                "bad-data",
                f"`{name.text}` is not a function that a data file can use",
                name,
                note="data files are read, not run as R code",
                help="compute the values in R, and save them with dump() or saveRDS()",
            )
        if name.text == "c" and (numbers := self.parse_numeric_vector()) is not None:
            return NumericVector(numbers)
        opening_span = self.consume_token()
        self.bracket_depth += 1
        args: list[Argument] = []
        while self.accept_token(",") if args else self.token_text != ")":
            # After a named argument, a trailing comma cannot stand for a missing value, as it may in `c(1, 2, )`.
            if self.token_text == ")" and (name.text == "list" or args[-1].name):
                break
            args.append(self.parse_argument())
        self.expect_closing_bracket(opening_span)
        with np.errstate(all="ignore"):
            value = FUNCTIONS[name.text](args, name)
        if name.text in R_ONLY_FUNCTIONS:
            self.count_computed_value(value, name)
        if name.text == "structure":
            self.has_r_syntax |= any(arg.name in R_ONLY_ATTRIBUTES for arg in args)
            self.array_notations |= {value.notation} if isinstance(value, NumericVector) else set()
        return value

    def expect_closing_bracket(self, opening_span: Span) -> None:
        closing_bracket = ")" if opening_span.text == "(" else "]"
        if not self.token_text or self.token_text == "list":
            help_text = f"is a {closing_bracket} missing, or the file truncated?"
            raise make_error("unclosed", f"this {opening_span.text} is never closed", opening_span, help=help_text)
        if not self.accept_token(closing_bracket):
            raise self.make_unexpected_token_error(f"`,` or `{closing_bracket}`", "is a comma missing?")
        self.bracket_depth -= 1

    def parse_numeric_vector(self) -> np.ndarray | None:
        """Parse the numbers up to the next `)` in one NumPy call. Return None if the text needs the general parser."""
        end = self.source.text.find(")", self.token_span.end)
        raw_text = text = self.source.text[self.token_span.end : max(end, 0)]
        for keyword, replacement in FAST_PATH_REPLACEMENTS.items():
            text = text.replace(keyword, replacement)
        if SLOW_PATH_CHARACTER_REGEX.search(text) or VARIABLE_L_REGEX.search(text):
            return None
        try:
            numbers = np.array(text.replace("L", " ").replace("NA", "nan").split(","), dtype=float)
        except ValueError:
            return None
        self.has_r_syntax |= "L" in text or text != raw_text
        self.seek_offset(end + 1)
        return numbers

    def parse_top_level_list(self) -> list[EntrySet]:
        """Parse a top-level `list(...)`, whose arrays are row-major from WinBUGS and column-major from R."""
        start_span = self.token_span
        value = self.parse_value()
        if not isinstance(value, RList):
            raise make_data_error(
                "these values have no name", start_span, "write name <- values, or list(name = values)"
            )
        dialect: Dialect = "winbugs" if ".Data" in self.array_notations or not self.has_r_syntax else "jags"
        # If the list has R-only syntax, only an array written with `.Data` is row-major.
        row_major_notations = (
            {".Data"} if self.has_r_syntax else {".Data", ".Dim"} if ".Data" in self.array_notations else set()
        )
        is_order_ambiguous = not self.has_r_syntax and not row_major_notations
        chain_entries = [
            tuple(_make_entry(member, row_major_notations, is_order_ambiguous) for member in chain_list.members)
            for chain_list in _split_chains(value)
        ]
        has_ambiguous_array = any(entry.row_major_values is not None for entries in chain_entries for entry in entries)
        return [EntrySet(entries, None if has_ambiguous_array else dialect) for entries in chain_entries]

    def parse_assignment(self) -> list[EntrySet]:
        assignment = self.parse_argument()
        if self.token_text not in ("", ";", ",", "}") and self.is_at_continuation():
            raise self.make_unexpected_token_error("the end of the statement")
        self.environment.variables[assignment.name] = assignment.value
        values = _split_chains(assignment.value) if isinstance(assignment.value, RList) else [assignment.value]
        return [EntrySet((_make_entry(replace(assignment, value=value), set(), False),), "jags") for value in values]


def _measure_value(value: RValue, span: Span, depth: int = 0) -> int:
    """Return the size of `value` in array elements. Variables can nest lists more deeply than brackets do."""
    if isinstance(value, NumericVector):
        return value.numbers.size
    if isinstance(value, CharacterVector):
        return STRING_COST_ELEMENTS * len(value.strings)
    if depth >= limits.MAX_NESTING_DEPTH:
        raise make_error("too-deep", f"lists are nested more than {limits.MAX_NESTING_DEPTH} deep", span)
    return sum(MEMBER_COST_ELEMENTS + _measure_value(member.value, span, depth + 1) for member in value.members)


def _split_chains(value: RList) -> list[RList]:
    """Return the per-chain lists of `list(list(...), list(...))`, or `[value]` for any other list."""
    nested_lists = [member.value for member in value.members if isinstance(member.value, RList) and not member.name]
    return nested_lists if nested_lists and len(nested_lists) == len(value.members) else [value]


def _make_entry(member: Argument, row_major_notations: set[str], is_order_ambiguous: bool) -> Entry:
    name, value, span = member.name, member.value, member.span
    if not name:
        raise make_data_error("this value has no name", span, "write name = value, with several values in c(...)")
    match value:
        case CharacterVector():
            help_text = "code categories as 1, 2, 3, ..., or make it a factor in R"
            return Entry(name, Diagnostic("bad-data", f"{name} holds text, not numbers", span, help=help_text), span)
        case RList():
            members = tuple(
                _make_entry(nested_member, row_major_notations, is_order_ambiguous)
                for nested_member in value.members
                if nested_member.name
            )
            return make_container_entry(name, members, span, value.is_frame)
    if value.dim is None:
        return Entry(name, value.numbers.reshape(()) if value.numbers.size == 1 else value.numbers, span)
    row_major_values, column_major_values = (
        value.numbers.reshape(value.dim),
        value.numbers.reshape(value.dim, order="F"),
    )
    entry = Entry(
        name,
        row_major_values if value.notation in row_major_notations else np.ascontiguousarray(column_major_values),
        span,
    )
    return (
        replace(entry, row_major_values=row_major_values)
        if is_order_ambiguous and not np.array_equal(row_major_values, column_major_values, equal_nan=True)
        else entry
    )


def parse_set_option(assignment: str) -> dict[str, np.ndarray]:
    """Parse the argument of `--set`, such as `N=20` or `x=c(1,2)`, into arrays by name."""
    parser = RDataParser(make_source("--set", assignment))
    if not parser.is_at_assignment():
        raise parser.make_unexpected_token_error("NAME=VALUE", "for example, --set N=20")
    entry_sets = parser.parse_assignment()
    if parser.token_text:
        raise parser.make_unexpected_token_error("the end of the setting", "put several values in c(...)")
    return merge_entry_sets(
        entry_sets, {entry.name for entry_set in entry_sets for entry in entry_set.entries}, "jags"
    ).values
