from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bugs2pymc import limits
from bugs2pymc.errors import BugsError, Source
from bugs2pymc.syntax import parse_expression, parse_program
from bugs2pymc.syntax.dialects import collect_dialect_evidence
from bugs2pymc.syntax.tree import Call, Number, OperatorChain, Range, Ref
from bugs2pymc.syntax.walk import find_referenced_names, walk_tree
from tests.syntax import snapshots


def parse_expression_text(text, dialect="jags"):
    return parse_expression(Source("text", text), dialect)


def parse_program_text(text):
    return parse_program(Source("model.bug", text))


def format_parenthesized(node):
    """Return `node` as source text with every operation parenthesized."""
    match node:
        case None:
            return ""
        case Number():
            return repr(node.value).removesuffix(".0")
        case Ref():
            return node.name + (f"[{','.join(map(format_parenthesized, node.indices))}]" if node.indices else "")
        case Range():
            return f"({format_parenthesized(node.first)}:{format_parenthesized(node.last)})"
        case OperatorChain():
            pairs = zip(("", *node.operators), node.operands, strict=True)
            return f"({''.join(operator + format_parenthesized(operand) for operator, operand in pairs)})"
        case Call(name="neg" | "!"):
            return f"({node.name.replace('neg', '-')}{format_parenthesized(node.args[0])})"
        case Call() if not node.name[0].isalpha():
            return f"({node.name.join(map(format_parenthesized, node.args))})"
    return f"{node.name}({','.join(map(format_parenthesized, node.args))})"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2^3**2", "(2^(3^2))"),
        ("-2^2", "(-(2^2))"),
        ("2^-1*4", "((2^(-1))*4)"),
        ("-1:2", "((-1):2)"),
        ("1:N-1", "((1:N)-1)"),
        ("2*1:3", "(2*(1:3))"),
        ("S * S %*% S", "(S*(S%*%S))"),
        ("8/4*2 - 1 + x", "((8/4*2)-1+x)"),
        ("a< -1 && b || c", "(((a<(-1))&&b)||c)"),
        ("!a == b && c", "((!(a==b))&&c)"),
        ("1. + .5 + 1.E-2 + 1e3", "(1+0.5+0.01+1000)"),
        ("a.b[ , i+1, ] * f()", "(a.b[,(i+1),]*f())"),
    ],
)
def test_operator_precedence_and_associativity(text, expected):
    assert format_parenthesized(parse_expression_text(text)) == expected


def test_colon_has_lowest_precedence_in_winbugs():
    assert format_parenthesized(parse_expression_text("x[k+1 : 2*n-1]", "winbugs")) == "x[((k+1):((2*n)-1))]"


def make_compound_strategy(operands):
    def make_chain_strategy(operators):
        tails = st.lists(st.tuples(st.sampled_from(operators), operands), min_size=1, max_size=3)
        return st.builds(
            lambda a, tail: OperatorChain((a, *(b for _, b in tail)), tuple(o for o, _ in tail), None), operands, tails
        )

    return st.one_of(
        *map(make_chain_strategy, (["+", "-"], ["*", "/"], ["%*%"], ["&&"], ["||"])),
        st.builds(Call, st.sampled_from(["^", "<", ">=", "==", "pow"]), st.tuples(operands, operands), st.none()),
        st.builds(Call, st.sampled_from(["neg", "!", "T"]), st.tuples(operands), st.none()),
        st.builds(Range, operands, operands, st.none()),
        st.builds(Ref, st.just("m"), st.lists(st.none() | operands, min_size=1, max_size=3).map(tuple), st.none()),
    )


LEAF_STRATEGY = st.builds(Number, st.floats(0, 1e300).map(abs), st.none()) | st.builds(
    Ref, st.sampled_from(["a", "a.b", "a_b.", "T", "for", "e1"]), st.just(()), st.none()
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.recursive(LEAF_STRATEGY, make_compound_strategy, max_leaves=12), st.sampled_from(["jags", "winbugs"]))
def test_tree_and_node_spans_round_trip(tree, dialect):
    parsed_tree = parse_expression_text(format_parenthesized(tree), dialect)
    assert parsed_tree == tree
    assert all(parse_expression_text(node.span.text, dialect) == node for node in walk_tree(parsed_tree))


@pytest.mark.parametrize(
    "text",
    [
        "model; { x ~ dnorm(0, 1) T(0,); log(y) <- x; }",
        "model rats; { x ~ dnorm(0, 1)\n T(0,) log(y) = x };",
        "{ x ~ dnorm(0, 1) %_% T(0,);; log(y) < - x }}",
        "/* a\n b */ model # c\n{ x ~ dnorm(0, 1);T(0,) log(y) <- +x }",
    ],
)
def test_syntax_variants_parse_to_the_same_tree(text):
    assert parse_program_text(text).model == parse_program_text("model { x ~ dnorm(0, 1) T(0,)\n log(y) <- x }").model


def test_declarations_blocks_bounds_and_comments_are_parsed():
    parsed_tree = parse_program_text(
        "var x[N, 2], s; data { s <- 1 } # why\nmodel { for (i in 1:N) { x[i, 1] ~ dexp(s) C(, u) } }"
    )
    assert [format_parenthesized(ref) for ref in parsed_tree.declarations] == ["x[N,2]", "s"]
    assert [statement.span.text for statement in (*parsed_tree.data, *parsed_tree.model)] == [
        "s <- 1",
        "for (i in 1:N)",
    ]
    bounds = parsed_tree.model[0].body[0].bounds
    assert (bounds.kind, bounds.lower, bounds.upper.name) == ("C", None, "u")
    assert [comment.text for comment in parsed_tree.comments] == ["# why"]


def test_keywords_of_other_languages_are_identifiers():
    text = "model { x ~ dexp(1)\n T[1] <- I\n for <- C\n if <- lambda }"
    assert find_referenced_names(parse_program_text(text)) == {"x", "T", "I", "for", "C", "if", "lambda"}


def test_long_sums_and_statement_lists_do_not_nest():
    parsed_tree = parse_program_text("model { s <- " + " + ".join(["x"] * 5000) + " y <- 1" * 5000 + " }")
    assert (len(parsed_tree.model), len(parsed_tree.model[0].value.operands)) == (5001, 5000)


@pytest.mark.parametrize("opener", ["(", "f(", "x[", "-", "!", "2^", "1||1&&1<1+1*1%*%1:(", "1 for (i in 1) { a <- "])
def test_deep_nesting_is_rejected(opener):
    with pytest.raises(BugsError, match=f"nested more than {limits.MAX_NESTING_DEPTH} deep"):
        parse_program_text("model { a <- " + opener * 3000)


def test_nesting_below_the_limit_is_accepted():
    depth = limits.MAX_NESTING_DEPTH - 5
    assert (
        len(list(walk_tree(parse_program_text("model { a <- " + "f(" * depth + "1" + ")" * depth + "}")))) == depth + 3
    )


def test_colon_ambiguity_reports_both_interpretations():
    ambiguities = collect_dialect_evidence(
        Source("m", "model { for (i in a+1 : n[1:2]-1) { x[i] <- sum(y[(1):(i-1)]) } }")
    ).ambiguities
    assert [(ambiguity.span.text, ambiguity.jags, ambiguity.winbugs) for ambiguity in ambiguities] == [
        ("a+1 : n[1:2]-1", "a+ (1 : n[1:2]) -1", "(a+1):(n[1:2]-1)")
    ]


@pytest.mark.parametrize("case", sorted((Path(__file__).parent / "bad").glob("*.txt")), ids=lambda path: path.stem)
def test_syntax_error_matches_snapshot(case):
    with pytest.raises(BugsError) as exception_info:
        parse_program_text(snapshots.read_sections(case)["model.bug"])
    snapshots.assert_matches_snapshot(case, exception_info.value.format_message())
