"""Dense Cholesky factorization for the small matrices of a kernel."""

import math

import numpy as np

from bugs2pymc.sampling.steps.primitives import jittable


@jittable
def factor_in_place(matrix: np.ndarray) -> bool:
    """Replace the lower triangle of `matrix` by its Cholesky factor. Return whether it is positive definite."""
    for row in range(len(matrix)):
        for column in range(row + 1):
            total = matrix[row, column]
            for k in range(column):
                total -= matrix[row, k] * matrix[column, k]
            if column == row and not 0.0 < total < math.inf:
                return False
            matrix[row, column] = math.sqrt(total) if column == row else total / matrix[column, column]
    return True
