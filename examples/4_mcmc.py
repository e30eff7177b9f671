"""The Metropolis algorithm and its convergence: Luoma, slides 84-103, with Figures 7 to 9."""

from pathlib import Path

import bugs2pymc

MODELS = Path(__file__).resolve().parent.parent / "course_models"

model, data = MODELS / "weibull/model.bug", MODELS / "weibull/data.R"
fit = bugs2pymc.sample(model, data, monitor="shape, scale", method="metropolis", chains=5, draws=10_000, seed=1)
gelman = fit.gelman_rubin()
print(fit, fit.standard_errors(), fit.geweke(), gelman, sep="\n\n")

fit.plot("trace").savefig("figure-7-trace.png")
fit.plot("autocorrelation").savefig("figure-7-autocorrelation.png")
fit.plot("quantiles").savefig("figure-8-cumulative-quantiles.png")
fit.plot("gelman").savefig("figure-9-gelman-rubin.png")
