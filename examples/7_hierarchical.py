"""Shrinkage and empirical Bayes: Almeida, slides 24-29."""

from pathlib import Path

import bugs2pymc

MODELS = Path(__file__).resolve().parent.parent / "course_models"

directory = MODELS / "hierarchical-growth"
growth = bugs2pymc.sample(directory / "model.bug", directory / "data.R", seed=1)
print(growth.summary("mean.start, mean.slope, start.sd, slope.sd, noise.sd"))
growth.plot("graph").savefig("growth-graph.png")
growth.plot("caterpillar", "slope", ordered=True).savefig("growth-slopes.png")

HOSPITALS = """model {
  for (h in 1:length(deaths)) {
    theta[h] ~ dbeta(a, b)
    deaths[h] ~ dbin(theta[h], operations[h])
  }
}"""
data = MODELS / "empirical-bayes/data.R"
prior = bugs2pymc.empirical_bayes(HOSPITALS, data, "a, b")
print(prior, bugs2pymc.sample(HOSPITALS, [data, prior], seed=1), sep="\n\n")
