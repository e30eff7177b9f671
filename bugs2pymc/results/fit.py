"""The result of sampling. Methods import lazily, so that a default run loads neither Matplotlib nor pandas."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from bugs2pymc import limits
from bugs2pymc.analysis.evaluation_plan import DEVIANCE
from bugs2pymc.errors import make_error
from bugs2pymc.files import PathLike, check_writable, write_atomically
from bugs2pymc.pymc_models.model import PymcModel
from bugs2pymc.results import summary
from bugs2pymc.results.autosave import sample_and_save, schedule_checkpoints
from bugs2pymc.results.groups import build_variable_group
from bugs2pymc.results.overview import build_overview
from bugs2pymc.results.posterior import Posterior
from bugs2pymc.results.recompute import select_variable_draws
from bugs2pymc.results.table import Table
from bugs2pymc.results.variable_draws import NodeSelection, VariableDraws
from bugs2pymc.sampling.run import Settings, validate_options

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr
    from arviz_stats.utils import ELPDData
    from matplotlib.figure import Figure

    from bugs2pymc.results.coda import GelmanRubin
    from bugs2pymc.results.evidence import Evidence
    from bugs2pymc.results.prediction.draws import NameList
    from bugs2pymc.results.predictive import Statistic
    from bugs2pymc.semantics import Model

MAX_DISPLAY_ROWS = 60  # equals the default of pandas' display.max_rows


class Fit(Posterior):
    """Posterior draws, with their model and data.

    A `nodes` parameter accepts names, elements, ranges and BUGS expressions, monitored or not: `"mu, theta[1:3]"`,
    `["-alpha / beta"]` or `{"LD50": "-alpha / beta"}`. The default is all monitored nodes.
    """

    @classmethod
    def from_model(cls, model: Model, settings: Settings, checkpoint_path: PathLike | None = None) -> Fit:
        """Sample the posterior of `model`, and write periodic checkpoints to `checkpoint_path`."""
        from bugs2pymc.pymc_models.sampler import create_sampler

        sampler = create_sampler(model, settings)
        sampler.checkpoint_schedule = schedule_checkpoints(sampler, checkpoint_path)
        return cls(model, settings, sampler.sample_posterior(), sampler)

    def extend(
        self,
        draws: int | None = None,
        *,
        ess: float | None = None,
        max_time: float | None = None,
        out: PathLike | None = None,
    ) -> Fit:
        """Add `draws` draws to each chain, or sample until `ess`; by default, until the run's target. Return `self`.

        `max_time` and `out` are as in `bugs2pymc.sample`.
        """
        sample_and_save(lambda: self.continue_sampling(draws, ess, max_time, out), out).warn_if_untrustworthy()
        return self

    def continue_sampling(
        self, draws: int | None, ess: float | None, max_time: float | None, checkpoint_path: PathLike | None
    ) -> Fit:
        """Like `extend`, but without a warning or a final save."""
        from bugs2pymc.pymc_models.sampler import create_sampler

        options = validate_options(draws=draws, ess=ess, max_time=max_time)
        if draws is not None:
            draws = options.pop("draws")
            options["draws"] = self.settings.draws and self.shape[1] + draws  # an ESS target remains in force
        elif ess is not None:
            options["draws"] = None
        elif self.settings.draws is not None:
            draws = self.settings.draws - self.shape[1]
        if (self.trustworthy and ess is None) if draws is None else draws <= 0:
            return self
        self.sampler = self.sampler or create_sampler(self.model, self.settings, previous_run=self.run)
        self.sampler.settings = replace(self.settings, **options)
        self.sampler.checkpoint_schedule = schedule_checkpoints(self.sampler, checkpoint_path)
        self.run = self.sampler.extend_run(draws=draws)
        self.settings = replace(self.sampler.settings, max_time=self.settings.max_time)
        for cached_attribute in ("idata", "_default_summary"):  # the cached properties that depend on `run`
            vars(self).pop(cached_attribute, None)
        return self

    # Draws

    @cached_property
    def idata(self) -> xr.DataTree:
        """The fit as ArviZ's groups, with 1-based coordinates. Those that the run does not store are lazy."""
        from bugs2pymc.pymc_models.inference_data import build_pymc_inference_data
        from bugs2pymc.results import inference_data

        if isinstance(self.model, PymcModel):
            return build_pymc_inference_data(self.model, self.run)
        return inference_data.build_inference_data(self)

    def get_variable_draws(self, nodes: NodeSelection = None) -> list[VariableDraws]:
        return select_variable_draws(self, nodes)

    def draws(self, expression: str) -> np.ndarray:
        """Return the draws of a node or a BUGS expression, with shape (chain, draw, *expression shape)."""
        is_name = expression in self.model.graph.arrays or expression == DEVIANCE
        return self.get_variable_draws(expression if is_name else {"value": expression})[0].to_dense()

    def derive(self, nodes: NodeSelection) -> xr.Dataset:
        """Return joint draws of several nodes and expressions. The sampler is not run again."""
        return build_variable_group(self.get_variable_draws(nodes)).to_dataset()

    def to_frame(self, nodes: NodeSelection = None) -> pd.DataFrame:
        """Return the draws as one table, with a (chain, draw) index and a column for each element."""
        from bugs2pymc.results import export

        return export.build_draws_frame(self.get_variable_draws(nodes))

    def to_csv(self, path: PathLike, nodes: NodeSelection = None) -> None:
        """Write the draws as CSV, with the 1-based columns `.chain` and `.iteration` first."""
        from bugs2pymc.results import export

        check_writable(path, [self.model.program.source.name])
        write_atomically(path, export.format_draws_csv(self.get_variable_draws(nodes)))

    # Summaries

    @cached_property
    def _default_summary(self) -> Table:
        return summary.tabulate_summary(self.get_variable_draws())

    def compute_summary_table(self, nodes: NodeSelection = None) -> Table:
        """Return `summary` as a `Table`, for text, CSV and JSON output without pandas."""
        return self._default_summary if nodes is None else summary.tabulate_summary(self.get_variable_draws(nodes))

    def summary(self, nodes: NodeSelection = None) -> pd.DataFrame:
        """Return the mean, sd, Monte Carlo error, five quantiles, bulk effective sample size and R-hat."""
        return self.compute_summary_table(nodes).to_frame()

    def estimates(self, nodes: NodeSelection = None) -> pd.DataFrame:
        """Return the mean, median and mode: the Bayes estimates under quadratic, absolute and zero-one loss."""
        return summary.tabulate_estimates(self.get_variable_draws(nodes)).to_frame()

    def intervals(self, nodes: NodeSelection = None, prob: float = 0.95) -> pd.DataFrame:
        """Return the equal-tailed interval and the shortest (HPD) interval with probability `prob`."""
        return summary.tabulate_intervals(self.get_variable_draws(nodes), prob).to_frame()

    def probabilities(self, nodes: NodeSelection) -> pd.DataFrame:
        """Return posterior probabilities of discrete `nodes`: one row per element and one column per value."""
        import pandas as pd

        labels, values, frequencies = summary.compute_value_frequencies(self.get_variable_draws(nodes))
        return pd.DataFrame(frequencies, index=pd.Index(labels, name="node"), columns=pd.Index(values, name="value"))

    def prob(self, condition: str) -> float | np.ndarray:
        """Return the posterior probability of `condition`, such as `theta[1] > 0.5`; elementwise for an array."""
        indicators = self.draws(condition)
        if not np.isin(indicators, (0, 1)).all():
            raise make_error(
                "bad-condition", f"{condition} is not true or false in every draw", help="compare it: x > 0"
            )
        frequencies = indicators.mean(axis=(0, 1))
        return frequencies if frequencies.ndim else float(frequencies)

    # Convergence diagnostics, as in R's coda

    def gelman_rubin(self, nodes: NodeSelection = None, *, second_half: bool = False) -> GelmanRubin:
        """Return coda's `gelman.diag`. Burn-in is already excluded; `second_half` also drops the first half."""
        from bugs2pymc.results import coda

        return coda.compute_gelman_rubin(self.get_variable_draws(nodes), second_half)

    def geweke(self, nodes: NodeSelection = None, *, first: float = 0.1, last: float = 0.5) -> pd.DataFrame:
        """Return coda's `geweke.diag`: a z-score for each element and chain."""
        from bugs2pymc.results import coda

        return coda.tabulate_geweke_scores(self.get_variable_draws(nodes), first, last)

    def standard_errors(self, nodes: NodeSelection = None) -> pd.DataFrame:
        """Return the naive and time-series standard errors of coda's `summary`, and its `effectiveSize`."""
        from bugs2pymc.results import coda

        return coda.tabulate_standard_errors(self.get_variable_draws(nodes))

    # Model comparison criteria

    def dic(self) -> pd.DataFrame:
        """Return DIC by penalty: `plummer` (rjags), `plugin` (WinBUGS), `variance` (R2jags) and rjags's `popt`."""
        from bugs2pymc.results import dic

        return dic.compute_dic(self)

    def waic(self, group: str | None = None) -> ELPDData:
        """Return WAIC on ArviZ's log scale: `.elpd`, `.se`, `.p` and pointwise `.elpd_i`. Higher is better."""
        from bugs2pymc.results import criteria

        return criteria.compute_waic(self, group)

    def loo(self, group: str | None = None, *, refits: int = limits.DEFAULT_MAX_REFITS) -> ELPDData:
        """Return ArviZ's result for leave-one-out cross-validation by Pareto-smoothed importance sampling.

        `group`, a loop counter or a data vector, leaves out all observations that share a value of it. Where
        importance sampling fails, refit the model without those observations, at most `refits` times.
        """
        from bugs2pymc.results import criteria

        return criteria.compute_loo(self, group, refits)

    def log_likelihood(self, group: str | None = None) -> xr.DataArray:
        """Return log likelihoods (chain, draw, observation), with each observation's latent nodes integrated out."""
        from bugs2pymc.results import criteria

        return criteria.compute_labelled_log_likelihood(self, group)

    def log_evidence(self, method: str = "bridge") -> Evidence:
        """Return the log marginal likelihood: `.value` and `.error`. `method="harmonic"` is unstable, for teaching."""
        from bugs2pymc.results import evidence

        return evidence.estimate_log_evidence(self, method)

    # Prediction

    def predict(
        self,
        new_data: Any,
        nodes: NameList | Mapping[str, str] = (),
        *,
        keep: NameList = (),
        redraw: NameList = (),
        thin: int = 1,
    ) -> xr.Dataset:
        """Return draws of the outcomes and of `nodes` for `new_data`, one for every `thin`-th posterior draw.

        Parameters and fitted groups keep their draws; new groups and the latent nodes of new rows are drawn anew.
        `keep` and `redraw` name arrays for which to override this. `.attrs` lists the `kept` and the `drawn` arrays.
        """
        from bugs2pymc.results.prediction import predict_new_data

        return predict_new_data(self, new_data, nodes or (), keep, redraw, thin).to_dataset()

    # Model checks

    def prior_predictive(self, draws: int = 1000) -> xr.Dataset:
        """Return `draws` prior draws of every stochastic node, including the observed nodes."""
        from bugs2pymc.results import predictive

        return build_variable_group(predictive.sample_prior_predictive(self, draws)).to_dataset()

    def posterior_predictive(self) -> xr.Dataset:
        """Return a replicate of every observation for each posterior draw."""
        from bugs2pymc.results import predictive

        return build_variable_group(predictive.sample_posterior_predictive(self)).to_dataset()

    def p_value(self, statistic: Statistic, node: str | None = None) -> float:
        """Return P(T(replicate) >= T(data)). `statistic` is a BUGS expression or a function of the array `node`."""
        from bugs2pymc.results import predictive

        return predictive.run_predictive_check(self, statistic, node).p_value

    def residuals(self) -> pd.DataFrame:
        """Return a posterior summary of each observation's Pearson residual."""
        from bugs2pymc.results import outliers

        return summary.tabulate_summary(outliers.compute_residuals(self)).to_frame()

    def mid_p(self, refits: int = limits.DEFAULT_MAX_REFITS) -> pd.DataFrame:
        """Return P(Y > y) + P(Y = y) / 2 for each observation, conditional on all other observations.

        Where importance sampling fails, refit the model without that observation, at most `refits` times.
        """
        from bugs2pymc.results import outliers

        return outliers.compute_mid_p(self, refits)

    # Output

    def plot(self, kind: str = "density", nodes: NodeSelection = None, **options: Any) -> Figure:
        """Return a Matplotlib figure of the given `kind`.

        Kinds that use `nodes`: trace, density, histogram, autocorrelation, quantiles, gelman, caterpillar, pairs,
        prior, band (with `x` and `points`). Other kinds: residuals, predictive (with a `statistic`), graph.
        """
        from bugs2pymc.results import figures, plots

        return figures.register_with_pyplot(plots.create_plot(self, kind, nodes, **options))

    def report(self, path: PathLike) -> None:
        """Write a self-contained HTML page with diagnostics, tables, plots, criteria, sources, seed and versions."""
        from bugs2pymc.results import report

        check_writable(path, [self.model.program.source.name])
        write_atomically(path, report.render_report(self, self._default_summary))

    def to_coda(self, stem: PathLike = "CODA", nodes: NodeSelection = None) -> list[Path]:
        """Write `STEMindex.txt` and a `STEMchainN.txt` for each chain, which R's `read.coda` opens."""
        from bugs2pymc.results import coda

        return coda.write_coda_files(stem, self.get_variable_draws(nodes), self.settings.thin)

    def save(self, path: PathLike) -> None:
        """Write an ArviZ netCDF file for `bugs2pymc.load`. The file includes the model text and the data."""
        from bugs2pymc.results import storage

        check_writable(path)
        storage.save_fit(path, self)

    @classmethod
    def load(cls, path: PathLike) -> Fit:
        from bugs2pymc.results import storage

        return storage.load_fit(cls, path)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the saved form, because the graph holds functions and the sampler holds machine code."""
        from bugs2pymc.results import storage

        return storage.decode_fit, (type(self), storage.encode_fit(self))

    def _build_display(self) -> tuple[Table, list[str]]:
        """Return the rows to display, and lines that describe the others."""
        overview = build_overview(self, self._default_summary)
        row_count, notes = len(overview.table.labels), overview.format_folded_arrays("see summary()")
        if row_count > MAX_DISPLAY_ROWS:
            notes.insert(0, f"and {row_count - MAX_DISPLAY_ROWS:,} more rows: see summary()")
        return overview.table.select_rows(np.arange(min(row_count, MAX_DISPLAY_ROWS))), notes

    def __repr__(self) -> str:
        table, notes = self._build_display()
        problem_lines = ["These results cannot be trusted:", *(f"  - {problem}" for problem in self.problems)]
        return "\n".join([self.format_headline(), *(problem_lines if self.problems else ()), table.to_text(), *notes])

    def _repr_html_(self) -> str:
        from bugs2pymc.results import markup

        table, notes = self._build_display()
        return markup.render_template("display.html", fit=self, rows=table.format_cells(), notes=notes)
