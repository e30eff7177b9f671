"""Residuals, predictive checks and DIC: Luoma, slides 105-120, with Figures 10 and 11."""

from pathlib import Path

import numpy as np

import bugs2pymc

MODELS = Path(__file__).resolve().parent.parent / "course_models"

directory = MODELS / "hospital-residuals"
hospitals = bugs2pymc.sample(directory / "model.bug", directory / "data.R", seed=1, ess=10_000)
hospitals.plot("residuals").savefig("figure-10-residuals.png")
mid_p = hospitals.mid_p()
print(mid_p)


def lower_tail(y):
    """How far the least value is below the median, in units of the distance to the lower quartile."""
    least, quartile, median = np.sort(y)[[0, 16, 32]]
    return (median - least) / (median - quartile)


newcomb = bugs2pymc.sample(MODELS / "newcomb/model.bug", MODELS / "newcomb/data.R", seed=1)
p_values = {"least": newcomb.p_value("min(y[])"), "lower tail": newcomb.p_value(lower_tail)}
print(p_values)
newcomb.plot("predictive", statistic=lower_tail).savefig("figure-11-predictive-check.png")

directory = MODELS / "caterpillar"
if (directory / "data.R").exists():
    fits = {
        name: bugs2pymc.sample(
            directory / "model.bug", [directory / "data.R", directory / f"{name}.R"], seed=1, ess=10_000
        )
        for name in ("full", "restricted")
    }
    print(fits["full"], *(fit.dic() for fit in fits.values()), bugs2pymc.compare(fits, criterion="dic"), sep="\n\n")
else:
    print(f"For the DIC of the caterpillar models, get their data: see {directory / 'README.md'}")
