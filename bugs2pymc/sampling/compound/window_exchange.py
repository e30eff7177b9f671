"""Shares each warm-up window among the chains of a group."""

import threading

import numpy as np


class WindowExchange:
    """Every chain waits for the others at the end of a window, so the result does not depend on their timing."""

    def __init__(self) -> None:
        self._barrier: threading.Barrier
        self._windows: list[np.ndarray] = []

    def add_chain(self) -> int:
        """Return the index of a new chain. No chain may have started."""
        self._windows.append(np.empty(0))
        self._barrier = threading.Barrier(len(self._windows))
        return len(self._windows) - 1

    def exchange_window(self, chain_index: int, positions: np.ndarray) -> list[np.ndarray]:
        """Return the positions of all chains. Raises `threading.BrokenBarrierError` after `abort_exchanges`."""
        self._windows[chain_index] = positions
        self._barrier.wait()
        windows = list(self._windows)
        self._barrier.wait()  # until all have read them
        return windows

    def abort_exchanges(self) -> None:
        self._barrier.abort()
