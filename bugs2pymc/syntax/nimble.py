"""The parser for the body of `nimbleCode()`. It produces the same tree as the equivalent BUGS model."""

import re
from dataclasses import dataclass, replace
from typing import TypeGuard

from bugs2pymc.errors import BugsError, Source, Span, make_error
from bugs2pymc.syntax import nimble_calls
from bugs2pymc.syntax.lexer import Token
from bugs2pymc.syntax.nimble_expansion import (
    MATRIX_FORM,
    expand_derived_node,
    expand_matrix_assignment,
    fill_form,
    fill_matching_form,
    make_unused_name,
)
from bugs2pymc.syntax.parser import Parser
from bugs2pymc.syntax.r_arguments import match_arguments
from bugs2pymc.syntax.tree import (
    Assignment,
    Bounds,
    Call,
    Expr,
    Loop,
    Number,
    OperatorChain,
    Program,
    Range,
    Ref,
    Statement,
    Stochastic,
)
from bugs2pymc.syntax.walk import walk_tree

NIMBLE_START_REGEX = re.compile(r"\s*(?:nimbleCode|quote)\s*\(")
NIMBLE_FUNCTION_HELP = (
    "a nimbleFunction is R code, which is not run: write its formula in the model, or register it from Python"
)
CONSTANTS = {"TRUE": 1.0, "FALSE": 0.0, "Inf": float("inf")}
LOGICAL_OPERATORS = {"&": "&&", "|": "||"}
# Listed here because `syntax` is below `library` in the layer order. A test compares the list with the entries.
REAL_LINE_DISTRIBUTIONS = ("dnorm", "dt", "dflat", "dlogis", "ddexp")
# The depth of the deepest form, which counts towards the nesting limit.
FORM_DEPTH = 3


@dataclass(frozen=True, slots=True)
class Argument:
    name: str
    value: Expr
    span: Span


def is_nimble_source(source: Source) -> bool:
    return bool(NIMBLE_START_REGEX.match(source.text))


class NimbleParser(Parser):
    def __init__(self, source: Source) -> None:
        super().__init__(source, "jags")
        for operator, equivalent in (*LOGICAL_OPERATORS.items(), ("%%", "%*%")):
            self.precedence[operator] = self.precedence[equivalent]
        self.standard_deviations: list[Expr] = []
        self.source_names = {token.text for token in self.tokens}
        self.identity_definitions: list[Statement] = []

    def parse_program(self) -> Program:
        program = super().parse_program()
        self.check_standard_deviations(program)
        return replace(program, model=(*program.model, *self.identity_definitions))

    def parse_model_header(self) -> Token:
        """header = ("nimbleCode" | "quote") "(" ["code" "="]"""
        first_token, _ = self.consume_token(), self.consume_token()
        if self.accept_token("code"):
            self.expect_token("=", "`=`")
        return first_token

    def expect_end_of_program(self) -> None:
        self.expect_token(")", "the `)` that closes nimbleCode(", "is the } before it one too many?")
        super().expect_end_of_program()

    def parse_body(self) -> tuple[Statement, ...]:
        """body = block | statement"""
        if self.token.kind == "{":
            return self.parse_block()
        with self.enter_nesting_level():
            return self.parse_statements()

    def parse_statements(self) -> tuple[Statement, ...]:
        if self.token.text == "if":
            return self.parse_conditional()
        if self.token.kind == "{":
            return self.parse_block()
        statement = self.parse_statement()
        if isinstance(statement, Assignment) and isinstance(statement.value, Call) and statement.value.name == "matrix":
            return expand_matrix_assignment(statement, statement.value.args)
        return expand_derived_node(statement, self.source_names) if isinstance(statement, Stochastic) else (statement,)

    def parse_conditional(self) -> tuple[Statement, ...]:
        """conditional = "if" "(" expr ")" body ["else" body]. A branch is a loop that runs once or not at all."""
        first_token, opening_token = self.consume_token(), self.expect_token("(", "`(`")
        condition = self.parse_expression()
        self.expect_closing_bracket(opening_token)
        span, counter = self.get_span_from(first_token), f"branch.{self.nesting_depth}"
        branches = {"1:(x != 0)": self.parse_body()}
        if self.accept_token("else"):
            branches["1:(x == 0)"] = self.parse_body()
        return tuple(
            Loop(counter, fill_form(form, {"x": condition}, span), body, span) for form, body in branches.items()
        )

    def parse_stochastic(self, target: Ref, first_token: Token) -> Stochastic:
        """stochastic = distribution [bounds] | ("T" | "I") "(" distribution ["," [expr] ["," [expr]]] ")" """
        if self.token.text not in ("T", "I") or self.peek_token().kind != "(":
            relation = super().parse_stochastic(target, first_token)
            return replace(relation, bounds=relation.bounds and replace(relation.bounds, kind="T"))
        bounds_token, opening_token = self.consume_token(), self.consume_token()
        distribution = self.parse_distribution()
        lower, upper = self.parse_optional_bound(), self.parse_optional_bound()
        self.expect_closing_bracket(opening_token)
        bounds = Bounds("T", lower, upper, self.get_span_from(bounds_token))
        return Stochastic(target, distribution, bounds if lower or upper else None, self.get_span_from(first_token))

    def parse_optional_bound(self) -> Expr | None:
        if not self.accept_token(",") or self.token.kind in (",", ")"):
            return None
        bound = self.parse_expression()
        return None if bound.span.text in ("Inf", "-Inf") else bound

    def parse_distribution_call(self) -> Call:
        name = self.get_span(self.token)
        key = nimble_calls.DISTRIBUTION_ALIASES.get(name.text, name.text)
        if key not in nimble_calls.DISTRIBUTIONS:
            return self.parse_call()
        signature = nimble_calls.DISTRIBUTIONS[key]
        values, span = self.parse_bound_arguments(signature.parameter_names)
        if "cholesky" in values:
            flag_name, *matrix_names = nimble_calls.CHOLESKY_FLAGS[key]
            factor = values.pop("cholesky")
            matrix_name = matrix_names[_pop_flag(values, flag_name, span)]
            values[matrix_name] = fill_form("t(x) %*% x", {"x": factor}, factor.span)
        if key == "dcar_normal" and "c" in values and values.pop("c") != Number(1, span):
            raise make_error("unsupported", "dcar_normal is supported only with c = 1, its first-order form", span)
        has_zero_mean = "zero_mean" in values and _pop_flag(values, "zero_mean", span)
        self.standard_deviations += [values[name] for name in nimble_calls.STANDARD_DEVIATION_NAMES if name in values]
        call = fill_matching_form(signature, values, name, span)
        call = call.args[0] if has_zero_mean and isinstance(call, Call) else call
        assert isinstance(call, Call)
        return call

    def parse_primary(self) -> Expr:
        """primary = "TRUE" | "FALSE" | "Inf" | BUGS primary ["[" index "]"]"""
        first_token, is_call = self.token, self.peek_token().kind == "("
        if first_token.text in CONSTANTS:
            return Number(CONSTANTS[first_token.text], self.get_span(self.consume_token()))
        if is_call and first_token.text == "diag":
            return self.parse_identity_matrix()
        if is_call and first_token.text == "matrix" and self.previous_token.kind in ("<-", "="):
            return self.parse_matrix()
        if is_call and first_token.text in nimble_calls.FUNCTIONS:
            expression = self.parse_function_call(nimble_calls.FUNCTIONS[first_token.text])
        else:
            expression = super().parse_primary()
        return self.parse_product_index(expression, first_token) if self.token.kind == "[" else expression

    def parse_function_call(self, signature: nimble_calls.Signature) -> Expr:
        name = self.get_span(self.token)
        flag_names = ("log",) if name.text in nimble_calls.DENSITY_FUNCTION_NAMES else ()
        values, span = self.parse_bound_arguments((*signature.parameter_names, *flag_names))
        is_log = "log" in values and _pop_flag(values, "log", span)
        call = fill_matching_form(signature, values, name, span)
        return replace(call, name=f"logdensity.{call.name[1:]}") if is_log and isinstance(call, Call) else call

    def parse_identity_matrix(self) -> Ref:
        """Parse `diag(n)`, and define a constant node for it."""
        values, span = self.parse_bound_arguments(("x",))
        size = values.get("x")
        if not (isinstance(size, Number) or (isinstance(size, Ref) and not size.indices)):
            raise make_error("unsupported", "diag() is supported only as diag(n), the identity matrix", span)
        name = make_unused_name(f"identity.{len(self.identity_definitions) + 1}", self.source_names)
        extent = Range(Number(1, span), size, span)
        indices = Ref("row.index", (), span), Ref("column.index", (), span)
        statement: Statement = Assignment(Ref(name, indices, span), None, Call("==", indices, span), span)
        for index in reversed(indices):
            statement = Loop(index.name, extent, (statement,), span)
        self.identity_definitions.append(statement)
        return Ref(name, (extent, extent), span)

    def parse_matrix(self) -> Call:
        """Parse `matrix(c(...), nrow, ncol, byrow)` into a call on its rows, each a call of `c`."""
        values, span = self.parse_bound_arguments(("data", "nrow", "ncol", "byrow"))
        is_by_row = "byrow" in values and _pop_flag(values, "byrow", span)
        data = values.pop("data", None)
        elements = data.args if isinstance(data, Call) and data.name == "c" else ()
        counts = {name: int(count.value) for name, count in values.items() if _is_count(count)}
        row_count = counts.get("nrow") or len(elements) // counts.get("ncol", 1)
        column_count = counts.get("ncol") or len(elements) // max(row_count, 1)
        if not elements or len(counts) < len(values) or row_count * column_count != len(elements):
            raise make_error("unsupported", f"{MATRIX_FORM}, with numbers that fit the elements", span)
        rows = (
            elements[row * column_count : (row + 1) * column_count] if is_by_row else elements[row::row_count]
            for row in range(row_count)
        )
        return Call("matrix", tuple(Call("c", row, span) for row in rows), span)

    def parse_product_index(self, expression: Expr, first_token: Token) -> Expr:
        """Parse the `[1, 1]` or `[, 1]` that NIMBLE needs to convert a matrix product to a number or a vector."""
        match expression:
            case OperatorChain((*left_operands, right), operators) if set(operators) == {"%*%"} and _is_vector(right):
                start_index = self.token_index
                indices = self.parse_indices()
                span = self.get_span_from(first_token)
                one = Number(1, span)
                left = left_operands[0]
                left = left.args[0] if isinstance(left, Call) and left.name == "t" else left
                if indices in ((one,), (one, one)) and _is_vector(left):
                    return Call("inprod", (left, right), span) if len(left_operands) == 1 else expression
                is_entire_column = indices[0] is None or (isinstance(indices[0], Range) and indices[0].first == one)
                if is_entire_column and indices[1:] == (one,):
                    return expression
                self.token_index = start_index
        return expression

    def parse_number(self) -> Number:
        if self.peek_token().text == "L" and self.peek_token().start == self.token.end:
            token, _ = self.consume_token(), self.consume_token()
            return Number(float(token.text), self.get_span_from(token))
        return super().parse_number()

    def parse_call(self) -> Call:
        if self.token.text in nimble_calls.UNSUPPORTED_NAMES:
            raise make_error("unsupported", f"NIMBLE's {self.token.text} is not supported", self.get_span(self.token))
        return super().parse_call()

    def make_named_argument_error(self, function: Token) -> BugsError:
        return make_error(
            "unsupported",
            f"{function.text} is not one of NIMBLE's own distributions, so its argument names are unknown",
            self.get_span(function),
            help=NIMBLE_FUNCTION_HELP,
        )

    def parse_bound_arguments(self, parameter_names: tuple[str, ...]) -> tuple[dict[str, Expr], Span]:
        """call = NAME "(" [[NAME "="] expr {"," [NAME "="] expr}] ")". Return the values by name, and the span."""
        name_token, opening_token = self.consume_token(), self.consume_token()
        args: list[Argument] = []
        with self.enter_nesting_level(FORM_DEPTH):
            while self.accept_token(",") if args else self.token.kind != ")":
                first_token, has_name = self.token, self.token.kind == "name" and self.peek_token().kind == "="
                self.token_index += 2 * has_name
                value = self.parse_expression()
                args.append(Argument(first_token.text * has_name, value, self.get_span_from(first_token)))
        self.expect_closing_bracket(opening_token, "`,` or `)`")
        help_text = f"its parameters are {', '.join(parameter_names)}" * bool(parameter_names)
        arguments = match_arguments(args, self.get_span(name_token), parameter_names, "bad-parameter", help_text)
        return {name: argument.value for name, argument in arguments.items()}, self.get_span_from(name_token)

    def build_operation(self, first_token: Token, operands: list[Expr], operators: list[Token]) -> Expr:
        if [operator.kind for operator in operators] == ["%%"]:
            values = {"a": operands[0], "b": operands[1]}
            return fill_form(nimble_calls.REMAINDER_FORM, values, self.get_span_from(first_token))
        if any(operator.kind == "%%" for operator in operators):
            raise make_error("syntax", "put %% and its operands in parentheses", self.get_span_from(first_token))
        operators = [token._replace(kind=LOGICAL_OPERATORS.get(token.kind, token.kind)) for token in operators]
        return super().build_operation(first_token, operands, operators)

    def check_standard_deviations(self, program: Program) -> None:
        """Reject an `sd` whose prior is negative too. NIMBLE rejects those values, while 1 / sd^2 would accept them."""
        relations = [node for node in walk_tree(program) if isinstance(node, Stochastic | Assignment)]
        signed_names = {relation.target.name for relation in relations} - {
            relation.target.name
            for relation in relations
            if isinstance(relation, Assignment)
            or relation.dist.name not in REAL_LINE_DISTRIBUTIONS
            or (relation.bounds and relation.bounds.lower)
        }
        for value in self.standard_deviations:
            if isinstance(value, Ref) and value.name in signed_names:
                raise make_error(
                    "bad-parameter",
                    f"{value.name} is a standard deviation, but its distribution allows negative values",
                    value.span,
                    help=f"truncate it: {value.name} ~ T(distribution, 0, )",
                )


def _is_vector(expression: Expr) -> bool:
    return isinstance(expression, Ref) and sum(isinstance(index, Range | None) for index in expression.indices) == 1


def _is_count(expression: Expr) -> TypeGuard[Number]:
    return isinstance(expression, Number) and expression.value >= 1 and expression.value.is_integer()


def _pop_flag(values: dict[str, Expr], name: str, call_span: Span) -> int:
    flag = values.pop(name, None)
    if not (isinstance(flag, Number) and flag.value in (0, 1)):
        raise make_error("bad-parameter", f"{name} must be written as 0 or 1", flag.span if flag else call_span)
    return int(flag.value)
