"""A dose and its response: Luoma, slides 123-129, with Figure 12."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import bugs2pymc

MODELS = Path(__file__).resolve().parent.parent / "course_models"

fit = bugs2pymc.sample(MODELS / "bioassay/model.bug", MODELS / "bioassay/data.R", seed=1, ess=4000)
table = fit.summary("alpha, beta, LD50")
print(table)

band, data, doses = fit.summary("curve"), fit.model.data, np.linspace(-1, 1, 21)
figure, axes = plt.subplots()
axes.fill_between(doses, band["2.5%"], band["97.5%"], alpha=0.2)
axes.plot(doses, band["50%"])
axes.plot(data["log.dose"], data["deaths"] / data["animals"], "ko")
axes.set(xlabel="log dose", ylabel="probability of death")
figure.savefig("figure-12-dose-response.png")
fit.plot("histogram", "LD50").savefig("figure-12-ld50.png")
