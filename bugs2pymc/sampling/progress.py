"""A progress bar for terminals and notebooks."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    ProgressColumn,
    TaskID,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

NOTEBOOK_REFRESH_SECONDS = 0.25  # heuristic: each refresh is a message to the browser


class _NotebookProgress(Progress):
    """Updates one IPython display. In a notebook, rich's own live display needs ipywidgets and warns without it."""

    _refresh_time = float("inf")  # there is no display to refresh before `start`

    def start(self) -> None:
        from IPython.display import display

        self._display_handle, self._refresh_time = display({"text/plain": ""}, raw=True, display_id=True), 0.0

    def update(self, task_id: TaskID, **fields: Any) -> None:
        super().update(task_id, **fields)
        self.refresh()

    def advance(self, task_id: TaskID, advance: float = 1) -> None:
        self.update(task_id, advance=advance)

    def refresh(self) -> None:
        if time.monotonic() >= self._refresh_time + NOTEBOOK_REFRESH_SECONDS:
            self._display_handle.update(self.make_tasks_table(self.tasks))
            self._refresh_time = time.monotonic()

    def stop(self) -> None:
        self._display_handle.update({"text/plain": ""}, raw=True)


def create_progress_bar(*columns: ProgressColumn | str, is_enabled: bool) -> Progress:
    """Return a bar that writes to stderr or to the notebook cell, and disappears when it stops."""
    console = Console(stderr=True)
    progress_class = _NotebookProgress if console.is_jupyter and is_enabled else Progress
    return progress_class(*columns, console=console, transient=True, disable=not is_enabled)


@contextmanager
def show_task_progress(description: str) -> Iterator[Callable[..., None]]:
    """Show a bar with the time elapsed and left. Yield a function with the keywords of `Progress.update`."""
    columns = (TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn(), TimeRemainingColumn())
    with create_progress_bar(*columns, is_enabled=True) as progress_bar:
        yield partial(progress_bar.update, progress_bar.add_task(description, total=None))
