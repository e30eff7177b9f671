"""Newcomb's measurements, a poll and a DNA sequence: Luoma, slides 68-82, with Figures 4 and 5."""

from pathlib import Path

import matplotlib.pyplot as plt
from scipy import stats

import bugs2pymc

MODELS = Path(__file__).resolve().parent.parent / "course_models"


def run(example):
    return bugs2pymc.sample(MODELS / example / "model.bug", MODELS / example / "data.R", seed=1, ess=4000)


newcomb = run("newcomb")
intervals = newcomb.intervals("mu, y.new")
print(intervals)
figure, axes = plt.subplots()
axes.hist(newcomb.model.data["y"], bins=30)
axes.set_xlabel("passage time, less 24,800 ns")
figure.savefig("figure-4-newcomb.png")

election = run("election")
outright = election.prob("theta[1] > 0.5")
print(f"P(theta[1] > 0.5) = {outright:.2f}; P(theta[2] > theta[3]) = {election.prob('theta[2] > theta[3]'):.2f}")

dna = run("dna-markov-chain")
print(dna.summary("p[1, ], pearson, likelihood.ratio"))
figure, axes = plt.subplots()
stats.probplot(dna.draws("z")[0, 0].ravel(), plot=axes)
figure.savefig("figure-5-dna.png")
