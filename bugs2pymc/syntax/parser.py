"""The statement and program parser: recursive descent, with one method per grammar rule."""

from typing import Literal

from bugs2pymc.errors import MAX_QUOTED_CHARACTERS, BugsError, Diagnostic, Source, Span, make_error, suggest_name
from bugs2pymc.syntax.expressions import ExpressionParser
from bugs2pymc.syntax.lexer import Token
from bugs2pymc.syntax.tree import Assignment, Bounds, Call, Dialect, Loop, Program, Ref, Statement, Stochastic

LINK_FUNCTIONS = ("log", "logit", "probit", "cloglog")
BOUND_KINDS: dict[str, Literal["T", "I", "C"]] = {"T": "T", "I": "I", "C": "C"}
# Heuristic: several errors per run against cascading errors after recovery.
MAX_REPORTED_ERRORS = 5
# Longer than any realistic indentation. It bounds the work per block when a generated model is one long line.
MAX_INDENTATION_CHARACTERS = 200


class Parser(ExpressionParser):
    def __init__(self, source: Source, dialect: Dialect) -> None:
        super().__init__(source, dialect)
        self.diagnostics: list[Diagnostic] = []
        self.opened_block_count = 0
        # Dialects indicated by lexical forms that the tree does not record.
        self.lexical_evidence: set[Dialect] = set()
        # The first braces whose indentation suggests a missing `}` and an extra `}`, respectively.
        self.suspect_opening_brace: Token | None = None
        self.suspect_closing_brace: Token | None = None

    def parse_program(self) -> Program:
        """program = [declarations] ["data" block] header block {"data" block}"""
        declarations: list[Ref] = []
        data: tuple[Statement, ...] = ()
        try:
            while self.accept_token("var"):
                declarations += self.parse_declarations()
            if self.token.text == "data" and self.peek_token().kind == "{":
                self.consume_token()
                data = self.parse_block()
            header_token = self.parse_model_header()
            model = self.parse_block()
            while self.token.text == "data" and self.peek_token().kind == "{":
                self.consume_token()
                data += self.parse_block()
            self.expect_end_of_program()
        except BugsError as exception:
            # A brace mismatch after a statement error may be a cascading error, so prefer the earlier diagnostics.
            raise BugsError(*(self.diagnostics or exception.diagnostics)) from None
        if self.diagnostics:
            raise BugsError(*self.diagnostics)
        if not model:
            raise make_error("empty-model", "the model has no statements", self.get_span(header_token))
        return Program(tuple(declarations), data, model, tuple(self.comments), self.source)

    def parse_declarations(self) -> list[Ref]:
        """declarations = "var" ref {"," ref} [";"]"""
        declarations = [self.parse_reference()]
        while self.accept_token(","):
            declarations.append(self.parse_reference())
        self.accept_token(";")
        return declarations

    def parse_model_header(self) -> Token:
        """header = [MODEL [NAME | NUMBER] [";"]], where MODEL is `model`, `MODEL`, `model2` or the like."""
        first_token = self.token
        if first_token.text.lower().startswith("model"):
            self.consume_token()
            if self.token.kind in ("name", "number") and self.peek_token().kind in (";", "{"):
                self.consume_token()
            self.accept_token(";")
            if self.previous_token is not first_token:
                self.lexical_evidence.add("winbugs")
        elif first_token.text == "list":
            raise self.make_unexpected_token_error(
                "`model {`", "this looks like data: give the model first, and the data with --data"
            )
        elif first_token.kind != "{":
            help_text = suggest_name(first_token.text, ["model"]) or "put the statements inside model { ... }"
            raise self.make_unexpected_token_error("`model {`", help_text)
        return first_token

    def expect_end_of_program(self) -> None:
        # WinBUGS ignores text after the model's closing brace, so valid files can have an extra one.
        self.accept_token("}")
        self.accept_token(";")
        if self.token.kind == "end":
            return
        brace_description = f"the }} on line {self.get_span(self.suspect_closing_brace or self.previous_token).line}"
        help_text = f"is {brace_description} one too many?"
        raise make_error(
            "syntax", "there is more text after the end of the model", self.get_span(self.token), help=help_text
        )

    def parse_block(self) -> tuple[Statement, ...]:
        """block = "{" {statement | ";"} "}" """
        header_token = self.previous_token
        opening_token = self.expect_token(
            "{", "`{`", "the body of a model or a loop is in braces, even if it is one statement"
        )
        self.opened_block_count += 1
        statements: list[Statement] = []
        with self.enter_nesting_level():
            while not self.accept_token("}"):
                if self.token.kind == "end" or (self.token.text, self.peek_token().kind) == ("model", "{"):
                    raise self.make_unclosed_block_error(opening_token)
                if not self.accept_token(";"):
                    statements += self.parse_statements_with_recovery()
        indentation_change = self.get_indentation(self.previous_token) - self.get_indentation(header_token)
        if indentation_change < 0:
            self.suspect_opening_brace = self.suspect_opening_brace or opening_token
        elif indentation_change > 0:
            self.suspect_closing_brace = self.suspect_closing_brace or self.previous_token
        return tuple(statements)

    def get_indentation(self, token: Token) -> int:
        start = self.source.text.rfind("\n", 0, token.start) + 1
        line = self.source.text[start : min(token.end, start + MAX_INDENTATION_CHARACTERS)].expandtabs(4)
        return len(line) - len(line.lstrip())

    def make_unclosed_block_error(self, opening_token: Token) -> BugsError:
        return make_error(
            "unclosed",
            "this { is never closed",
            self.get_span(self.suspect_opening_brace or opening_token),
            note="a } is missing, and the indentation suggests it closes this block"
            if self.suspect_opening_brace
            else "",
            help="add } after the last statement that belongs inside",
        )

    def parse_statements_with_recovery(self) -> tuple[Statement, ...]:
        """Parse a statement. On error, record the diagnostic, skip to the next statement and return nothing."""
        start_index, initial_block_count = self.token_index, self.opened_block_count
        try:
            return self.parse_statements()
        except BugsError as exception:
            if (
                self.opened_block_count > initial_block_count
            ):  # the error is unrecoverable and propagates from a loop body
                raise
            self.diagnostics += exception.diagnostics
            if len(self.diagnostics) >= MAX_REPORTED_ERRORS or self.diagnostics[-1].code == "too-deep":
                raise
        self.token_index, diagnostic_count = max(self.token_index, start_index + 1), len(self.diagnostics)
        while self.token.kind not in ("}", "end") and not self.is_at_statement():
            if self.token.kind == "{":
                self.parse_block()
            else:
                self.consume_token()
        del self.diagnostics[
            diagnostic_count:
        ]  # blocks inside an invalid statement may not be BUGS, so discard their errors
        return ()

    def parse_statements(self) -> tuple[Statement, ...]:
        """Parse one statement of the source, which in NIMBLE can stand for several."""
        return (self.parse_statement(),)

    def parse_body(self) -> tuple[Statement, ...]:
        return self.parse_block()

    def parse_stochastic(self, target: Ref, first_token: Token) -> Stochastic:
        return Stochastic(target, self.parse_distribution(), self.parse_bounds(), self.get_span_from(first_token))

    def parse_distribution_call(self) -> Call:
        return self.parse_call()

    def parse_statement(self) -> Statement:
        """statement = loop | ref "~" stochastic | (ref | LINK "(" ref ")") arrow expr"""
        first_token = self.token
        if first_token.kind != "name":
            help_text = f"this {first_token.kind} is unmatched" if first_token.kind in ")]" else ""
            expected = "a statement" if self.is_at_line_start() else "an operator or the next statement"
            raise self.make_unexpected_token_error(
                expected, "a relation needs no comma after it" if first_token.kind == "," else help_text
            )
        if self.peek_token().kind == "(":
            return self.parse_loop() if first_token.text == "for" else self.parse_link_assignment()
        target = self.parse_reference()
        if self.accept_token("~"):
            return self.parse_stochastic(target, first_token)
        self.parse_assignment_operator(target.span)
        return Assignment(target, None, self.parse_expression(), self.get_span_from(first_token))

    def parse_loop(self) -> Loop:
        """loop = "for" "(" NAME "in" expr ")" block"""
        first_token, opening_token = self.consume_token(), self.consume_token()
        counter = self.expect_token("name", "the name of the loop's counter")
        if not self.accept_token("in"):
            message = f"expected `in`, but found {self.describe_token()}"
            raise make_error("syntax", message, self.get_span(self.token), help=f"write for ({counter.text} in 1:N)")
        iterable = self.parse_expression()
        self.expect_closing_bracket(opening_token)
        header_span = self.get_span_from(first_token)
        return Loop(counter.text, iterable, self.parse_body(), header_span)

    def parse_link_assignment(self) -> Assignment:
        first_token = self.token
        link = self.parse_call()
        self.check_link(link)
        target = link.args[0] if len(link.args) == 1 else None
        if not isinstance(target, Ref):
            raise make_error("bad-target", f"{link.name}() on the left takes one node", link.span)
        self.parse_assignment_operator(link.span)
        return Assignment(target, link.name, self.parse_expression(), self.get_span_from(first_token))

    def check_link(self, link: Call) -> None:
        if self.token.kind == "~":
            raise make_error(
                "bad-target",
                "a function cannot be on the left of ~",
                link.span,
                help=f"for data, transform the values first; for an unknown, write z ~ ... and {link.name}(x) <- z"
                if link.name in LINK_FUNCTIONS
                else "give the distribution to a node, and compute the other from it with <-",
            )
        if link.name in LINK_FUNCTIONS:
            return
        if self.token.kind not in ("<-", "="):
            help_text = "a statement is `node ~ distribution(...)` or `node <- expression`"
            raise make_error("syntax", f"{link.name}(...) is not a statement", link.span, help=help_text)
        if link.name in ("D", "F"):
            feature = "differential equations (D, ode)" if link.name == "D" else "functionals (F, integral, solution)"
            raise make_error("unsupported", f"{feature} are not supported", link.span)
        raise make_error(
            "bad-target",
            f"{link.name} is not a link function",
            link.span,
            note=f"the links are {', '.join(LINK_FUNCTIONS)}",
            help=suggest_name(link.name, LINK_FUNCTIONS)
            or "index with square brackets, or apply the inverse on the right",
        )

    def parse_assignment_operator(self, target: Span) -> None:
        """arrow = "<-" | "=" | "<" "-" """
        if self.token.kind == "<" and self.peek_token().kind == "-":
            self.token_index += 2
            self.lexical_evidence.add("winbugs")
        elif self.accept_token("="):
            self.lexical_evidence.add("jags")
        elif not self.accept_token("<-"):
            raise self.make_missing_relation_error(target)

    def make_missing_relation_error(self, target: Span) -> BugsError:
        target_text = " ".join(target.text.split())[:MAX_QUOTED_CHARACTERS]
        if self.token.kind in ("name", "number", "}", "end"):
            help_text = "is an operator missing before it, an arrow after it, or a # before a comment?"
            return make_error("syntax", f"`{target_text}` is not followed by ~ or <-", target, help=help_text)
        help_text = "only a node can be on the left of a relation"
        if self.token.kind == "[":
            help_text = "write M[i, j] for an element of a matrix"
        return self.make_unexpected_token_error(f"`~` or `<-` after `{target_text}`", help_text)

    def parse_distribution(self) -> Call:
        if self.token.kind != "name" or self.peek_token().kind != "(":
            help_text = "a distribution has parentheses, as in dnorm(0, 1) or dflat(); to compute a value, use <-"
            raise self.make_unexpected_token_error("a distribution", help_text)
        distribution = self.parse_distribution_call()
        if self.token.kind in self.precedence or self.token.kind == "^":
            raise make_error(
                "syntax",
                "a distribution cannot be part of an expression",
                self.get_span(self.token),
                help="give the distribution to a node of its own, then compute with <-",
            )
        return distribution

    def parse_bounds(self) -> Bounds | None:
        """bounds = [";"] ("T" | "I" | "C") "(" [expr] "," [expr] ")". R's parser needs the semicolon (R2jags)."""
        if not self.is_at_bounds(int(self.token.kind == ";")):
            return None
        self.accept_token(";")
        first_token, opening_token = self.consume_token(), self.consume_token()
        lower = None if self.token.kind == "," else self.parse_expression()
        self.expect_token(
            ",", "`,`", f"write {first_token.text}(lower, upper), leaving out either bound but not the comma"
        )
        upper = None if self.token.kind == ")" else self.parse_expression()
        self.expect_closing_bracket(opening_token)
        if self.is_at_bounds(0):
            raise make_error(
                "unsupported", "a distribution takes only one of T(), I() and C()", self.get_span(self.token)
            )
        return Bounds(BOUND_KINDS[first_token.text], lower, upper, self.get_span_from(first_token))

    def is_at_bounds(self, offset: int) -> bool:
        return self.peek_token(offset).text in BOUND_KINDS and self.peek_token(offset + 1).kind == "("
