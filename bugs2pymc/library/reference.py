"""Generator of the reference pages from the library entries: `python -m bugs2pymc.library.reference docs`."""

import sys
import textwrap
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path

from bugs2pymc.library import continuous, discrete, functions, multivariate, spatial, special, uncommon
from bugs2pymc.library.code import make_name
from bugs2pymc.library.distribution import Distribution
from bugs2pymc.library.domains import ANY_NUMBER, REAL
from bugs2pymc.library.entry import Entry, Function
from bugs2pymc.library.unsupported import UNSUPPORTED_NAMES

_GENERATED_NOTICE = "<!-- Generated from the built-in library by `python -m bugs2pymc.library.reference docs`. -->"
_DIALECT_SUFFIXES = {None: "", "jags": " in JAGS", "winbugs": " in WinBUGS"}


def _format_page(*paragraphs: str) -> str:
    def wrap_paragraph(paragraph: str) -> str:
        return paragraph if paragraph.startswith(("|", "<")) else textwrap.fill(paragraph, 120, break_on_hyphens=False)

    return "\n\n".join(map(wrap_paragraph, paragraphs)) + "\n"


def _format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def _format_usage(entry: Entry, arg_names: Iterable[str]) -> str:
    args = [
        arg + (f"[{',' * (len(dims) - 1)}]" if dims else "")
        for arg, dims in zip(arg_names, entry.arg_dims, strict=True)
    ]
    if entry.name[0].isalpha():
        text = f"{entry.name}({', '.join(args)})"
    else:
        text = f" {entry.name} ".join(args) if len(args) == 2 else entry.name + args[0]
    return f"`{text}`" + "".join(f", `{alias}`" for alias in entry.aliases) + _DIALECT_SUFFIXES[entry.dialect]


def _format_distribution_row(dist: Distribution) -> list[str]:
    param_names = [param.name for param in dist.params]
    requirements = [
        f"{p.name}: {p.domain.description}"
        for p in dist.params
        if p.domain.description not in (REAL.description, ANY_NUMBER.description)
    ]
    declaration = dist.emit_declaration([make_name(param) for param in param_names])
    return [
        _format_usage(dist, param_names),
        dist.description,
        "; ".join([*requirements, *(constraint.description for constraint in dist.constraints)]),
        f"`{declaration.callee}`" if declaration.is_pymc_call else "",
        "yes" if dist.has_cdf else "",
    ]


def _format_distributions(*entries: Distribution) -> str:
    rows = (_format_distribution_row(dist) for dist in entries if not dist.is_internal)
    return _format_table(("Distribution", "Meaning", "Parameters", "PyMC class", "cdf"), rows)


def _format_functions(*entries: Function) -> str:
    return _format_table(
        ("Function", "Meaning"), ((_format_usage(f, f.arg_names), f.description) for f in entries if not f.is_internal)
    )


def render_distributions_page() -> str:
    names_by_reason = groupby(UNSUPPORTED_NAMES, UNSUPPORTED_NAMES.__getitem__)
    return _format_page(
        "# Distributions",
        _GENERATED_NOTICE,
        "These are the distributions of JAGS (modules bugs, glm, mix and msm), WinBUGS, OpenBUGS and GeoBUGS. No "
        "module needs loading. To add your own, see [extending.md](extending.md).",
        "`x[]` is a vector and `x[,]` a matrix. A parameter value outside its range has density zero, so it truncates "
        "the prior, as in JAGS. Where no PyMC class is listed, a translation defines the density in its own file.",
        "A distribution with a cdf can be truncated and censored. Its tail probabilities are computed on the log scale "
        "and stay accurate in the far tails, as in `dgamma(2, 1) T(900,)`.",
        "## Continuous",
        _format_distributions(*continuous.CONTINUOUS_DISTRIBUTIONS, *uncommon.UNCOMMON_DISTRIBUTIONS),
        "## Discrete",
        _format_distributions(*discrete.DISCRETE_DISTRIBUTIONS),
        "Bounds on counts include both ends. WinBUGS files may have fractional observed counts for `dpois` and `dbin`. "
        "`dnegbin` uses `pm.NegativeBinomial` only when r cannot be 0, because PyMC has no density at r = 0.",
        "Outside a parameter's range the density is zero, as in JAGS, so a prior on that parameter is cut off there. "
        "Two ranges are wider than JAGS's: `dnt` accepts a non-centrality beyond 37.62, where JAGS's series fails, and "
        "`dnormmix` accepts zero weights.",
        "## Vectors and matrices",
        _format_distributions(*multivariate.MULTIVARIATE_DISTRIBUTIONS),
        "`dwish` uses `pm.Wishart` only for an integer k, because PyMC truncates k. `dscaled.wishart` has its exact "
        "normalising constant, which differs from JAGS's by a term in k. `dsample` draws from the distribution above; "
        "JAGS draws an unobserved one element by element, which disagrees with its own density.",
        "## Maps, fields and random walks",
        _format_distributions(*spatial.SPATIAL_DISTRIBUTIONS),
        "`num[i]` counts the neighbours of area i, and `adj` lists them area after area. Both must be data. Each pair "
        "must be listed both ways, with equal weights. An area without neighbours is fixed at 0. For N areas in c "
        "connected components, the density of `car.normal` has the factor tau^((N - c) / 2).",
        "`spatial.pred(mu[], x[], y[], S[])` is the distribution at new sites given the field S, and "
        "`spatial.unipred(mu, x, y, S[])` that at one site.",
        "## Flat priors, likelihood terms and observed functions",
        _format_distributions(*special.SPECIAL_DISTRIBUTIONS),
        "## Refused by name",
        _format_table(
            ("Names", "Why"),
            ((", ".join(f"`{bugs_name}`" for bugs_name in names), reason) for reason, names in names_by_reason),
        ),
    )


def render_functions_page() -> str:
    return _format_page(
        "# Functions",
        _GENERATED_NOTICE,
        "These are the functions of JAGS, WinBUGS, OpenBUGS and GeoBUGS. To add your own, see "
        "[extending.md](extending.md). [distributions.md](distributions.md#refused-by-name) lists the refused names.",
        "## Operators",
        _format_functions(*functions.OPERATORS),
        "## Functions of numbers",
        "These and the operators also work on each element of vectors and matrices of one shape.",
        _format_functions(*functions.SCALAR_FUNCTIONS),
        "## Functions of vectors and matrices",
        "`x[]` is a vector and `x[,]` a matrix. A matrix given for a vector is flattened by columns.",
        _format_functions(*functions.VECTOR_FUNCTIONS, *spatial.BOUND_FUNCTIONS),
        "`%*%`, `t`, `rep`, `length` and `dim` mean what they do in JAGS.",
        "## Functions from distributions",
        "Each distribution `dNAME` defines these, with its own BUGS parameters after the first argument: "
        "`pnorm(x, mu, tau)`, `dbin(x, p, n)`. Flat priors, observed functions and the GeoBUGS priors define none.",
        _format_table(
            ("Function", "Meaning", "For"),
            (
                ("`logdensity.NAME(x, ...)`", "log density", "all"),
                ("`dev.NAME(x, ...)`", "-2 times the log density", "all"),
                ("`pdf.NAME(x, ...)`", "density", "all"),
                ("`cdf.NAME(x, ...)`", "P(X <= x)", "those with a cdf"),
                ("`dNAME(x, ...)`", "density", "those with only scalar arguments"),
                ("`pNAME(x, ...)`", "P(X <= x)", "those with only scalar arguments"),
                ("`qNAME(p, ...)`", "quantile", "those with only scalar arguments"),
            ),
        ),
    )


PAGE_RENDERERS = {"distributions.md": render_distributions_page, "functions.md": render_functions_page}

if __name__ == "__main__":
    for file_name, render_page in PAGE_RENDERERS.items():
        Path(sys.argv[1], file_name).write_text(render_page(), "utf-8")
