"""Fit random small models with exact posteriors, and count the wrong and the untrustworthy results.

Usage:  python -m benchmarks.random_posteriors FIRST_SEED COUNT [FAMILY...]
"""

import sys
import time
from collections import Counter

from tests.random_posteriors.exact import classify_fit
from tests.random_posteriors.families import generate_problem, get_family


def main(first_seed: int, count: int, family_names: list[str]) -> int:
    outcomes: Counter[str] = Counter()
    for seed in range(first_seed, first_seed + count):
        family_name = get_family(seed).__name__.removeprefix("make_")
        if family_names and family_name not in family_names:
            continue
        problem, start_time = generate_problem(seed), time.perf_counter()
        outcome, reason = classify_fit(problem, seed)
        outcomes[outcome] += 1
        print(f"{outcome:13} {time.perf_counter() - start_time:5.1f} s  {seed} {family_name}  {reason}", flush=True)
    print(dict(outcomes))
    return int(outcomes["wrong"] > 0)


if __name__ == "__main__":
    raise SystemExit(main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]))
