"""The lexer, parser and syntax tree for BUGS source."""

from bugs2pymc.syntax.parsing import parse_expression, parse_program

__all__ = ["parse_expression", "parse_program"]
