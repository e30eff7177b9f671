"""The entry points of parsing, which select the grammar."""

from bugs2pymc.errors import Source
from bugs2pymc.syntax.expressions import ExpressionParser
from bugs2pymc.syntax.nimble import NimbleParser, is_nimble_source
from bugs2pymc.syntax.parser import Parser
from bugs2pymc.syntax.tree import Dialect, Expr, Program


def parse_program(source: Source, dialect: Dialect = "jags") -> Program:
    return (NimbleParser(source) if is_nimble_source(source) else Parser(source, dialect)).parse_program()


def parse_expression(source: Source, dialect: Dialect = "jags") -> Expr:
    parser = ExpressionParser(source, dialect)
    expression = parser.parse_expression()
    parser.expect_token("end", "an operator or the end of the expression")
    return expression
