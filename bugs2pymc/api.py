"""The public API. Each function imports only the compiler stages that it needs.

`model` is a path or BUGS text. `data` is a mapping, a path, or a list of them. `inits` is the same, one item per chain,
or a function that returns one chain's.
"""

from __future__ import annotations

import os
import secrets
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from bugs2pymc import limits, semantics
from bugs2pymc.data import DialectInputs, Document, expand_inits
from bugs2pymc.errors import make_error
from bugs2pymc.files import PathLike
from bugs2pymc.pymc_models.detection import is_pymc_input
from bugs2pymc.sampling.run import Settings, validate_options

if TYPE_CHECKING:
    import pandas as pd
    import pymc as pm

    from bugs2pymc.results import Fit
    from bugs2pymc.results.evidence import BayesFactor
    from bugs2pymc.results.sensitivity import Priors
    from bugs2pymc.results.variable_draws import NodeSelection
    from bugs2pymc.sampling.given_proposal import Proposal
    from bugs2pymc.syntax.tree import Dialect

type Data = PathLike | Mapping[str, Any] | Sequence[PathLike | Mapping[str, Any]] | None
type Inits = Data | Callable[..., Data]
type ModelInput = PathLike | Document


def sample(
    model: ModelInput | pm.Model,
    data: Data = None,
    *,
    monitor: str | Iterable[str] = (),
    inits: Inits = None,
    seed: int | None = None,
    chains: int = Settings.chains,
    ess: float | None = None,
    draws: int | None = None,
    burn_in: int | None = None,
    thin: int = Settings.thin,
    max_time: float = Settings.max_time,
    method: str = "auto",
    proposal: Proposal | None = None,
    dialect: Dialect | None = None,
    progress: bool | None = None,
    out: PathLike | None = None,
) -> Fit:
    """Sample the posterior until each monitored element reaches `ess` (default 1000), or for `draws` draws per chain.

    `model` may also be a `pm.Model`, or a `.py` file that defines one; that file is run.
    If the diagnostics fail, a `TrustWarning` is issued and `fit.problems` lists the causes. If `seed` is None, a random
    seed is generated and stored as `fit.seed`. The fit is saved to `out` periodically, at the end, and on SIGTERM.
    `proposal` selects plain Metropolis with these variances by node, or with this covariance as a DataFrame.
    """
    from bugs2pymc.results.autosave import sample_and_save

    check_proposal_options(proposal, method, ess)
    inits = expand_inits(inits, make_settings(chains=chains).chains)
    if is_pymc_input(model):
        analyzed_model = load_pymc_input(model, data, inits, dialect, monitor)
    else:
        analyzed_model = _load_model(model, data, inits, dialect)
    settings = make_settings(
        analyzed_model, monitor=monitor, seed=seed, chains=chains, ess=ess, draws=draws, burn_in=burn_in, thin=thin,
        max_time=max_time, method=method, progress=progress,
    )  # fmt: skip
    model_path = model.model.name if isinstance(model, Document) else model
    sources = [
        source for item in (model_path, data, inits) for source in (item if isinstance(item, list | tuple) else [item])
    ]
    input_paths = [source for source in sources if isinstance(source, str | os.PathLike)]
    fit = sample_and_save(lambda: fit_model(analyzed_model, settings, out, proposal), out, input_paths)
    fit.warn_if_untrustworthy()
    return fit


def load(path: PathLike) -> Fit:
    """Load a fit saved by `fit.save` or `run --out`. It supports every operation of a newly sampled fit."""
    from bugs2pymc.results import Fit

    fit = Fit.load(path)
    fit.warn_if_untrustworthy()
    return fit


def compare(
    *fits: Fit | Mapping[str, Fit],
    criterion: str = "loo",
    group: str | None = None,
    refits: int = limits.DEFAULT_MAX_REFITS,
    **named: Fit,
) -> pd.DataFrame:
    """Rank fits of the same data by `loo`, `waic` or `dic`, best first, with standard errors of the differences.

    Name the fits by keyword or in a mapping: `compare(full=a, restricted=b)`. `group` and `refits` are as in `Fit.loo`.
    """
    from bugs2pymc.results import criteria

    return criteria.compare_fits(_index_fits_by_name(*fits, named), criterion, group, refits)


def bayes_factor(*fits: Fit | Mapping[str, Fit], prior: float = 0.5, **named: Fit) -> BayesFactor:
    """Estimate the Bayes factor of the first of two fits against the second by bridge sampling.

    `prior` is the prior probability of the first model.
    """
    from bugs2pymc.results import evidence

    return evidence.compute_bayes_factor(_index_fits_by_name(*fits, named), prior)


def compare_priors(
    model: ModelInput,
    data: Data,
    priors: Priors,
    *,
    nodes: NodeSelection = None,
    inits: Inits = None,
    dialect: Dialect | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Return the posterior summary under the model's own prior and under each of `priors`, indexed by (node, prior).

    A prior is BUGS text that replaces the `~` statements of the same nodes, or a mapping of new data values. `priors`
    is a list of them, or a mapping that labels them. `options` are the sampling options of `sample`.
    """
    import pandas as pd

    from bugs2pymc.results import sensitivity
    from bugs2pymc.results.trust import emit_trust_warnings

    analyzed_model = _load_model(model, data, expand_inits(inits, make_settings(**options).chains), dialect)
    fits = sensitivity.fit_with_priors(analyzed_model, priors, make_settings(analyzed_model, **options))
    for label, fit in fits.items():
        if fit.problems:
            emit_trust_warnings(f"The results for the prior {label!r} cannot be trusted: {'; '.join(fit.problems)}")
    labels, columns = sensitivity.tabulate_posteriors(fits, nodes)
    return pd.DataFrame(columns, pd.MultiIndex.from_tuples(labels, names=["node", "prior"]))


def _index_fits_by_name(*fits: Fit | Mapping[str, Fit]) -> dict[str, Fit]:
    """Return `fits` keyed by name. The default name is the model file's; duplicate names get an ordinal suffix."""
    named_fits = [pair for fit in fits for pair in (fit.items() if isinstance(fit, Mapping) else [(fit.name, fit)])]
    names = [name for name, _ in named_fits]
    return {
        name if names.count(name) == 1 else f"{name} {ordinal}": fit
        for ordinal, (name, fit) in enumerate(named_fits, 1)
    }


def translate(
    model: ModelInput, data: Data = None, *, inits: Inits = None, dialect: Dialect | None = None, tuned: bool = False
) -> str:
    """Return the model as PyMC source: a one-to-one translation, or with `tuned` only a form that samples well."""
    from bugs2pymc import translation

    if data is None and inits is None and not tuned:
        return translation.translate_without_data(model, dialect).source
    return translation.translate_model(_load_model(model, data, inits, dialect), tuned=tuned).source


def to_pymc(
    model: ModelInput, data: Data = None, *, inits: Inits = None, dialect: Dialect | None = None, tuned: bool = False
) -> pm.Model:
    """Return the PyMC model that the translated source builds."""
    from bugs2pymc import translation
    from bugs2pymc.translation.category_labels import add_labelled_variables

    analyzed_model = _load_model(model, data, inits, dialect)
    return add_labelled_variables(translation.to_pymc(analyzed_model, tuned=tuned), analyzed_model)


def check(model: ModelInput, data: Data = None, *, inits: Inits = None, dialect: Dialect | None = None) -> str:
    """Validate the model and its data, and return a description of the model and its sampling plan."""
    return describe_model(_load_model(model, data, inits, dialect))


def describe_model(model: semantics.Model) -> str:
    from bugs2pymc.sampling.planning import Planner

    plan_lines = [f"  {note}" for note in Planner(model.graph).build_plan().descriptions]
    return "\n".join([*semantics.describe_model(model), "", "Sampling plan:", *plan_lines])


def check_proposal_options(proposal: object, method: str, ess: float | None) -> None:
    if proposal is not None and method not in ("auto", "metropolis"):
        raise make_error("bad-option", f"a proposal is for the method metropolis, not {method}")
    if proposal is not None and ess is not None:
        raise make_error("bad-option", "a run with a given proposal has a fixed length: give draws, not ess")


def fit_model(
    model: semantics.Model,
    settings: Settings,
    checkpoint_path: PathLike | None = None,
    proposal: Proposal | None = None,
) -> Fit:
    from bugs2pymc.results import Fit

    if proposal is None:
        return Fit.from_model(model, settings, checkpoint_path)
    from bugs2pymc.sampling.given_proposal import DEFAULT_DRAW_COUNT, sample_with_proposal

    model.graph.require_statements()
    settings = replace(settings, method="metropolis", draws=settings.draws or DEFAULT_DRAW_COUNT)
    return Fit(model, settings, sample_with_proposal(model, settings, proposal))


def make_settings(
    inputs: semantics.Model | DialectInputs | None = None,
    *,
    monitor: str | Iterable[str] = (),
    seed: int | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Settings:
    """Return validated `Settings`. An option whose value is None takes its default, from `inputs` if they have one."""
    from bugs2pymc.results.variable_draws import split_node_list

    if inputs:
        monitor, seed = split_node_list(monitor) or inputs.monitors, inputs.seed if seed is None else seed
    overrides = validate_options(seed=secrets.randbelow(2**31) if seed is None else seed, **options)
    if progress is None:
        progress = sys.stderr.isatty() or "ipykernel" in sys.modules
    return Settings(monitor=split_node_list(monitor), progress=progress, **overrides)


def load_pymc_input(
    model: Any,
    data: Any,
    inits: Any,
    dialect: Dialect | None,
    monitor: str | Iterable[str],
    overrides: Mapping[str, Any] | None = None,
) -> semantics.Model:
    from bugs2pymc.pymc_models.loading import load_pymc_model
    from bugs2pymc.results.variable_draws import split_node_list

    return load_pymc_model(model, data, inits, dialect, split_node_list(monitor), overrides)


def _load_model(model: ModelInput, data: Data, inits: Inits, dialect: Dialect | None) -> semantics.Model:
    if dialect not in (None, "jags", "winbugs"):
        raise make_error("bad-option", f"the dialect must be jags or winbugs, not {dialect!r}")
    analyzed_model = semantics.load_model(model, data, inits, dialect)
    for note in analyzed_model.notes:
        warnings.warn(note, stacklevel=3)
    return analyzed_model
