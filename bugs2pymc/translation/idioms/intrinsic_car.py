"""`car.normal` on a connected map, as a short helper that reads `adj` and `num` from the data."""

import numpy as np

from bugs2pymc.codegen.axis_layout import AxisLabels
from bugs2pymc.ir.expressions import Const, DistributionCall
from bugs2pymc.library.code import CallCode, make_call, make_runtime_name
from bugs2pymc.translation.idioms.base import Idiom
from bugs2pymc.translation.sizes import build_data_lookup
from bugs2pymc.translation.statement_printer import StatementPrinter


class IntrinsicCarIdiom(Idiom):
    def emit_declaration(
        self, distribution: DistributionCall, axes: AxisLabels, printer: StatementPrinter
    ) -> CallCode | None:
        if distribution.family.formulas.logp != "car_normal_logp" or distribution.is_bounded or axes:
            return None
        area, neighbour, weights, components, _, precision = distribution.args
        if not (isinstance(area, Const) and isinstance(neighbour, Const) and components.shape[0] == 1):
            return None
        names = [node.name for node in printer.source_refs.values() if node.name in printer.input_data]
        adjacency, neighbour_counts = (
            next((build_data_lookup(name) for name in names if np.array_equal(printer.input_data[name], values)), None)
            for values in (neighbour.value[0] + 1, np.bincount(area.value[0].astype(int)))
        )
        if adjacency is None or neighbour_counts is None:
            return None
        weights_code, precision_code = (printer.emit_argument(arg).code for arg in (weights, precision))
        return make_call(
            make_runtime_name("create_connected_car"), adjacency, weights_code, neighbour_counts, precision_code
        )
