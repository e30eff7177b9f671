"""Run WinBUGS, OpenBUGS and JAGS models on PyMC.

Each public name is imported on first use, so that `import bugs2pymc` loads no dependency.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

_EXPORT_MODULES = {
    "BugsError": "errors",
    "Fit": "results",
    "TrustWarning": "results",
    "bayes_factor": "api",
    "check": "api",
    "compare": "api",
    "compare_priors": "api",
    "load": "api",
    "sample": "api",
    "select_model": "data",
    "to_pymc": "api",
    "translate": "api",
    "simulate": "batch.simulation",
    "sample_many": "batch.driver",
    "empirical_bayes": "hyperparameters.empirical_bayes",
    "register_distribution": "library",
    "register_function": "library",
    "load_ipython_extension": "notebook",
}
__all__ = list(_EXPORT_MODULES)

if TYPE_CHECKING:
    from bugs2pymc.api import bayes_factor as bayes_factor
    from bugs2pymc.api import check as check
    from bugs2pymc.api import compare as compare
    from bugs2pymc.api import compare_priors as compare_priors
    from bugs2pymc.api import load as load
    from bugs2pymc.api import sample as sample
    from bugs2pymc.api import to_pymc as to_pymc
    from bugs2pymc.api import translate as translate
    from bugs2pymc.batch.driver import sample_many as sample_many
    from bugs2pymc.batch.simulation import simulate as simulate
    from bugs2pymc.data import select_model as select_model
    from bugs2pymc.errors import BugsError as BugsError
    from bugs2pymc.hyperparameters.empirical_bayes import empirical_bayes as empirical_bayes
    from bugs2pymc.library import register_distribution as register_distribution
    from bugs2pymc.library import register_function as register_function
    from bugs2pymc.results import Fit as Fit
    from bugs2pymc.results import TrustWarning as TrustWarning


def __getattr__(name: str) -> Any:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_EXPORT_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
