"""One batch job: its inputs, its result, and the checkpoint store for results."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import numpy as np

from bugs2pymc import __version__, api, semantics
from bugs2pymc.errors import BugsError, Source, make_error
from bugs2pymc.files import PathLike, write_atomically
from bugs2pymc.sampling.run import Settings
from bugs2pymc.syntax.tree import Dialect

OK, UNTRUSTWORTHY, FAILED = "ok", "untrustworthy", "error"


@dataclass(frozen=True)
class JobResult:
    status: str
    message: str = ""
    labels: list[str] = field(default_factory=list)
    columns: dict[str, list[float]] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Job:
    """The fit of one data set. It contains the model source and the arrays, so a worker needs no shared file system."""

    name: str
    source: Source
    data: Mapping[str, np.ndarray]
    inits: tuple[Mapping[str, np.ndarray], ...]
    dialect: Dialect
    settings: Settings

    @staticmethod
    def from_model(name: str, model: semantics.Model, settings: Settings) -> Job:
        """Create a job whose seed is a hash of `settings.seed` and `name`, so independent of order and executor."""
        seed = int.from_bytes(hashlib.sha256(repr((settings.seed, name)).encode()).digest()[:4]) >> 1
        job_settings = replace(settings, seed=seed, progress=False)
        return Job(name, model.program.source, model.data, model.inits, model.dialect, job_settings)

    @property
    def checkpoint_key(self) -> str:
        """A hash of every input that can affect the result."""
        digest = hashlib.sha256(repr((__version__, self.source.text, self.dialect, self.settings)).encode())
        for arrays in (self.data, *self.inits):
            digest.update(repr([(name, arrays[name].shape) for name in sorted(arrays)]).encode())
            for name in sorted(arrays):
                digest.update(arrays[name].tobytes())
        return digest.hexdigest()[:32]


def run_job(job: Job) -> JobResult:
    try:
        fit = api.fit_model(semantics.load_model(job.source, job.data, list(job.inits), job.dialect), job.settings)
        table = fit.compute_summary_table()
    except BugsError as exception:
        return JobResult(FAILED, exception.format_message())
    if fit.run.was_interrupted:
        raise KeyboardInterrupt  # the sampler returns partial draws, but the batch must stop and rerun this job
    columns = {name: column.tolist() for name, column in table.columns.items()}
    return JobResult(OK if fit.trustworthy else UNTRUSTWORTHY, "; ".join(fit.problems), list(table.labels), columns)


class CheckpointStore:
    """One JSON file per completed job, for resuming a batch. If `directory` is None, nothing is stored."""

    def __init__(self, directory: PathLike | None) -> None:
        self.directory = None if directory is None else Path(directory)
        try:
            if self.directory:
                self.directory.mkdir(parents=True, exist_ok=True)
        except OSError as exception:
            raise make_error("cannot-write", f"cannot create the directory {directory}: {exception.strerror}") from None

    def resolve_seed(self, requested_seed: int | None, default_seed: int) -> int:
        """Store and return the batch seed: the saved one if `requested_seed` is None, otherwise `default_seed`."""
        saved_seed = self._read_record("batch").get("seed")
        seed = saved_seed if requested_seed is None and isinstance(saved_seed, int) else default_seed
        self._write_record("batch", {"seed": seed})
        return seed

    def load_result(self, job: Job) -> JobResult | None:
        record = self._read_record(job.checkpoint_key)
        return JobResult(**record) if record.keys() == JobResult.__dataclass_fields__.keys() else None

    def save_result(self, job: Job, result: JobResult) -> None:
        if result.status != FAILED:  # a failure may be transient, so retry the job on resume
            self._write_record(job.checkpoint_key, asdict(result))

    def _read_record(self, name: str) -> dict:
        try:
            record = json.loads((self.directory / f"{name}.json").read_bytes()) if self.directory else {}
        except (OSError, ValueError):
            return {}
        return record if isinstance(record, dict) else {}

    def _write_record(self, name: str, content: dict) -> None:
        if self.directory:
            write_atomically(self.directory / f"{name}.json", json.dumps(content))
