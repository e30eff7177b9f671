"""`sample_many`: fit one model to many data sets."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeGuard

from rich.progress import MofNCompleteColumn, Progress

from bugs2pymc import semantics
from bugs2pymc.api import Data, Inits, ModelInput, make_settings
from bugs2pymc.batch.executors import run_jobs
from bugs2pymc.batch.jobs import FAILED, CheckpointStore, Job, JobResult
from bugs2pymc.data.inputs import expand_inits, read_inputs, to_sequence
from bugs2pymc.errors import BugsError, make_error
from bugs2pymc.files import PathLike
from bugs2pymc.results.summary import QUANTILES
from bugs2pymc.sampling.progress import create_progress_bar
from bugs2pymc.syntax.tree import Dialect

if TYPE_CHECKING:
    import pandas as pd

STATISTIC_COLUMNS = ("mean", "sd", "mcse", *QUANTILES, "ess", "r_hat")


def sample_many(
    model: ModelInput,
    datasets: Iterable[Data] | Mapping[Any, Data],
    *,
    data: Data = None,
    inits: Inits = None,
    monitor: str | Iterable[str] = (),
    seed: int | None = None,
    chains: int | None = None,
    ess: float | None = None,
    draws: int | None = None,
    burn_in: int | None = None,
    thin: int | None = None,
    max_time: float | None = None,
    dialect: Dialect | None = None,
    executor: Any = None,
    workers: int | None = None,
    resume: PathLike | None = None,
    progress: bool | None = None,
) -> pd.DataFrame:
    """Fit each data set, and return one table with a row per data set and node.

    `datasets` is a list, or a mapping by name; `data` is shared by all of them. A data set that cannot be fitted gets
    one row with the status "error", and the batch continues. The fits run on `workers` local processes (default: one
    per core), or on `executor`: a `concurrent.futures` executor, a Dask client or a Dask scheduler's address. Completed
    fits are checkpointed in the directory `resume` and are not repeated. The seed is in the table's `attrs`.
    """
    inits = expand_inits(inits, make_settings(chains=chains).chains)
    # This also raises an error in the shared inputs once, not per data set.
    shared_inputs = read_inputs(model, data, inits, dialect).resolve_dialect(dialect or "jags")
    settings = make_settings(
        shared_inputs, monitor=monitor, seed=seed, chains=chains, ess=ess, draws=draws, burn_in=burn_in, thin=thin,
        max_time=max_time, progress=progress,
    )  # fmt: skip
    if workers is not None and (executor is not None or not (isinstance(workers, int) and workers >= 1)):
        raise make_error("bad-option", "workers must be an integer of at least 1, and cannot be given with an executor")
    datasets_by_name = _index_datasets_by_name(datasets)
    checkpoints = CheckpointStore(resume)
    settings = replace(settings, seed=checkpoints.resolve_seed(seed, settings.seed))
    results: dict[str, JobResult] = {}
    progress_columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    progress_bar = create_progress_bar(*progress_columns, is_enabled=settings.progress)
    task = progress_bar.add_task("fitting", total=len(datasets_by_name))

    def record_result(name: str, result: JobResult) -> None:
        results[name] = result
        progress_bar.advance(task)

    def generate_jobs() -> Iterator[Job]:
        for name, dataset in datasets_by_name.items():
            try:
                analyzed_model = semantics.load_model(
                    model, [*to_sequence(data), *to_sequence(dataset)], inits, dialect
                )
            except BugsError as exception:
                record_result(str(name), JobResult(FAILED, exception.format_message()))
                continue
            job = Job.from_model(str(name), analyzed_model, settings)
            if saved_result := checkpoints.load_result(job):
                record_result(job.name, saved_result)
            else:
                yield job

    with progress_bar, closing(run_jobs(generate_jobs(), executor, workers)) as completed_jobs:
        for job, result in completed_jobs:
            checkpoints.save_result(job, result)
            record_result(job.name, result)
    table = _build_result_table({name: results[str(name)] for name in datasets_by_name})
    table.attrs["seed"] = settings.seed
    return table


def _index_datasets_by_name(datasets: Iterable[Data] | Mapping[Any, Data]) -> dict[Any, Data]:
    """Return `datasets` keyed by name. In a list, a file's name is its path and any other item's its 1-based index."""
    if isinstance(datasets, str | os.PathLike) or not isinstance(datasets, Iterable):
        raise make_error("bad-argument", "datasets must be a list of data sets, or a mapping from their names to them")
    if isinstance(datasets, Mapping):
        named_datasets = list(datasets.items())
    else:
        named_datasets = [
            (os.fspath(dataset) if _is_file(dataset) else ordinal, dataset)
            for ordinal, dataset in enumerate(datasets, 1)
        ]
    if not named_datasets:
        raise make_error("bad-argument", "there are no data sets")
    if len({str(name) for name, _ in named_datasets}) < len(named_datasets):
        raise make_error("bad-argument", "a data set is given twice")
    return dict(named_datasets)


def _is_file(data: Any) -> TypeGuard[str | os.PathLike[str]]:
    return isinstance(data, os.PathLike) or (isinstance(data, str) and os.path.exists(data))


def _build_result_table(results: Mapping[Any, JobResult]) -> pd.DataFrame:
    import pandas as pd

    columns: dict[str, list[Any]] = {name: [] for name in ("dataset", "node", *STATISTIC_COLUMNS, "status", "message")}
    for name, result in results.items():
        labels = result.labels or [""]
        dataset_columns = {"dataset": name, "status": result.status, "message": result.message}
        node_columns: dict[str, list[Any]] = {"node": labels, **result.columns}
        for column, values in columns.items():
            values += node_columns.get(column) or [dataset_columns.get(column, float("nan"))] * len(labels)
    return pd.DataFrame(columns)
