"""Spreads the rows of one call of compiled code, which releases the GIL, over the cores."""

import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

MIN_ROW_COUNT = 8  # heuristic: with fewer rows, the timed row and a new workspace leave too little to share
TIMED_ROW_FRACTION = 1 / 32  # heuristic: the accuracy of the projected time against the serial share
MIN_SECONDS_PER_THREAD = 1e-3  # several times what it takes to start a thread


def run_on_rows(evaluate_rows: Callable[[int, int], None], row_count: int) -> None:
    """Call `evaluate_rows(start, stop)` on ranges that partition the rows. Their results must be independent."""
    if row_count < MIN_ROW_COUNT:
        evaluate_rows(0, row_count)
        return
    timed_count, start_time = 1 + int(TIMED_ROW_FRACTION * row_count), time.perf_counter()
    evaluate_rows(0, timed_count)
    remaining_count = row_count - timed_count
    remaining_seconds = (time.perf_counter() - start_time) * remaining_count / timed_count
    thread_count = min(int(remaining_seconds / MIN_SECONDS_PER_THREAD), remaining_count)
    if thread_count < 2 or (thread_count := min(thread_count, os.cpu_count() or 1)) < 2:
        evaluate_rows(timed_count, row_count)
        return
    first_range, *ranges = pairwise(timed_count + remaining_count * k // thread_count for k in range(thread_count + 1))
    with ThreadPoolExecutor(len(ranges)) as executor:
        futures = [executor.submit(evaluate_rows, *row_range) for row_range in ranges]
        evaluate_rows(*first_range)
    for future in futures:
        future.result()
