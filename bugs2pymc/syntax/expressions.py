"""The expression parser, which uses precedence climbing."""

from dataclasses import dataclass

from bugs2pymc.errors import BugsError, Diagnostic, Source, make_error
from bugs2pymc.syntax.cursor import TokenCursor
from bugs2pymc.syntax.lexer import Token
from bugs2pymc.syntax.tree import Call, Dialect, Expr, Number, OperatorChain, Range, Ref

COMPARISON_OPERATORS = ("<", "<=", ">", ">=", "==", "!=")

# Binary operators, lowest precedence first. The dialects differ only in the colon: `1:n-1` is `1:(n-1)` in WinBUGS,
# and `(1:n)-1` in JAGS, as in R.
COMMON_PRECEDENCE_LEVELS = (("||",), ("&&",), COMPARISON_OPERATORS, ("+", "-"), ("*", "/"), ("%*%",))
PRECEDENCE_LEVELS: dict[Dialect, tuple[tuple[str, ...], ...]] = {
    "jags": (*COMMON_PRECEDENCE_LEVELS, (":",)),
    "winbugs": ((":",), *COMMON_PRECEDENCE_LEVELS),
}


@dataclass(frozen=True, slots=True)
class NamedArgumentDiagnostic(Diagnostic):
    """The library is above the parser, so semantic analysis adds the parameters of `function_name` to the help."""

    function_name: str = ""


class ExpressionParser(TokenCursor):
    def __init__(self, source: Source, dialect: Dialect) -> None:
        super().__init__(source)
        self.precedence = {
            operator: level for level, group in enumerate(PRECEDENCE_LEVELS[dialect]) for operator in group
        }

    def parse_expression(self, min_precedence: int = 0) -> Expr:
        """expr = unary {OPERATOR unary}, for operators whose precedence is at least `min_precedence`."""
        with self.enter_nesting_level():
            first_token = self.token
            left = self.parse_unary()
            while (level := self.precedence.get(self.token.kind, -1)) >= min_precedence:
                operands, operators = [left], []
                while self.precedence.get(self.token.kind) == level:
                    operators.append(self.consume_token())
                    operands.append(self.parse_expression(level + 1))
                left = self.build_operation(first_token, operands, operators)
            return left

    def build_operation(self, first_token: Token, operands: list[Expr], operators: list[Token]) -> Expr:
        kind, span = operators[0].kind, self.get_span_from(first_token)
        if kind != ":" and kind not in COMPARISON_OPERATORS:
            return OperatorChain(tuple(operands), tuple(operator.kind for operator in operators), span)
        if len(operators) > 1:
            construct, help_text = (
                ("ranges", "a range is first:last, in steps of 1")
                if kind == ":"
                else ("comparisons", "write a < b && b < c")
            )
            raise make_error("syntax", f"{construct} cannot be chained", self.get_span(operators[1]), help=help_text)
        return Range(operands[0], operands[1], span) if kind == ":" else Call(kind, tuple(operands), span)

    def parse_unary(self) -> Expr:
        """unary = ("-" | "+") unary | "!" comparison | power"""
        first_token = self.token
        if self.accept_token("!"):
            return Call("!", (self.parse_expression(self.precedence["=="]),), self.get_span_from(first_token))
        if self.accept_token("-") or self.accept_token("+"):
            with self.enter_nesting_level():
                operand = self.parse_unary()
            return Call("neg", (operand,), self.get_span_from(first_token)) if first_token.kind == "-" else operand
        return self.parse_power()

    def parse_power(self) -> Expr:
        """power = primary ["^" unary]"""
        first_token = self.token
        base = self.parse_primary()
        if self.token.kind == "[":
            raise make_error(
                "syntax",
                "only a name can be indexed",
                self.get_span(self.token),
                help="write M[i, j] for an element of a matrix; give any other value a name first, then index that",
            )
        if self.token.kind != "^":
            return base
        self.consume_token()
        with self.enter_nesting_level():
            return Call("^", (base, self.parse_unary()), self.get_span_from(first_token))

    def parse_primary(self) -> Expr:
        """primary = NUMBER | call | ref | "(" expr ")" """
        first_token = self.token
        if first_token.kind == "number":
            return self.parse_number()
        if first_token.kind == "name":
            return self.parse_call() if self.peek_token().kind == "(" else self.parse_reference()
        self.expect_token("(", "a value")
        expression = self.parse_expression()
        self.expect_closing_bracket(first_token)
        return expression

    def parse_number(self) -> Number:
        token = self.consume_token()
        next_token = self.token
        if next_token.kind in ("name", "number", "(") and next_token.start == token.end:
            help_text = (
                "write * to multiply" if next_token.kind != "number" else "a number has one decimal point at most"
            )
            raise make_error(
                "syntax",
                f"`{token.text}{next_token.text}` is not a number",
                self.get_span(token).extend_to(self.get_span(next_token)),
                help="leave out R's suffix L" if next_token.text == "L" else help_text,
            )
        return Number(float(token.text), self.get_span(token))

    def parse_call(self) -> Call:
        """call = NAME "(" [expr {"," expr}] ")" """
        name, opening_token = self.consume_token(), self.consume_token()
        self.reject_control_flow(name)
        args: list[Expr] = []
        while self.accept_token(",") if args else self.token.kind != ")":
            if self.token.kind == "name" and self.peek_token().kind == "=":
                raise self.make_named_argument_error(name)
            args.append(self.parse_expression())
        self.expect_closing_bracket(opening_token, "`,` or `)`")
        return Call(name.text, tuple(args), self.get_span_from(name))

    def parse_reference(self) -> Ref:
        """ref = NAME ["[" [expr] {"," [expr]} "]"]"""
        name = self.expect_token("name", "a name")
        return Ref(name.text, self.parse_indices(), self.get_span_from(name))

    def parse_indices(self) -> tuple[Expr | None, ...]:
        opening_token = self.token
        indices: list[Expr | None] = []
        if self.accept_token("["):
            if self.token.kind == "[":
                raise make_error("syntax", "BUGS has no [[ ]]", self.get_span(self.token), help="use single brackets")
            while not indices or self.accept_token(","):
                indices.append(None if self.token.kind in (",", "]") else self.parse_expression())
            self.expect_closing_bracket(opening_token, "`,` or `]`")
        return tuple(indices)

    def make_named_argument_error(self, function: Token) -> BugsError:
        is_scale_argument = self.token.text in ("sd", "sigma", "var") and function.text in ("dnorm", "dlnorm", "dt")
        diagnostic = NamedArgumentDiagnostic(
            "named-argument",
            "arguments have no names in BUGS",
            self.get_span(self.token).extend_to(self.get_span(self.peek_token())),
            note=f"the second parameter of {function.text} is the precision, 1 / sd^2" if is_scale_argument else "",
            help=f"give the arguments of {function.text} in order, without names",
            function_name=function.text,
        )
        return BugsError(diagnostic)

    def reject_control_flow(self, keyword: Token) -> None:
        if keyword.text in ("if", "while", "function"):
            help_by_keyword = {
                "if": "choose between values with x <- ifelse(condition, a, b), or with step() or equals()",
                "while": "a model is a set of relations with no control flow: use for (i in 1:N)",
                "function": "write the formula where it is used, or register the function from Python",
            }
            raise make_error(
                "not-in-bugs",
                f"BUGS has no `{keyword.text}`",
                self.get_span(keyword),
                help=help_by_keyword[keyword.text],
            )
