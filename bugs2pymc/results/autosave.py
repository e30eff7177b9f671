"""Protection of a long run's draws: periodic checkpoints, and a final save that also follows SIGTERM."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from bugs2pymc import limits
from bugs2pymc.files import PathLike, check_writable
from bugs2pymc.results.posterior import Posterior
from bugs2pymc.sampling.checkpoints import CheckpointSchedule

if TYPE_CHECKING:
    from bugs2pymc.sampling import Sampler


def schedule_checkpoints(sampler: Sampler, path: PathLike | None) -> CheckpointSchedule | None:
    if path is None:
        return None
    from bugs2pymc.results import storage

    model, settings = sampler.model, sampler.settings
    return CheckpointSchedule(lambda run: storage.write_checkpoint(path, Posterior(model, settings, run)))


def sample_and_save[T: Posterior](
    compute_fit: Callable[[], T], path: PathLike | None, input_paths: Iterable[PathLike] = ()
) -> T:
    """Return the result of `compute_fit`, saved to `path` if given. SIGTERM then takes effect after the save."""
    if path is None:
        return compute_fit()
    from bugs2pymc.results import storage

    check_writable(path, input_paths)
    return sample_until_terminated(compute_fit, lambda fit: storage.save_fit(path, fit), forward_signal=True)


def sample_until_terminated[T](
    compute_fit: Callable[[], T], write_results: Callable[[T], None], forward_signal: bool
) -> T:
    """Call `write_results` on the result of `compute_fit`, which SIGTERM interrupts as Ctrl-C does.

    SIGTERM never interrupts `write_results`. It is raised again at the end if `forward_signal` is true, or if it
    arrived before there were draws.
    """
    should_interrupt, was_received = True, False

    def handle_sigterm(*_: object) -> None:
        nonlocal should_interrupt, was_received
        was_received = True
        if should_interrupt:
            should_interrupt = False  # schedulers may signal both the process and its group
            limits.interrupt_run()

    is_main_thread = threading.current_thread() is threading.main_thread()  # no other thread receives signals
    previous_handler = signal.signal(signal.SIGTERM, handle_sigterm) if is_main_thread else None
    try:
        fit = compute_fit()
        should_interrupt = False
        write_results(fit)
    except KeyboardInterrupt:
        forward_signal = True
        raise
    finally:
        if previous_handler is not None:
            signal.signal(signal.SIGTERM, previous_handler)
        if was_received and forward_signal:
            signal.raise_signal(signal.SIGTERM)
    return fit
