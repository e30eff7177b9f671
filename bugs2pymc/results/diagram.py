"""Plate diagram of the model graph, with one plate per loop, laid out without Graphviz.

The topological level of a vertex sets its y coordinate. Each plate has its own x range, so that it encloses only its
own vertices.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, field

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch, Rectangle

from bugs2pymc.analysis.scheduling import schedule_statements
from bugs2pymc.errors import make_error
from bugs2pymc.ir.expressions import collect_accesses
from bugs2pymc.ir.graph import Deterministic, Graph, Role, Stochastic
from bugs2pymc.results.figures import PlotFigure
from bugs2pymc.results.observations import get_source_distribution_name

MAX_VERTICES = 60  # heuristic: a larger diagram is illegible
CHARACTER_WIDTH, PLATE_MARGIN, LEVEL_HEIGHT = 0.085, 0.16, 0.95  # inches
# Collision box of a vertex for edge routing, in inches. Heuristic approximation of the drawn label.
COLLISION_X_INSET, COLLISION_HALF_HEIGHT = 0.1, 0.27
FILL_COLORS = {Role.OBSERVED: "#c5d3e2", Role.LATENT: "white", Role.GENERATED: "#fdf1d6"}


@dataclass
class Vertex:
    name: str
    distribution_name: str  # empty for a deterministic node
    fill_color: str
    loop_labels: tuple[str, ...]
    parents: set[str]
    level: int = 0
    x: float = 0

    @property
    def width(self) -> float:
        return CHARACTER_WIDTH * max(len(self.name), len(self.distribution_name) + 1) + 0.5


@dataclass
class Plate:
    vertices: list[Vertex] = field(default_factory=list)
    nested_plates: dict[str, Plate] = field(default_factory=lambda: defaultdict(Plate))

    @property
    def max_level(self) -> int:
        return max(
            [*(vertex.level for vertex in self.vertices), *(plate.max_level for plate in self.nested_plates.values())]
        )


def draw_graph(graph: Graph) -> Figure:
    graph.require_statements()
    vertices = _build_vertices(graph)
    if len(vertices) > MAX_VERTICES:
        vertices = _contract_deterministic_vertices(vertices)
    if not 0 < len(vertices) <= MAX_VERTICES:
        raise make_error(
            "cannot-plot", f"a graph shows 1 to {MAX_VERTICES} random arrays, and this model has {len(vertices)}"
        )
    _assign_levels(vertices)
    root_plate = Plate()
    for vertex in vertices.values():
        plate = root_plate
        for loop_label in vertex.loop_labels:
            plate = plate.nested_plates[loop_label]
        plate.vertices.append(vertex)

    figure = PlotFigure()
    figure.set_layout_engine("none")
    axes = figure.add_axes((0, 0, 1, 1))
    right, bottom, top = _lay_out_plate(axes, root_plate, 0)
    boxes = {}
    for name, vertex in vertices.items():
        style = {
            "boxstyle": "round,pad=0.45,rounding_size=1" if vertex.distribution_name else "square,pad=0.35",
            "fc": vertex.fill_color,
        }
        text = f"{name}\n~ {vertex.distribution_name}" if vertex.distribution_name else name
        label = axes.text(
            vertex.x, vertex.level * LEVEL_HEIGHT, text, ha="center", va="center", size=9, bbox=style, zorder=3
        )
        boxes[name] = label.get_bbox_patch()
    for name, child in vertices.items():
        for parent in (vertices[parent_name] for parent_name in sorted(child.parents - {name})):
            arrow = FancyArrowPatch(
                (parent.x, parent.level * LEVEL_HEIGHT),
                (child.x, child.level * LEVEL_HEIGHT),
                patchA=boxes[parent.name],
                patchB=boxes[name],
                arrowstyle="-|>",
                mutation_scale=11,
                color="#444",
                linewidth=0.9,
                zorder=4,
                connectionstyle=f"arc3,rad={_choose_curvature(parent, child, vertices)}",
            )
            axes.add_patch(arrow)
    axes.set(xlim=(-0.3, right + 0.3), ylim=(bottom - 0.1, top + 0.1))
    axes.set_axis_off()
    figure.set_size_inches(right + 0.6, top - bottom + 0.2)
    return figure


def _build_vertices(graph: Graph) -> dict[str, Vertex]:
    """Return one vertex per array, in topological order. An observed, then the largest, statement represents it."""
    statements_by_array: dict[str, list[Deterministic | Stochastic]] = defaultdict(list)
    for component in schedule_statements(graph):
        for statement in component.statements:
            if isinstance(statement, Deterministic | Stochastic):
                statements_by_array[statement.target.name].append(statement)
    vertices = {}
    for name, array_statements in statements_by_array.items():
        main_statement = max(
            array_statements,
            key=lambda statement: (
                isinstance(statement, Stochastic) and statement.role is Role.OBSERVED,
                statement.iterations.row_count,
            ),
        )
        distribution_name, fill_color = (
            (get_source_distribution_name(main_statement), FILL_COLORS[main_statement.role])
            if isinstance(main_statement, Stochastic)
            else ("", "white")
        )
        loop_labels = tuple(
            f"{loop.counter} in {''.join(loop.iterable.span.text.split())}" for loop in main_statement.iterations.loops
        )
        parents = {
            access.name for statement in array_statements for access in collect_accesses(*statement.inputs)
        } & statements_by_array.keys()
        vertices[name] = Vertex(name, distribution_name, fill_color, loop_labels, parents)
    return vertices


def _contract_deterministic_vertices(vertices: dict[str, Vertex]) -> dict[str, Vertex]:
    deterministic_names = {name for name, vertex in vertices.items() if not vertex.distribution_name}
    for vertex in vertices.values():
        visited_names = {vertex.name}
        while frontier := vertex.parents & deterministic_names - visited_names:
            visited_names |= frontier
            vertex.parents = vertex.parents.union(*(vertices[name].parents for name in frontier))
        vertex.parents -= deterministic_names
    return {name: vertex for name, vertex in vertices.items() if vertex.distribution_name}


def _assign_levels(vertices: dict[str, Vertex]) -> None:
    """Put each vertex one level above its highest child, and each leaf one level below its lowest parent."""
    children: dict[str, list[Vertex]] = defaultdict(list)
    for name in reversed(vertices):
        vertices[name].level = max((child.level + 1 for child in children[name]), default=0)
        for parent in vertices[name].parents:
            children[parent].append(vertices[name])
    for name, vertex in vertices.items():
        if not children[name] and vertex.parents:
            vertex.level = min(vertices[parent].level for parent in vertex.parents) - 1


def _lay_out_plate(axes: Axes, plate: Plate, left: float) -> tuple[float, float, float]:
    """Lay out `plate` from x = `left`, with its vertices between its nested plates. Return (right, bottom, top)."""
    rows = defaultdict(list)
    for vertex in plate.vertices:
        rows[vertex.level].append(vertex)
    y_bounds = [level * LEVEL_HEIGHT + side * 0.32 for level in rows for side in (-1, 1)]
    # Rows above every nested plate may use the full width.
    max_nested_level = max((nested_plate.max_level for nested_plate in plate.nested_plates.values()), default=-math.inf)
    upper_rows = [row for level, row in rows.items() if level > max_nested_level]
    adjacent_rows = [row for level, row in rows.items() if level <= max_nested_level]
    initial_left = left
    columns: list[tuple[str, Plate]] = list(plate.nested_plates.items())
    columns.insert(len(columns) // 2, ("", plate))
    for loop_label, nested_plate in columns:
        if nested_plate is plate:
            left = _distribute_rows(adjacent_rows, left, left)
            continue
        right, bottom, top = _lay_out_plate(axes, nested_plate, left + PLATE_MARGIN)
        right, bottom, top = (
            max(right, left + CHARACTER_WIDTH * len(loop_label)) + PLATE_MARGIN / 2,
            bottom - 0.22,
            top + 0.08,
        )
        corner = (left + PLATE_MARGIN / 2, bottom)
        axes.add_patch(Rectangle(corner, right - corner[0], top - bottom, fill=False, edgecolor="#8a94a0"))
        axes.text(right - 0.05, bottom + 0.04, loop_label, ha="right", va="bottom", size=8, color="#4d5761")
        y_bounds += [bottom, top]
        left = right + PLATE_MARGIN / 2
    return _distribute_rows(upper_rows, initial_left, left), min(y_bounds), max(y_bounds)


def _distribute_rows(rows: list[list[Vertex]], left: float, right: float) -> float:
    """Distribute each row from `left` to `right`, extending `right` to fit the widest row. Return the right edge."""
    right = max([right, *(left + sum(vertex.width for vertex in row) for row in rows)])
    for row in rows:
        scale, edge = (right - left) / sum(vertex.width for vertex in row), left
        for vertex in row:
            vertex.x, edge = edge + scale * vertex.width / 2, edge + scale * vertex.width
    return right


def _choose_curvature(parent: Vertex, child: Vertex, vertices: dict[str, Vertex]) -> float:
    """Return the smallest curvature among those whose edge crosses the fewest other vertices."""
    start, end = complex(parent.x, parent.level * LEVEL_HEIGHT), complex(child.x, child.level * LEVEL_HEIGHT)
    other_vertices = [vertex for vertex in vertices.values() if vertex is not parent and vertex is not child]

    def count_crossings(curvature: float) -> int:
        control_point = (start + end) / 2 - 1j * curvature * (end - start)
        curve = [
            (1 - t) ** 2 * start + 2 * t * (1 - t) * control_point + t**2 * end for t in (n / 30 for n in range(30))
        ]
        return sum(
            any(
                abs(point.real - other_vertex.x) < other_vertex.width / 2 - COLLISION_X_INSET
                and abs(point.imag - other_vertex.level * LEVEL_HEIGHT) < COLLISION_HALF_HEIGHT
                for point in curve
            )
            for other_vertex in other_vertices
        )

    return min((0, 0.15, -0.15, 0.3, -0.3, 0.5, -0.5), key=count_crossings)
