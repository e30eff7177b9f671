"""Fuzz the readers with mutated model and data files. The only valid outcomes are a result or a `BugsError`.

    python -m benchmarks.fuzz [SECONDS] [FIRST_SEED]

Each input is determined by its seed, so a failure can be reproduced from the seed that it prints.
"""

import itertools
import random
import re
import sys
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from benchmarks.odc_samples import Fold, encode_document
from bugs2pymc.data import read_inputs, select_model
from bugs2pymc.errors import BugsError

REPOSITORY_ROOT = Path(__file__).parents[1]
MODEL_USING_ALL_DATA = "model { s <- f(N, x, y, k, g, A, D, Y, Z) }"
INLINE_CORPUS = [
    ("model.bug", "var x[N]; data { N <- 2^3 } model { /* a */ x[1:N-1] ~ dt(0, 1, k) T(0,) b <- !x[1] < 2 || 1 }"),
    ("model.bug", "Title\nmodel; { y ~ dexp(m) C(1,)\nlog(m) <- a\na ~ dflat() }\nData\nlist(y = 1)\nlist(a = 0)"),
    ("model.bug", "f <- function() { y ~ dexp(1) %_% I(, 2) }\nx <- 'a'"),
    ("model.bug", 'cat("model {\\n for (i in 1:2) { y[i] ~ dexp(1) } }", file = "m")'),
    ("model.bug", "MODEL a {\n y ~ dexp(m)\n}\nData\nlist(y = 1)\nlist(y = 2)\nSee {1}.\nmodel b { y ~ dpois(m) }"),
    ("model.bug", "model { y ~ dexp(m) #monitor# m, y[1]\n}\ndata { y <- 1 }\ninits { .RNG.seed <- 2 }\nmonitor { m }"),
    ("model.bug", "Text\n```{r}\na <- 'model { y ~ dexp(1) }'\nb <- r'(model { y ~ dexp(2) })'\n```\n"),
    (
        "model.bug",
        "nimbleCode({ for (i in 1:2L) y[i] ~ T(dnorm((x[1:2] %*% b[1:2])[1, 1], sd = s), 0, )\n"
        "if (k & TRUE) s ~ dinvgamma(1, rate = k %% 2) else u[1:3] ~ dcar_normal(a, num = n, tau = 1, zero_mean = 0)\n"
        "M[1:2, 1:1] <- matrix(c(1, pnorm(s)), nrow = 2); W ~ dwish(cholesky = diag(2), df = 3, scale_param = 1) })",
    ),
    ("data.R", "v <- seq(0, 1, by = 0.5)\nD <- data.frame(v, k = 2)\nlist(y = -v[v > 0]^2 / sum(D$v), N = nrow(D))"),
    ("data.R", "A <- cbind(1, rep(1:2, 2:1))\nZ <- t(A[-1, ]) %% diag(2)\nx <- ifelse(!is.na(A), round(log(A), 1), 0)"),
    ("data.R", "g <- factor(c('a', 'b'), c('b', 'a'))\nk <- sort(unique(diff(g)))\ny <- seq(sd(g), length.out = 2)"),
    ("data.txt", "list(N = 2, Y = structure(.Data = c(1, 2.0E+1, NA, -4), .Dim = c(2, 2)))\nx[] Y[,3]\n1 2\n3 NA\nEND"),
    ("data.R", "y <- rep(1:2, each = 2)\nY = matrix(c(1, 2), 1, 2, TRUE); A <- array(0, 2:3)\nx <- numeric(2)"),
    ("data.csv", 'A title\n\nsite;y;Y[,1];Y[,2]\n"a;b";1,5;1.000;2\nc;;3;4\n'),
    ("data.csv", 'y,x\n1.5,TRUE\n,"1,000"\n'),
    ("data.json", '{"N": 2, "Y": [[1, null], [3, 4e1]], "D": [{"a": 1}, {"a": "NA"}], "inner": {"y": true}}'),
]
ODC_DOCUMENT = encode_document(
    ["A \u2013 B\n", None, "model { y ~ dexp(m) }", Fold(["list(", Fold(["y = 1"], "y", False), ")"], "data")]
)
CORPUS_FILES = [
    *sorted((REPOSITORY_ROOT / "tests/data/files").iterdir()),
    *sorted(REPOSITORY_ROOT.glob("course_models/[bdq]*/*.bug")),
]
MODEL_CHOICES = ("", "", "", "1", "2", "1:2")
TOKEN_PATTERN = re.compile(rb"[\w.]+|<-|.", re.DOTALL)
TOKEN_DICTIONARY = [
    *(bytes([character]) for character in b"()[]{},;:=~#\"'`\\\n\r\t -+*/^$!.0\0\1\x80\x82\xf2\xff"),
    *b"<- 1e999 1e10 -1 0.5 NA NULL Inf c() list( structure( .Dim dim class END model data for T( x[] /* %_%".split(),
    *(character.encode() for character in "\u00e9\u2212\u0663\u00b2\u2028\x0c\x1c\x85"),
]


def mutate_content(content: bytes, rng: random.Random) -> bytes:
    tokens = TOKEN_PATTERN.findall(content)
    for _ in range(rng.choice((1, 1, 2, 3, 8))):
        start = rng.randrange(len(tokens) + 1)
        stop = start + rng.choice((0, 1, 1, 1, 2, 5, 1000))
        copy_start = rng.randrange(len(tokens) + 1)
        tokens[start:stop] = rng.choice(
            ([], [rng.choice(TOKEN_DICTIONARY)], tokens[copy_start : copy_start + rng.choice((1, 1, 3, 20))])
        )
    return b"".join(tokens)


def fuzz_readers(directory: Path, seeds: Iterable[int]) -> Counter[str]:
    corpus = [(name, text.encode()) for name, text in INLINE_CORPUS] + [
        (path.name, path.read_bytes()) for path in CORPUS_FILES
    ]
    corpus += [("model.odc", ODC_DOCUMENT)]
    outcomes: Counter[str] = Counter()
    for seed in seeds:
        rng = random.Random(seed)
        name, content = rng.choice(corpus)
        path, content = directory / name, mutate_content(content, rng)
        path.write_bytes(content)
        try:
            with warnings.catch_warnings(action="error", category=RuntimeWarning):
                outcomes[_read_and_classify(path, rng.choice(MODEL_CHOICES))] += 1
        except Exception as exception:
            exception.add_note(f"seed {seed}: {name} holds {content!r}")
            raise
    return outcomes


def _read_and_classify(path: Path, choice: str) -> str:
    try:
        is_model = path.suffix in (".bug", ".odc")
        inputs = read_inputs(select_model(path, choice)) if is_model else read_inputs(MODEL_USING_ALL_DATA, path)
        inputs.resolve_dialect("jags")
        inputs.resolve_dialect("winbugs")
    except BugsError as input_error:
        input_error.format_message()
        return "refused"
    return "read"


def main(duration_seconds: int = 1200, first_seed: int = 0) -> None:
    deadline = time.monotonic() + duration_seconds
    seeds = itertools.takewhile(lambda seed: time.monotonic() < deadline, itertools.count(first_seed))
    with tempfile.TemporaryDirectory() as directory:
        print(dict(fuzz_readers(Path(directory), seeds)))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
