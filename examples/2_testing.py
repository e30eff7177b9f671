"""Bayes factors and a change point: Almeida, slides 5-10; Luoma, slides 57-66, with Table 4 and Figure 3."""

from pathlib import Path

import bugs2pymc

MODELS = Path(__file__).resolve().parent.parent / "course_models"

quiz = MODELS / "quiz/data.R"
guessing = bugs2pymc.sample("model { correct ~ dbin(0.5, questions) }", quiz, seed=1)
able = bugs2pymc.sample(MODELS / "quiz/model.bug", quiz, seed=1)
quiz_factor = bugs2pymc.bayes_factor(guessing=guessing, able=able)
print(quiz_factor)

# The old rate holds up to the year `last`. The 11th is 1980, and the 20th means no change.
KNOWN_YEAR = """model {
  for (k in 1:2) { lambda[k] ~ dgamma(vague, vague) }
  for (t in 1:years) { cases[t] ~ dpois(lambda[1 + (t > last)]) }
}"""
cases = MODELS / "hus-change-point/data.R"
change, none = (bugs2pymc.sample(KNOWN_YEAR, [cases, {"vague": 1, "last": last}], seed=1) for last in (11, 20))
hus_factor = bugs2pymc.bayes_factor(after_1980=change, no_change=none)
print(hus_factor)

table = bugs2pymc.sample(MODELS / "hus-bayes-factors/model.bug", MODELS / "hus-bayes-factors/data.R", seed=1)
print("2 log B for each year, under three priors:", table.draws("two.log.B")[0, 0].round(1), sep="\n")

unknown = bugs2pymc.sample(MODELS / "hus-change-point/model.bug", cases, seed=1)
years = unknown.probabilities({"year": "1969 + tau"})
print(years)
unknown.plot("histogram", {"last year at the old rate": "1969 + tau"}).savefig("figure-3-change-point.png")
