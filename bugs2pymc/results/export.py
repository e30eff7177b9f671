"""Draws as one wide table: a row for each draw, and a column for each element."""

from collections.abc import Sequence

import pandas as pd

from bugs2pymc.results.table import escape_csv_formula
from bugs2pymc.results.variable_draws import VariableDraws, collect_labels, concatenate_draws


def build_draws_frame(variables: Sequence[VariableDraws]) -> pd.DataFrame:
    variables = [variable.drop_undefined() for variable in variables]
    draws = concatenate_draws(variables)
    index = pd.MultiIndex.from_product(map(range, draws.shape[:2]), names=["chain", "draw"])
    return pd.DataFrame(draws.reshape(len(index), -1), index, collect_labels(variables), copy=False)


def format_draws_csv(variables: Sequence[VariableDraws]) -> str:
    """Return CSV whose 1-based `.chain` and `.iteration` are the index columns of R's posterior package."""
    frame = build_draws_frame(variables).rename(columns=escape_csv_formula)
    frame.index = frame.index.set_levels([level + 1 for level in frame.index.levels])
    return frame.to_csv(index_label=[".chain", ".iteration"], lineterminator="\n")
