import shutil
import subprocess
import sys
from pathlib import Path

import pytest

R_PROGRAM = """
source(system("bugs2pymc r-client", intern = TRUE))
set.seed(1)
is_close <- function(actual, expected, tolerance) all(abs(actual - expected) < tolerance)
N <- 3L
y <- c(a = 3, b = 5, c = 4)

model <- jags.model("model.bug", environment(), function() list(rate = runif(1)), n.chains = 2)
update(model, 500)
samples <- coda.samples(model, c("rate", "b[2,1:2]"), 4000, thin = 2)
stopifnot(
  identical(varnames(samples), c("b[2,1]", "b[2,2]", "rate")), mcpar(samples[[2]]) == c(1501, 5499, 2),
  is_close(summary(samples)$statistics["rate", "Mean"], 13 / 4, 0.1)
)
dic <- dic.samples(model, 4000)
stopifnot(identical(names(dic$penalty), c("y[1]", "y[2]", "y[3]")), is_close(sum(dic$penalty), 3 / 4, 0.12))

fit <- jags(c("N", "y"), NULL, c("rate", "b"), "model.bug", n.chains = 2, n.iter = 3000, n.burnin = 1000, n.thin = 3)
stopifnot(
  dim(fit$sims.list$b) == c(1332, 2, 2), is_close(fit$sims.list$b[, 2, 1], 3 * fit$sims.list$rate, 1e-9),
  is_close(fit$mean$b / fit$mean$rate, rbind(c(0, 2), c(3, 4)), 1e-9),
  is_close(c(fit$q2.5$rate, fit$summary["rate", "97.5%"]), qgamma(c(0.025, 0.975), 13, 4), 0.35),
  identical(rownames(fit$summary)[c(1, 6)], c("rate", "deviance")), fit$Rhat$rate < 1.05, !fit$overlap0$rate
)

message <- tryCatch(jags.model("model.bug", list(y = y)), error = conditionMessage)
stopifnot(grepl("model.bug:2", message))
"""


@pytest.mark.skipif(not shutil.which("Rscript"), reason="R is not installed")
def test_rjags_and_jagsui_calls_run(monkeypatch):
    if subprocess.run(["Rscript", "-e", "library(coda)"], capture_output=True).returncode:
        pytest.skip("R's coda package is not installed")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    Path("analysis.R").write_text(R_PROGRAM)
    result = subprocess.run(["Rscript", "analysis.R"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
