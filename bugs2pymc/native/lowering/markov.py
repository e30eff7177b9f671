"""The lowering of `runtime.markov_tables.markov_log_likelihood` to the routine in `native.markov`."""

import numpy as np

from bugs2pymc.library.markov import MARKOV_LOG_LIKELIHOOD
from bugs2pymc.native import ir, tensor
from bugs2pymc.native.lowering.translator import Translator
from bugs2pymc.native.markov import ChainSizes
from bugs2pymc.native.tensor import Tensor


def lower_markov_log_likelihood(translator: Translator, log_weights: Tensor, tables: Tensor, steps: Tensor) -> Tensor:
    if log_weights.node.dependence <= ir.DATA:
        values = [translator.evaluate_static(arg)[None, None] for arg in (log_weights, tables, steps)]
        return tensor.make_constant(MARKOV_LOG_LIKELIHOOD.evaluate_numpy(*values).item())
    sizes = ChainSizes.from_tables(*(translator.evaluate_static(arg).astype(np.intp) for arg in (tables, steps)))
    return tensor.apply_routine("markov", [log_weights, tables, steps], (sizes.weight_count + 1,), sizes)[-1]
