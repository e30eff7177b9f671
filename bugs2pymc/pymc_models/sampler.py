"""Selects the sampler for a model. Both kinds share the stopping rule, the restarts and the convergence checks."""

import numpy as np

from bugs2pymc.errors import make_error
from bugs2pymc.pymc_models.blocked_coordinates import describe_blocked_coordinates
from bugs2pymc.pymc_models.model import PymcModel
from bugs2pymc.sampling.compiled_model import CompiledModel
from bugs2pymc.sampling.draws import DrawExpander
from bugs2pymc.sampling.run import Run, Settings
from bugs2pymc.sampling.sampler import Sampler
from bugs2pymc.semantics import Model
from bugs2pymc.transforms.tuning import TransformArguments


class PymcSampler(Sampler):
    model: PymcModel

    def _create_expander(self) -> DrawExpander:
        """Store every unobserved variable, because without statements none can be recomputed from the others."""
        assert self.model.target is not None
        expander, arrays = super()._create_expander(), self.model.graph.arrays
        expander.latent_indices = {name: np.arange(arrays[name].size) for name in arrays if name not in self.model.data}
        discrete_names = {rv.name for rv in self.model.target.sampled_variables if "float" not in rv.dtype}
        expander.integer_names = discrete_names & arrays.keys()
        return expander

    def _compile_model(self, arguments: TransformArguments) -> CompiledModel:
        assert self.model.target is not None
        return self.model.target.compile_model(self.model.graph)

    def _describe_frozen_nodes(self) -> str:
        return describe_blocked_coordinates(self.density, self.get_positions())


def create_sampler(model: Model, settings: Settings, previous_run: Run | None = None) -> Sampler:
    if not isinstance(model, PymcModel):
        return Sampler(model, settings, previous_run)
    if model.target is None:
        raise make_error(
            "needs-bugs-model",
            "a saved fit of a PyMC model cannot be extended, because opening it runs no code",
            help="sample the model again",
        )
    if settings.method != "auto":
        raise make_error("needs-bugs-model", f"the method {settings.method} needs a model in BUGS text")
    return PymcSampler(model, settings, previous_run, uses_default_plan=True)
