"""Small models, each with a pattern of indices or definitions that exercises the code generator."""

import numpy as np

from bugs2pymc import semantics

NA = np.nan
_rng = np.random.default_rng(1)
VECTOR, MATRIX, ARRAY_3D = _rng.normal(size=5), _rng.normal(size=(3, 4)), _rng.normal(size=(2, 3, 4))

MODELS = {
    "broadcasts and a gather": (
        """for (i in 1:N) { for (j in 1:T) { y[i, j] ~ dnorm(a[g[i]] + b[j] * x[i] + j, pow(s, -2)) } }
        for (k in 1:2) { a[k] ~ dnorm(0, 1) }  for (j in 1:T) { b[j] ~ dt(j, 1 / (s * s), 4) }  s ~ dexp(1)""",
        {"N": 3, "T": 4, "y": MATRIX, "g": [2, 1, 2], "x": VECTOR[:3]},
    ),
    "loops in another order than the indices": (
        """for (k in 1:4) { for (i in 1:2) { for (j in 1:3) {
          m[i, j, k] <- u[k, i] * w[g[j], k, h[i]]  y[i, j, k] ~ dnorm(m[i, j, k], 1) }  u[k, i] ~ dnorm(k, i) } }
        for (a in 1:2) { for (k in 1:4) { for (b in 1:3) { w[a, k, b] ~ dnorm(0, 1) } } }""",
        {"y": ARRAY_3D, "g": [2, 2, 1], "h": [3, 1]},
    ),
    "diagonals, strides and reversal": (
        """for (i in 1:3) { for (j in 1:4) { M[i, j] ~ dnorm(i - j, 1) } }  for (k in 1:6) { v[k] ~ dnorm(k, 1) }
        for (i in 1:3) { y[i] ~ dnorm(M[i, i + 1] + v[2 * i] - 2 * v[7 - i] + M[4 - i, 1], 1) }""",
        {"y": VECTOR[:3]},
    ),
    "a segmented array with an undefined element": (
        """b[1] <- 0  b[2] ~ dnorm(0, 1)  b[3] <- 2 * b[2]  for (k in 5:6) { b[k] ~ dgamma(2, 1) }
        for (i in 1:5) { y[i] ~ dnorm(b[g[i]], 1) }  total <- sum(b[1:3]) + b[6]""",
        {"y": VECTOR, "g": [6, 1, 3, 2, 5]},
    ),
    "missing responses and covariates": (
        """for (i in 1:5) { x[i] ~ dnorm(m, 1)  y[i] ~ dpois(exp(b * x[i])) }  m ~ dnorm(0, 1)  b ~ dnorm(0, 1)""",
        {"x": [0.3, NA, 1.1, NA, NA], "y": [1, 2, NA, 0, NA]},
    ),
    "ragged loops and ranges": (
        """for (i in 1:3) { for (k in 1:n[i]) { e[i, k] ~ dnorm(k, 1)  y[i, k] ~ dnorm(sum(e[i, 1:k]), 1) }
          p[i] <- prod(e[i, 2:n[i]]) + mean(e[i, 1:n[i]]) }""",
        {"n": [2, 4, 3], "y": [[1, 2, NA, NA], [0, 1, 3, 5], [2, 2, 4, NA]]},
    ),
    "random indices": (
        """for (i in 1:4) { z[i] ~ dcat(P[u + 1, ])  y[i] ~ dnorm(M[z[i], i] + v[z[i] + u] + v[1 + step(v[1])], 1) }
        u ~ dbern(0.6)  n ~ dpois(0.01)  w ~ dnorm(v[n + 1], 1)  for (k in 1:4) { v[k] ~ dnorm(k, 1) }""",
        {"P": [[1, 2, 3], [3, 1, 1]], "M": MATRIX, "y": VECTOR[:4], "w": 0.5},
    ),
    "vectors and matrices": (
        """for (i in 1:3) { B[1:2, i] ~ dmnorm(m[], R[, ]) }  m ~ dmnorm(rep(0, 2), R)  C <- t(B) %*% B
        v <- c(B, m[2])  for (i in 1:3) { y[i] ~ dnorm(inprod(B[, i], m[]) + C[i, 2] + v[i + 1] + sum(B), 1) }
        s <- sort(v[c(3, 1, 1)])  q[1:3] ~ ddirch(c(1, 2, 3))  r[1:3] ~ dmulti(q[], 7)""",
        {"R": [[2, 0.5], [0.5, 1]], "y": VECTOR[:3], "r": [1, 2, 4]},
    ),
    "integer variables in arithmetic": (
        """n ~ dbin(0.5, 6)  k ~ dcat(c(1, 5, 1))  y ~ dnorm(pow(k, -n) + n / k + equals(k, 2) + (n > 1) + (k > 1), 1)
        for (i in 1:3) { f[i] <- pow(i, -2) * n + pow(2, -i) }""",
        {"y": 0.7},
    ),
    "cumulative sums and products": (
        """for (i in 1:3) { s[i, 1] <- a[i]  a[i] ~ dnorm(0, 1)
          for (t in 2:4) { s[i, t] <- 1 + s[i, t - 1] - e[t]  y[i, t] ~ dnorm(s[i, t] + p[t], 1) } }
        p[1] <- 2  for (t in 2:4) { e[t] ~ dnorm(0, 1)  p[t] <- p[t - 1] * a[1] / t }""",
        {"y": MATRIX},
    ),
    "a recurrence of two statements and two lags": (
        """x[1] ~ dnorm(0, 1)  x[2] <- 0.5  r ~ dunif(0, 1)
        for (t in 3:7) { x[t] <- r * h[t - 1] - 0.3 * x[t - 2] + t }  for (t in 1:7) { h[t] <- sqrt(1 + x[t]^2) }
        for (t in 1:5) { y[t] ~ dnorm(h[t + 2], 1) }""",
        {"y": VECTOR},
    ),
    "a ragged backward recurrence of vectors": (
        """for (i in 1:2) { v[i, n[i], 1:2] <- a[]
          for (t in 1:(n[i] - 1)) { v[i, t, 1:2] <- A %*% v[i, t + 1, ] * a[k] }  y[i] ~ dnorm(v[i, 1, 2], 1) }
        for (j in 1:2) { a[j] ~ dnorm(1, 4) }  k ~ dcat(c(1, 2))""",
        {"n": [3, 5], "A": MATRIX[:2, :2], "y": VECTOR[:2]},
    ),
    "a random index into a recurrence": (
        """for (j in 1:2) { x[1, j] ~ dnorm(j, 1)  for (t in 2:4) { x[t, j] <- j * x[t - 1, z[t]] } }
        for (t in 2:4) { z[t] ~ dcat(c(1, 1)) }  y ~ dnorm(x[4, 2], 1)""",
        {"y": 1.0},
    ),
    "a stochastic recurrence": (
        """x[1] ~ dnorm(0, 1)  for (t in 2:5) { x[t] ~ dnorm(0.5 * x[t - 1], 2) }
        for (t in 1:5) { y[t] ~ dnorm(x[t], 1) }""",
        {"y": VECTOR},
    ),
    "truncation and censoring": (
        """m ~ dnorm(1, 1) T(0, 3)  r ~ dgamma(2, 1) T(0.5, )  n ~ dpois(r) T(1, )
        for (i in 1:4) { c[i] ~ dinterval(t[i], lim[i])  t[i] ~ dnorm(m, r) }""",
        {"n": 2, "c": [0, 1, 1, 0], "t": [0.4, NA, NA, 1.5], "lim": [2, 1, 2.5, 2]},
    ),
    "loops of one iteration": (
        """for (i in 1:N) { a[i] ~ dnorm(0, 1)  for (j in 1:3) { m[i, j] <- a[i] * j  y[i, j] ~ dnorm(m[i, j], 1) } }
        v[1:N] ~ dmnorm(a[], P[, ])""",
        {"N": 1, "y": MATRIX[:1, :3], "P": [[2.0]]},
    ),
    "symbolic constants": (
        """for (i in 1:n) { u[i] <- (x[i] - mean(x[])) / sd(x[])  y[i] ~ dbin(ilogit(b * u[i]), size[i]) }
        n <- length(x)  size[1] <- 3  for (i in 2:n) { size[i] <- size[i - 1] + 1 }
        b ~ dnorm(x[round(n / 2)], 1 / log(2))""",
        {"x": VECTOR, "y": [1, 2, 0, 5, 3]},
    ),
}


def load_example(name):
    text, data = MODELS[name]
    return semantics.load_model(f"model {{\n{text}\n}}", data, dialect="jags")
