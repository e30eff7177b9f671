"""The sampler's rewrites after tuning, for a translation that has no warm-up in which to tune them."""

from dataclasses import replace

from bugs2pymc.sampling.plan import build_plan
from bugs2pymc.sampling.run import Settings
from bugs2pymc.semantics import Model
from bugs2pymc.transforms.rewrite import Rewrite

REWRITE_PILOT_DRAW_COUNT = 500  # per chain; heuristic: validation of truncated supports against translation time


def fit_rewrites(model: Model) -> list[Rewrite]:
    """Return the sampler's rewrites, with their tuners updated by a pilot run."""
    plan = build_plan(model.graph)
    if not any(rewrite.tuner for rewrite in plan.rewrites):
        return list(plan.rewrites)
    from bugs2pymc.sampling.sampler import Sampler  # loads the compiler

    pilot_sampler = Sampler(model, Settings(seed=0, draws=REWRITE_PILOT_DRAW_COUNT), uses_default_plan=True)
    pilot_sampler.sample_posterior()
    *earlier_rewrites, last_rewrite = pilot_sampler.compiled_model.plan.rewrites
    arrays = {name: pilot_sampler.compiled_model.graph.arrays[name] for name in last_rewrite.graph.arrays}
    return [*earlier_rewrites, replace(last_rewrite, graph=replace(last_rewrite.graph, arrays=arrays))]
