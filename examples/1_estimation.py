"""Point estimates and intervals: Luoma, slides 11-37, with Figures 1 and 2."""

from pathlib import Path

import bugs2pymc

MODELS = Path(__file__).resolve().parent.parent / "course_models"

share = bugs2pymc.sample(MODELS / "market-share/model.bug", MODELS / "market-share/data.R", seed=1, ess=10_000)
print(share, share.standard_errors(), share.estimates(), sep="\n\n")
share.plot("histogram").savefig("figure-1-market-share.png")

# With no deaths the density is highest at 0, which the equal-tailed interval leaves out.
hospital = bugs2pymc.sample(MODELS / "hospital-a/model.bug", MODELS / "hospital-a/data.R", seed=1, ess=10_000)
intervals = hospital.intervals("theta")
print(intervals)
hospital.plot("density").savefig("figure-2-hospital-a.png")
