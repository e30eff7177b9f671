"""Dialect detection: the evidence in a model's source for JAGS or WinBUGS."""

from collections.abc import Iterator
from dataclasses import dataclass

from bugs2pymc.errors import BugsError, Source, Span
from bugs2pymc.syntax.expressions import COMPARISON_OPERATORS
from bugs2pymc.syntax.nimble import is_nimble_source
from bugs2pymc.syntax.parser import Parser
from bugs2pymc.syntax.parsing import parse_program
from bugs2pymc.syntax.tree import Ambiguity, Call, Dialect, Expr, Number, OperatorChain, Program, Range, Ref, Stochastic
from bugs2pymc.syntax.walk import walk_tree

JAGS_OPERATORS = frozenset({"^", "!", "&&", "||", "%*%", *COMPARISON_OPERATORS})
JAGS_NAMES = frozenset(
    """c rep length dim t order ifelse dinterval dround dsum dsample drw1 dmnorm.vcov dnormmix dbetabin dpick dmstate
    dscaled.gamma dscaled.wishart dordered.logit dordered.probit dnt dnchisqr dgen.gamma dbinom dweibull dchisq
    dnbinom dmultinom pnorm qnorm""".split()  # noqa: SIM905
)
WINBUGS_NAMES = frozenset(
    """dflat dloglik cut ranked gammap eigen.vals cumulative density deviance gen.gamma dgev dgpar dgeom dgeom0 dgeom1
    dweib3 car.normal car.l1 car.proper mv.car min.bound max.bound spatial.exp spatial.disc spatial.pred
    spatial.unipred dpois.conv replicate.post replicate.prior post.p.value prior.p.value""".split()  # noqa: SIM905
)
DIALECT_BY_ARITY: dict[tuple[str, int], Dialect] = {
    ("rank", 1): "jags",
    ("rank", 2): "winbugs",
    ("inverse", 3): "winbugs",
    ("df", 2): "jags",
    ("df", 4): "winbugs",
}


@dataclass(frozen=True, slots=True)
class DialectEvidence:
    """A model parsed in each dialect that accepts it. `strong_evidence` lists the dialects whose syntax it requires."""

    programs: dict[Dialect, Program]
    strong_evidence: frozenset[Dialect]
    weak_evidence: frozenset[Dialect]
    ambiguities: tuple[Ambiguity, ...]

    def get_program(self, dialect: Dialect) -> Program:
        return self.programs.get(dialect) or parse_program(self.programs["jags"].source, dialect)


def collect_dialect_evidence(source: Source) -> DialectEvidence:
    if is_nimble_source(source):  # R's precedence, truncation and array order are those of JAGS
        return DialectEvidence({"jags": parse_program(source)}, frozenset({"jags"}), frozenset(), ())
    parser = Parser(source, "jags")
    jags_program = parser.parse_program()
    strong_evidence = frozenset(_find_strong_evidence(jags_program))
    weak_evidence = frozenset(parser.lexical_evidence | set(_find_weak_evidence(jags_program)))
    try:
        winbugs_program = parse_program(source, "winbugs")
    except BugsError:
        return DialectEvidence({"jags": jags_program}, strong_evidence | {"jags"}, weak_evidence, ())
    return DialectEvidence(
        {"jags": jags_program, "winbugs": winbugs_program},
        strong_evidence,
        weak_evidence,
        tuple(_find_colon_ambiguities(jags_program, winbugs_program)),
    )


def _find_strong_evidence(program: Program) -> Iterator[Dialect]:
    if program.declarations or program.data:
        yield "jags"
    for node in walk_tree(program):
        match node:
            case Stochastic(bounds=bounds) if bounds and bounds.kind == "C":
                yield "winbugs"
            case OperatorChain(operators=operators) if operators[0] in JAGS_OPERATORS:
                yield "jags"
            case Call(name=name) if name in JAGS_OPERATORS or name in JAGS_NAMES or name.startswith("logdensity."):
                yield "jags"
            case Call(name=name) if name in WINBUGS_NAMES:
                yield "winbugs"
            case Call(name=name, args=args) if (name, len(args)) in DIALECT_BY_ARITY:
                yield DIALECT_BY_ARITY[name, len(args)]


def _find_weak_evidence(program: Program) -> Iterator[Dialect]:
    """Yield "jags" for constructs that WinBUGS rejects, but that users often add to a WinBUGS model."""
    if any(comment.text.startswith("/*") for comment in program.comments):
        yield "jags"
    if any(
        isinstance(node, Stochastic) and not all(map(_is_reference_or_literal, node.dist.args))
        for node in walk_tree(program)
    ):
        yield "jags"


def _is_reference_or_literal(argument: Expr) -> bool:
    match argument:
        case Ref() | Number() | Call(name="neg", args=(Number(),)):
            return True
    return False


def _find_colon_ambiguities(jags_program: Program, winbugs_program: Program) -> Iterator[Ambiguity]:
    """Yield the ranges that the dialects parse differently.

    Each colon produces one `Range` in each tree, so sorting by the end of the first operand pairs them.
    """

    def collect_ranges(program: Program) -> list[Range]:
        return sorted((node for node in walk_tree(program) if isinstance(node, Range)), key=lambda r: r.first.span.end)

    def get_normalized_text(span: Span, start: int, end: int) -> str:
        return " ".join(span.source.text[start:end].split())

    def format_operand(expr: Expr) -> str:
        text = " ".join(expr.span.text.split())
        return f"({text})" if isinstance(expr, OperatorChain) else text

    for jags_range, winbugs_range in zip(collect_ranges(jags_program), collect_ranges(winbugs_program), strict=True):
        inner_span, outer_span = jags_range.span, winbugs_range.span
        if (inner_span.start, inner_span.end) != (outer_span.start, outer_span.end):
            prefix, suffix = (
                get_normalized_text(outer_span, outer_span.start, inner_span.start),
                get_normalized_text(outer_span, inner_span.end, outer_span.end),
            )
            jags_grouping = (
                f"{prefix} ({get_normalized_text(outer_span, inner_span.start, inner_span.end)}) {suffix}".strip()
            )
            yield Ambiguity(
                outer_span, jags_grouping, f"{format_operand(winbugs_range.first)}:{format_operand(winbugs_range.last)}"
            )
