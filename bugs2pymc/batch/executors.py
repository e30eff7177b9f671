"""Job execution in the calling process, on a process pool, on a Dask cluster, or on any `Executor`."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, wait
from itertools import islice
from typing import Any

from bugs2pymc.batch.jobs import FAILED, Job, JobResult, run_job
from bugs2pymc.errors import make_error

# For a caller's executor, whose worker count is unknown. Heuristic: worker utilization against data sets in memory.
MAX_PENDING_JOBS = 512
# One job running and one queued, so that a worker does not wait while the next data set is loaded.
PENDING_JOBS_PER_WORKER = 2
# Heuristic: tolerance of a slow network against the delay before a wrong address is reported.
CONNECT_TIMEOUT_SECONDS = 10

type CompletedJobs = Generator[tuple[Job, JobResult]]


def run_jobs(jobs: Iterable[Job], executor: Any, workers: int | None) -> CompletedJobs:
    """Yield each job with its result, in order of completion."""
    if executor is None:
        return (
            _run_on_process_pool(iter(jobs), workers) if workers != 1 else ((job, _run_in_process(job)) for job in jobs)
        )
    if isinstance(executor, str):
        return _run_on_dask_scheduler(iter(jobs), executor)
    if hasattr(executor, "get_executor"):  # a Dask client, which itself retries the jobs of a lost worker
        executor = executor.get_executor(pure=False)
    if not isinstance(executor, Executor):
        raise make_error(
            "bad-option", "executor must be a concurrent.futures executor, a Dask client or a scheduler's address"
        )
    return ((job, _get_result(future)) for job, future in _iterate_completed(iter(jobs), executor, MAX_PENDING_JOBS))


def _run_in_process(job: Job) -> JobResult:
    try:
        return run_job(job)
    except Exception as exception:
        return _make_failure_result(exception)


def _get_result(future: Future[JobResult]) -> JobResult:
    try:
        return future.result()
    except Exception as exception:
        return _make_failure_result(exception)


def _make_failure_result(exception: Exception) -> JobResult:
    return JobResult(FAILED, f"the fit failed with {type(exception).__name__}: {exception}")


def _iterate_completed(
    jobs: Iterator[Job], executor: Executor, max_pending: int
) -> Iterator[tuple[Job, Future[JobResult]]]:
    """Yield completed jobs. At most `max_pending` are submitted at a time, so that data sets are loaded lazily."""
    pending_jobs: dict[Future[JobResult], Job] = {}
    try:
        while True:
            for job in islice(jobs, max_pending - len(pending_jobs)):
                try:
                    pending_jobs[executor.submit(run_job, job)] = job
                except BrokenExecutor as exception:
                    failed_future: Future[JobResult] = Future()
                    failed_future.set_exception(exception)
                    pending_jobs[failed_future] = job
            if not pending_jobs:
                return
            for future in wait(pending_jobs, return_when=FIRST_COMPLETED).done:
                yield pending_jobs.pop(future), future
    finally:
        for future in pending_jobs:
            future.cancel()


def _run_on_process_pool(jobs: Iterator[Job], workers: int | None) -> CompletedJobs:
    # Unlike multiprocessing, loky does not run the user's script again in each worker.
    import loky

    worker_count = workers or loky.cpu_count()
    retry_jobs: list[Job] = []
    while True:
        pool = loky.ProcessPoolExecutor(worker_count)
        try:
            # A dead worker fails every pending job. Retry them one at a time to isolate the job that killed it.
            while retry_jobs:
                future = pool.submit(run_job, job := retry_jobs.pop())
                yield job, _get_result(future)
                if isinstance(future.exception(), BrokenExecutor):
                    break
            else:
                for job, future in _iterate_completed(
                    _take_until_failure(retry_jobs, jobs), pool, PENDING_JOBS_PER_WORKER * worker_count
                ):
                    if isinstance(future.exception(), BrokenExecutor):
                        retry_jobs.append(job)
                    else:
                        yield job, _get_result(future)
                if not retry_jobs:
                    return
        finally:
            pool.shutdown(kill_workers=True)


def _take_until_failure(retry_jobs: list[Job], jobs: Iterator[Job]) -> Iterator[Job]:
    while not retry_jobs and (job := next(jobs, None)):
        yield job


def _run_on_dask_scheduler(jobs: Iterator[Job], address: str) -> CompletedJobs:
    try:
        from distributed import Client
    except ImportError:
        raise make_error("missing-extra", "a Dask cluster needs Dask", help="pip install 'dask[distributed]'") from None
    try:
        client = Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as exception:
        raise make_error(
            "no-scheduler", f"cannot connect to a Dask scheduler at {address}", note=str(exception)
        ) from None
    with client:
        yield from run_jobs(jobs, client, None)
